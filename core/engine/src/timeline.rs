//! Orders the saves of a run by step, to find where the damage begins and which save to resume from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ckpt_audit_sdk::Severity;
use serde::Serialize;

use crate::{Audited, Finding};

/// What precedes the number in a save's name, most telling first: `epoch=3-step=1200.ckpt` is step 1200.
const COUNTERS: [&str; 8] = ["step", "steps", "iter", "iteration", "checkpoint", "ckpt", "epoch", "model"];
/// `model_0004999.pth` is a step, and `model_1.pth` one of several models.
const FEWEST_MODEL_DIGITS: usize = 3;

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
}

#[derive(Debug, Serialize)]
pub struct Save {
    pub path: String,
    pub step: u64,
    pub state: Health,
    /// The rules that found damage in it.
    pub rules: Vec<String>,
    /// The files that it lacks and an earlier save has.
    pub missing: Vec<String>,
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
        Path::new(&finding.checkpoint).starts_with(&self.path)
    }
}

/// One timeline for each series of saves that are named alike in one folder. `given` are the paths that the user named.
pub(crate) fn timelines(given: &[PathBuf], checkpoints: &[Audited], findings: &[Finding]) -> Vec<Timeline> {
    let mut series = BTreeMap::<_, BTreeMap<_, Vec<&Audited>>>::new();
    for audited in checkpoints {
        if let Some((save, Numbered { series: name, step })) = save_of(Path::new(&audited.path), given) {
            let folder = save.parent().unwrap_or(Path::new(""));
            series.entry((folder, name)).or_default().entry((step, save)).or_default().push(audited);
        }
    }
    series.into_iter().map(|((folder, _), saves)| timeline(folder, saves, findings)).collect()
}

fn timeline(folder: &Path, parts: BTreeMap<(u64, &Path), Vec<&Audited>>, findings: &[Finding]) -> Timeline {
    let mut saves = Vec::new();
    // A save is held to the files of the one before it, and to its lack too: several in a row may be cut short.
    let mut expected = BTreeSet::new();
    for ((step, path), parts) in parts {
        let files = file_names(path, step, &parts);
        let missing: Vec<_> = lacking(&expected, &files).map(|name| name.replace('\0', &step.to_string())).collect();
        if missing.is_empty() {
            expected = files;
        }
        let mut save = Save { path: path.display().to_string(), step, state: Health::Healthy, rules: vec![], missing };
        let damage: Vec<_> = findings.iter().filter(|it| it.is_damage && it.is_alarm() && save.holds(it)).collect();
        save.rules = damage.iter().map(|it| it.rule.clone()).collect::<BTreeSet<_>>().into_iter().collect();
        save.state = match damage.iter().map(|finding| finding.severity).max() {
            Some(Severity::Error) => Health::Damaged,
            Some(_) => Health::Suspect,
            None if parts.iter().any(|part| !part.is_whole) => Health::Unread,
            None if !save.missing.is_empty() => Health::Incomplete,
            None => Health::Healthy,
        };
        saves.push(save);
    }
    let first_damaged = saves.iter().find(|save| matches!(save.state, Health::Suspect | Health::Damaged));
    let resume_from = saves.iter().rfind(|save| save.state == Health::Healthy);
    Timeline {
        path: if folder == Path::new("") { ".".to_owned() } else { folder.display().to_string() },
        first_damaged: first_damaged.map(|save| save.path.clone()),
        resume_from: resume_from.map(|save| save.path.clone()),
        saves,
    }
}

/// The files within a save's folder, with a NUL where a name repeats the step, as `global_step200/` does.
fn file_names(save: &Path, step: u64, parts: &[&Audited]) -> BTreeSet<String> {
    let within = parts.iter().flat_map(|part| &part.files).filter_map(|file| Path::new(file).strip_prefix(save).ok());
    let part_name = |part: &std::ffi::OsStr| match part.to_string_lossy() {
        name if numbered(&name).is_some_and(|it| it.step == step) => name.replace(&step.to_string(), "\0"),
        name => name.into_owned(),
    };
    let names = within.map(|path| path.iter().map(part_name).collect::<Vec<_>>().join("/"));
    names.filter(|name| !name.is_empty()).collect()
}

