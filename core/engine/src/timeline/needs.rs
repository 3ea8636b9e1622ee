//! What resuming needs, and which saves lack it. Nothing else in a save counts.

use std::collections::BTreeMap;
use std::path::Path;

use ckpt_audit_store as store;

use super::contents::Held;
use super::names::Name;
use super::pieces::Piece;
use super::runs::Moment;
use crate::discover::{is_save_folder, name, state_kind};

const LOG: &str = "trainer_state.json";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Weights,
    /// One of several models. It is needed when most saves have it.
    Model(String),
    Optimizer,
    Scheduler,
    /// A file that its trainer does not resume without.
    File(String),
}

/// What to call each need that a save meets, with a NUL in place of the save's number.
type Met = BTreeMap<Need, String>;

/// For each save, what it lacks and others of the run have.
pub(super) fn lacking(run: &[Moment]) -> Vec<Vec<String>> {
    let met: Vec<_> = run.iter().map(met_by).collect();
    let mut needs: BTreeMap<&Need, (usize, &str)> = BTreeMap::new();
    met.iter().flatten().for_each(|(need, called)| needs.entry(need).or_insert((0, called)).0 += 1);
    needs.retain(|need, (saves, _)| !matches!(need, Need::Model(_)) || *saves * 2 >= run.len());

    let lacks = |(moment, met): (&Moment, &Met)| {
        let (first, mut own) = (&moment.pieces[0], moment.pieces.iter().flat_map(Piece::own));
        // What a damaged file would have held is not known.
        if files(moment).any(|(_, file)| file.is_damaged) {
            return Vec::new();
        }
        let is_model_only = own.any(|audited| audited.contents.is_model_only);
        let is_waived = |need: &Need| is_model_only && matches!(need, Need::Optimizer | Need::Scheduler);
        let unmet = needs.iter().filter(|(need, _)| !met.contains_key(need) && !is_waived(need));
        let mut names: Vec<_> =
            unmet.map(|(_, (_, called))| called.replace('\0', first.digits().unwrap_or("N"))).collect();
        // Trainer writes its log last, so even a run's only save shows whether it was finished.
        let has = |name: &str| store::exists(&first.path.join(name));
        names.extend((is_save_folder(first.path) && has("training_args.bin") && !has(LOG)).then(|| LOG.to_owned()));
        names.sort();
        names.dedup();
        names
    };
    run.iter().zip(&met).map(lacks).collect()
}

fn files<'a>(moment: &'a Moment) -> impl Iterator<Item = (&'a Piece<'a>, &'a Held)> {
    let held = |piece: &'a Piece| piece.own().flat_map(|it| &it.contents.files).map(move |file| (piece, file));
    moment.pieces.iter().flat_map(held).filter(|(piece, file)| !piece.is_extra(&file.path))
}

fn met_by(moment: &Moment) -> Met {
    let mut met = Met::new();
    for (piece, file) in files(moment) {
        let (file_name, kind) = (name(&file.path), state_kind(&file.path));
        let within = file.path.strip_prefix(piece.path).ok().filter(|rest| *rest != Path::new(""));
        let mut called = within.map_or(file_name.clone(), |rest| rest.display().to_string());
        if let Some(digits) = piece.digits().filter(|_| within.is_none() || is_save_folder(&file.path)) {
            called = called.rsplit_once(digits).map_or(called.clone(), |(before, after)| format!("{before}\0{after}"));
        }
        // accelerate numbers the second model, optimizer and scheduler of a save, and loads each by that name.
        let stem = file_name.split('.').next().unwrap_or_default();
        let is_further =
            within.is_some() && stem.rsplit_once('_').is_some_and(|(_, number)| number.parse::<u8>().is_ok());
        let role = Name::new(&called, true);

        let mut meet = |need, called: &str| _ = met.entry(need).or_insert_with(|| called.to_owned());
        match kind {
            Some("optimizer" | "scheduler") if is_further && file_name.ends_with(".bin") => {
                meet(Need::File(stem.to_owned()), &called);
            }
            Some("optimizer") => meet(Need::Optimizer, &called),
            Some("scheduler") => meet(Need::Scheduler, &called),
            Some("custom_checkpoint" | "sampler" | "dl_state_dict") => meet(Need::File(stem.to_owned()), &called),
            Some(_) => {}
            None if file_name == LOG => meet(Need::File(LOG.to_owned()), &called),
            None => {
                if file.has_optimizer {
                    meet(Need::Optimizer, if file.has_weights { "optimizer state" } else { &called });
                }
                match role.model().or_else(|| piece.name.model()) {
                    _ if !file.has_weights || role.part() == ["ema"] => {}
                    Some(model) => meet(Need::Model(model), &called),
                    None if is_further && stem.contains("model_") => {
                        meet(Need::Model(stem.replace("pytorch_", "")), &called)
                    }
                    None => meet(Need::Weights, &called),
                }
            }
        }
    }
    met
}
