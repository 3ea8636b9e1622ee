//! Which log belongs to a checkpoint.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ckpt_audit_formats::log::Log;
use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Origin, Series, Value};
use ckpt_audit_store as store;

use super::beside::{self, Found};
use crate::load::Opened;
use crate::subject::Subject;
use crate::timeline::Place;

pub(super) const TRAINERS: &str = "trainer_state.json";

#[derive(Default)]
pub(super) struct Logs {
    given: Option<Rc<Log>>,
    /// By each run's folder: the `trainer_state.json` that reaches furthest, with its last step.
    longest: HashMap<PathBuf, (u64, Rc<Log>)>,
    /// By folder: the log that was found there.
    beside: HashMap<PathBuf, Option<Rc<Log>>>,
    pub unread: Vec<String>,
}

impl Logs {
    pub fn new(given: Option<&PathBuf>) -> Result<Self, String> {
        Ok(Self { given: given.map(|path| read_given(path).map(Rc::new)).transpose()?, ..Self::default() })
    }

    pub fn offer(&mut self, opened: &Opened) {
        let Some(state) = opened.files.iter().find(|file| file.name() == TRAINERS) else { return };
        let last = state.metadata.get("log_history").items().last().and_then(|entry| entry.get("step").as_u64());
        let folder = Place::of(&opened.label).map_or(opened.folder.clone(), |place| place.folder);
        if let Some(last) = last.filter(|&last| self.longest.get(&folder).is_none_or(|(known, _)| last > *known)) {
            self.longest.insert(folder, (last, Rc::new(Log::of_trainer(&state.path, &state.metadata))));
        }
    }

    /// Only what is known to be a save takes the log of a logger that happens to lie near it.
    pub fn of(&mut self, subject: &Subject, place: Option<&Place>, is_save: bool) -> Option<Rc<Log>> {
        if self.given.is_some() || subject.tables.captured_step().is_some() {
            return self.given.clone();
        }
        let own_folder = &subject.folders[0];
        let run = place.map_or(own_folder, |place| &place.folder);
        let longest = self.longest.get(run).map(|(_, log)| log);
        let own = subject.tables.file_named(TRAINERS).filter(|file| file.origin == Origin::Subject);
        if let Some(own) = own.filter(|file| !file.is_damaged()) {
            let longer = longest.filter(|log| goes_on_from(log, &own.metadata)).cloned();
            return longer.or_else(|| Some(Rc::new(Log::of_trainer(own.path.as_ref(), &own.metadata))));
        }
        let is_trainers = subject.tables.file_named("training_args.bin").is_some_and(|it| it.origin == Origin::Subject);
        if longest.is_some() && is_trainers {
            return longest.cloned();
        }
        let is_alone = subject.label == *own_folder;
        (is_save || is_trainers || is_alone).then(|| self.near(run))?
    }

    fn near(&mut self, folder: &Path) -> Option<Rc<Log>> {
        let search = || {
            let read = |found: &Found| match Log::read(found) {
                Ok(log) => Some(log).filter(Log::is_of_training),
                // A file that only has a log's name may be anything.
                Err((path, fault)) if beside::is_surely_a_log(&path) => {
                    self.unread.push(format!("{}: {fault}, so the log is unchecked", path.display()));
                    None
                }
                Err(_) => None,
            };
            let mut logs = beside::first_logs(folder, read);
            if logs.len() > 1 {
                let paths = list(logs.drain(..).map(|log| log.path.display().to_string()), 3);
                self.unread.push(format!("{paths}: which is these saves' log is not known; name it with --log"));
            }
            logs.pop().map(Rc::new)
        };
        self.beside.entry(folder.to_owned()).or_insert_with(search).clone()
    }
}

/// Whether a log has the last loss of this `trainer_state.json`. A folder may keep the saves of an abandoned run.
fn goes_on_from(log: &Log, state: &Value) -> bool {
    let last = state.get("log_history").items().iter().rfind(|entry| entry.has("loss"));
    last.is_none_or(|entry| {
        let logged = entry.get("step").as_u64().and_then(|step| log.get(Series::LOSS)?.at(step));
        logged.zip(entry.get("loss").as_f64()).is_some_and(|(a, b)| a == b || a.is_nan() && b.is_nan())
    })
}

fn read_given(path: &Path) -> Result<Log, String> {
    const WANTED: &str = "give --log a trainer_state.json, a TensorBoard event file or its folder, CSV or JSON Lines";
    let failed = |(path, fault): (PathBuf, _)| format!("{}: {fault}; {WANTED}", path.display());
    let mut failure = None;
    let mut logs = match store::is_folder(path) {
        false => vec![Log::read(&[path.to_owned()]).map_err(failed)?],
        true => beside::logs_under(path, |found| {
            Log::read(found).map_err(|fault| failure = Some(failed(fault))).ok().filter(Log::is_of_training)
        }),
    };
    if logs.len() > 1 {
        let paths = list(logs.iter().map(|log| log.path.display()), 3);
        return Err(format!("{}: it holds several logs; give --log one of {paths}", path.display()));
    }
    logs.pop().filter(Log::is_of_training).ok_or_else(|| {
        failure.unwrap_or_else(|| format!("{}: no loss or gradient norm is logged in it; {WANTED}", path.display()))
    })
}
