//! Orders the saves of a run by step, to find where the damage begins and which save to resume from.

mod contents;
mod names;
mod needs;
mod pieces;
mod place;
mod runs;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use ckpt_audit_sdk::Severity;
use ckpt_audit_store as store;
use serde::Serialize;

use crate::{Audited, Finding};
pub(crate) use contents::{Contents, has_weights};
use pieces::Piece;
pub(crate) use place::Place;
use runs::Moment;

/// Its finding says that something is absent, and not that anything there is wrong.
const INCOMPLETE_SAVE: &str = "integrity/incomplete-save";
/// Trainer keeps this in a save that it makes on a signal, until that is done.
const UNFINISHED_MARK: &str = "checkpoint-is-incomplete.txt";

#[derive(Debug, Serialize)]
pub struct Timeline {
    /// The folder that holds the saves.
    pub path: String,
    /// Earliest first.
    pub saves: Vec<Save>,
    /// The first save that is suspect or damaged.
    pub first_damaged: Option<String>,
    /// The last healthy save.
    pub resume_from: Option<String>,
    /// How many earlier saves `--latest` had no need to check.
    pub passed_over: usize,
}

#[derive(Debug, Serialize)]
pub struct Save {
    pub path: String,
    pub step: u64,
    pub state: Health,
    /// The rules that found damage in it.
    pub rules: Vec<String>,
    /// What resuming needs and it lacks.
    pub missing: Vec<String>,
    /// The files or folders that it is made of. `path` is the first.
    pub parts: Vec<String>,
    /// The `path` of each checkpoint in it.
    #[serde(skip)]
    pub checkpoints: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Healthy,
    /// Sound as far as it goes, but training could not carry on from it as it was.
    Incomplete,
    /// It could not all be read, for a reason that may not be its own.
    Unread,
    /// It has damage that is only a warning.
    Suspect,
    Damaged,
}

impl Health {
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Incomplete => "incomplete",
            Self::Unread => "unread",
            Self::Suspect => "suspect",
            Self::Damaged => "damaged",
        }
    }
}

impl Save {
    pub fn holds(&self, finding: &Finding) -> bool {
        self.checkpoints.contains(&finding.checkpoint)
    }
}

/// One timeline for each run. In a folder, those that training can carry on from come first.
/// `unchecked` saves show what the others should have, and are not listed.
pub(crate) fn timelines(
    given: &[PathBuf],
    checked: &[Audited],
    unchecked: &[Audited],
    findings: &[Finding],
) -> Vec<Timeline> {
    let mut damage: HashMap<&str, Vec<&Finding>> = HashMap::new();
    for finding in findings.iter().filter(|finding| finding.is_damage && finding.is_alarm()) {
        // A fault in the log that training got over has left nothing in the save.
        if finding.evidence.0.get("recovered").as_bool() != Some(true) {
            damage.entry(&finding.checkpoint).or_default().push(finding);
        }
    }
    let mut runs = runs::runs(pieces::find(given, &Vec::from_iter(checked.iter().chain(unchecked))));
    runs.sort_by_cached_key(|(folder, run)| {
        let checkpoints = run.iter().flat_map(|moment| &moment.pieces).flat_map(Piece::own);
        let has_optimizer = checkpoints.flat_map(|audited| &audited.contents.files).any(|file| file.has_optimizer);
        (*folder, !has_optimizer, run[0].pieces[0].path)
    });
    let unchecked = unchecked.iter().map(|audited| audited.path.as_str()).collect();
    runs.iter()
        .map(|(folder, run)| timeline(folder, run, &unchecked, &damage))
        .filter(|it| !it.saves.is_empty())
        .collect()
}

fn timeline(
    folder: &Path,
    run: &[Moment],
    unchecked: &HashSet<&str>,
    damage: &HashMap<&str, Vec<&Finding>>,
) -> Timeline {
    let mut saves: Vec<_> =
        run.iter().zip(needs::lacking(run)).map(|(moment, lacks)| judge(moment, lacks, damage)).collect();
    saves.retain(|save| !save.checkpoints.iter().any(|path| unchecked.contains(path.as_str())));
    let first_damaged = saves.iter().find(|save| matches!(save.state, Health::Suspect | Health::Damaged));
    let resume_from = saves.iter().rfind(|save| save.state == Health::Healthy);
    Timeline {
        path: if folder == Path::new("") { ".".to_owned() } else { folder.display().to_string() },
        first_damaged: first_damaged.map(|save| save.path.clone()),
        resume_from: resume_from.map(|save| save.path.clone()),
        passed_over: run.len() - saves.len(),
        saves,
    }
}

fn judge(moment: &Moment, missing: Vec<String>, damage: &HashMap<&str, Vec<&Finding>>) -> Save {
    let own = || moment.pieces.iter().flat_map(Piece::own);
    let of = |audited: &Audited| {
        let findings = damage.get(audited.path.as_str()).into_iter().flatten().copied();
        findings.filter(|finding| !audited.contents.damaged_strays.contains(&finding.file)).collect::<Vec<_>>()
    };
    let findings: Vec<_> = own().flat_map(of).collect();
    let is_read = |Audited { is_whole, unfinished, contents, .. }: &Audited| {
        let is_sound = unfinished.is_empty() && !contents.files.iter().any(|file| file.is_damaged);
        *is_whole || is_sound && !contents.damaged_strays.is_empty()
    };
    let is_marked = moment.pieces.iter().any(|piece| store::exists(&piece.path.join(UNFINISHED_MARK)));
    let worst = findings.iter().filter(|finding| finding.rule != INCOMPLETE_SAVE).map(|finding| finding.severity).max();
    let parts: Vec<_> = moment.pieces.iter().map(|piece| piece.path.display().to_string()).collect();
    Save {
        path: parts[0].clone(),
        step: moment.step,
        state: match worst {
            _ if is_marked => Health::Incomplete,
            Some(Severity::Error) => Health::Damaged,
            Some(_) => Health::Suspect,
            None if !own().all(is_read) => Health::Unread,
            None if !missing.is_empty() || !findings.is_empty() => Health::Incomplete,
            None => Health::Healthy,
        },
        rules: findings.iter().map(|finding| finding.rule.clone()).collect::<BTreeSet<_>>().into_iter().collect(),
        missing,
        parts,
        checkpoints: own().map(|audited| audited.path.clone()).collect(),
    }
}