/// The expected files with no counterpart. Numbers and extensions do not count, since a run that is resumed may shard
/// or serialize in another way, and the readers notice an absent shard themselves.
fn lacking<'a>(expected: &'a BTreeSet<String>, files: &BTreeSet<String>) -> impl Iterator<Item = &'a String> {
    let kind = |name: &str| {
        let stem = name.split(['.', '-']).next().unwrap_or_default().trim_start_matches("pytorch_");
        stem.chars().filter(|c| c.is_alphabetic()).collect::<String>()
    };
    let kinds: BTreeSet<_> = files.iter().map(|name| kind(name)).collect();
    expected.iter().filter(move |name| !kinds.contains(&kind(name)))
}

#[derive(Debug, PartialEq)]
struct Numbered {
    /// The letters of the name up to the step.
    series: String,
    step: u64,
}

/// The innermost numbered file or folder around a checkpoint, or the one around that if it has the same step.
/// A number in a folder above what was given, as in `model-2024/run`, says nothing of this run.
fn save_of<'a>(checkpoint: &'a Path, given: &[PathBuf]) -> Option<(&'a Path, Numbered)> {
    let is_given = |path: &&Path| {
        given
            .iter()
            .any(|it| path.starts_with(it) || it == checkpoint && it.parent() == Some(path) && it.extension().is_some())
    };
    let mut saves = checkpoint
        .ancestors()
        .take_while(is_given)
        .filter_map(|path| Some((path, numbered(path.file_name()?.to_str()?)?)));
    let innermost = saves.next()?;
    let step = innermost.1.step;
    Some(saves.take_while(|(_, outer)| outer.step == step).last().unwrap_or(innermost))
}

fn numbered(name: &str) -> Option<Numbered> {
    let name = name.to_ascii_lowercase();
    let after = |counter: &str| {
        name.match_indices(counter).find_map(|(at, _)| {
            let (series, rest) = name.split_at(at + counter.len());
            let rest = rest.strip_prefix(['-', '_', '=', '.']).unwrap_or(rest);
            let (digits, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
            let has_unit = tail.starts_with("-of-") || tail.starts_with(char::is_alphabetic);
            let is_step = !has_unit && (counter != "model" || digits.len() >= FEWEST_MODEL_DIGITS);
            let series = series.chars().filter(|c| c.is_alphabetic()).collect();
            Some(Numbered { series, step: digits.parse().ok().filter(|_| is_step)? })
        })
    };
    COUNTERS.into_iter().find_map(after)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_read_from_the_names_that_trainers_give() {
        let named = [
            ("checkpoint-500", Some(500)),
            ("global_step1200", Some(1200)),
            ("iter_0001000", Some(1000)),
            ("ckpt_04.pth", Some(4)),
            ("epoch=3-step=1200.ckpt", Some(1200)),
            ("epoch=7-val_loss=nan.ckpt", Some(7)),
            ("model_0004999.pth", Some(4999)),
            ("model_1.safetensors", None),
            ("model-00001-of-00002.safetensors", None),
            ("checkpoint-best", None),
            ("llama-checkpoint-7b", None),
            ("last.ckpt", None),
        ];
        named.into_iter().for_each(|(name, step)| assert_eq!(numbered(name).map(|it| it.step), step, "{name}"));
    }

    #[test]
    fn a_save_is_the_innermost_numbered_folder_unless_the_next_repeats_its_step() {
        let save = |path, given: &str| save_of(Path::new(path), &[given.into()]).and_then(|save| save.0.to_str());
        assert_eq!(save("try-step-2/checkpoint-100/ema", "try-step-2"), Some("try-step-2/checkpoint-100"));
        assert_eq!(save("run/checkpoint-100/global_step100", "run"), Some("run/checkpoint-100"));
        assert_eq!(save("checkpoint-100/model.bin", "checkpoint-100/model.bin"), Some("checkpoint-100"));
        assert_eq!(save("model-2024/run", "model-2024/run"), None);
    }
}
