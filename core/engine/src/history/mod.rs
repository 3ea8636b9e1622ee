//! What a run did on its way to each save: its log, and what became of its weights.

mod beside;
mod logs;
mod trail;

use std::collections::HashMap;
use std::path::PathBuf;

use ckpt_audit_formats::log::{Log, Unit};
use ckpt_audit_sdk::{History, Series};

use crate::discover::{name, words};
use crate::load::Opened;
use crate::subject::Subject;
use crate::timeline::{Contents, Place};
use logs::Logs;
use trail::Trail;

/// Is shown the checkpoints of a check in order.
#[derive(Default)]
pub(crate) struct Historian {
    logs: Logs,
    /// Of all the checkpoints that will come.
    places: Vec<Place>,
    trails: Vec<Trail>,
    /// By label: what became of the weights of saves that will come out of order.
    foreseen: HashMap<PathBuf, History>,
}

impl Historian {
    /// `log` is that of `--log`.
    pub fn new(log: Option<&PathBuf>) -> Result<Self, String> {
        Ok(Self { logs: Logs::new(log)?, ..Self::default() })
    }

    /// A later save's log tells whether an earlier one's rise was a spike.
    pub fn expect(&mut self, opened: &Opened) {
        self.logs.offer(opened);
        self.places.extend(Place::of(&opened.label));
    }

    /// Why logs that lie beside the saves were not read.
    pub fn unread(&mut self) -> Vec<String> {
        std::mem::take(&mut self.logs.unread)
    }

    /// Follows the weights through a save that has not been scanned, and may never be. Saves come in order here.
    pub fn foresee(&mut self, subject: &Subject) -> Result<(), String> {
        let mut history = self.follow(subject, false)?;
        history.series = Vec::new();
        self.foreseen.insert(subject.label.clone(), history);
        Ok(())
    }

    pub fn history_of(&mut self, subject: &Subject) -> Result<History, String> {
        self.follow(subject, true)
    }

    fn follow(&mut self, subject: &Subject, is_scanned: bool) -> Result<History, String> {
        let place = Place::of(&subject.label);
        let contents = Contents::of(&subject.tables, &subject.folders[0]);
        let mut history = History::default();
        history.is_last = place.as_ref().is_none_or(|own| !self.places.iter().any(|other| other.follows(own)));
        let is_save = place.is_some() || contents.step.or(contents.epoch.map(|epoch| (epoch, 0))).is_some();
        if let Some(log) = self.logs.of(subject, place.as_ref(), is_save) {
            (history.log, history.series) = (log.path.display().to_string(), log.series.clone());
            history.step = step_in(&log, subject, &contents, place.as_ref());
        }
        if let Some(foreseen) = self.foreseen.get(&subject.label).cloned() {
            (history.moves, history.lost, history.lost_since) = (foreseen.moves, foreseen.lost, foreseen.lost_since);
            return Ok(history);
        }
        let Some(place) = place else { return Ok(history) };
        // One save's files, or one folder's series, may come in turns. Other folders are done with.
        self.trails.retain(|trail| trail.place.folder == place.folder);
        let known = self.trails.iter().position(|trail| place.is_of_series(&trail.place));
        let earlier = known.map(|at| self.trails.swap_remove(at)).filter(|trail| place.follows(&trail.place));
        if earlier.is_some() || !history.is_last {
            self.trails.push(Trail::through(subject, is_scanned, place, earlier, &mut history)?);
        }
        Ok(history)
    }
}

/// Where a save stands in a log. One that says nothing of it was made at the end, unless it was picked as the best.
fn step_in(log: &Log, subject: &Subject, contents: &Contents, place: Option<&Place>) -> Option<u64> {
    let numbered = |is_epoch| place.filter(|place| place.counts_epochs == is_epoch).map(|place| place.number);
    let step = contents.step.filter(|(epoch, _)| *epoch == 0).map(|(_, step)| step);
    let epoch = contents.epoch.or(numbered(true));
    let end_of = |epoch: u64| {
        let points = log.get(Series::EPOCH)?.points();
        points.take_while(|(_, logged)| *logged <= epoch as f64).last().map(|(step, _)| step)
    };
    let keeps_best = |file: &ckpt_audit_sdk::File| file.metadata.get("load_best_model_at_end").as_bool() == Some(true);
    let is_best = words(&name(&subject.label)).iter().any(|word| word == "best");
    // Trainer's final model is then an earlier save's, beside the whole run's state.
    if place.is_none() && subject.tables.files.iter().any(keeps_best) {
        return subject.tables.file_named(logs::TRAINERS)?.metadata.get("best_global_step").as_u64();
    }
    let is_placed = place.is_some() || epoch.is_some() || contents.step.is_some();
    match log.unit {
        _ if !is_placed => contents.updates.filter(|_| is_best).or(log.last_step().filter(|_| !is_best)),
        Unit::Step => {
            let in_name = numbered(false).filter(|_| epoch.is_none() || place.map(|it| it.number) != epoch);
            let in_epoch = contents.step.map(|(_, step)| step);
            let counts_through = in_epoch.filter(|&step| Some(step) == in_name || Some(step) == contents.updates);
            step.or(counts_through).or_else(|| end_of(epoch?)).or(contents.updates).or(in_name)
        }
        Unit::Epoch => epoch.or(numbered(false).filter(|&number| Some(number) <= log.last_step().map(|it| it + 1))),
        Unit::Entry => None,
    }
}
