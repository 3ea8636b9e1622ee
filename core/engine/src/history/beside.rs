//! Finds the files that loggers write near a run's saves.

use std::path::{Path, PathBuf};

use ckpt_audit_formats::log::Log;
use ckpt_audit_sdk::Series;
use ckpt_audit_store::{self as store, Kind};

use super::logs::TRAINERS;
use crate::discover::{name, natural_order, words};

/// Words in the names of logs, and of their folders.
const LOG_WORDS: &str = "log logs logging metrics history scalars progress summary loss losses stats results";
const FOLDER_WORDS: &str = "log logs runs tb tblogs tensorboard tboard summaries events metrics";
/// A folder of this name holds only saves, and their log is beside it.
const SAVES_WORDS: &str = "checkpoint checkpoints ckpt ckpts saves weights models snapshots";
const EVALUATION_WORDS: &str = "eval val valid validation test";
const DEPTH: usize = 3;

/// One log's files.
pub(super) type Found = Vec<PathBuf>;

fn has_word(path: &Path, list: &str) -> bool {
    words(&name(path)).iter().any(|word| list.split(' ').any(|listed| listed == word))
}

fn is_event_file(path: &Path) -> bool {
    name(path).contains("tfevents")
}

pub(super) fn is_surely_a_log(path: &Path) -> bool {
    is_event_file(path) || matches!(name(path).as_str(), "metrics.csv" | "metrics.jsonl" | "trainer_log.jsonl")
}

/// The logs of the nearest place that has any: the saves' folder, its folders of logs, and then those around it.
pub(super) fn first_logs(saves: &Path, mut read: impl FnMut(&Found) -> Option<Log>) -> Vec<Log> {
    let around = saves.parent().filter(|_| has_word(saves, SAVES_WORDS));
    for folder in [saves].into_iter().chain(around) {
        if let Some(log) = log_in(folder, &mut read) {
            return vec![log];
        }
        let of_logs = entries(folder).into_iter().filter(|path| has_word(path, FOLDER_WORDS) && store::is_folder(path));
        let logs: Vec<_> = of_logs.flat_map(|inner| logs_under(&inner, &mut read)).collect();
        if !logs.is_empty() {
            return logs;
        }
    }
    Vec::new()
}

/// One for each folder that has a log, but for those of evaluation, and for folders inside one that has.
pub(super) fn logs_under(root: &Path, mut read: impl FnMut(&Found) -> Option<Log>) -> Vec<Log> {
    logs_within(root, DEPTH, &mut read)
}

fn logs_within(folder: &Path, depth: usize, read: &mut impl FnMut(&Found) -> Option<Log>) -> Vec<Log> {
    if let Some(log) = log_in(folder, read) {
        return vec![log];
    }
    let inner = store::list(folder).into_iter().flatten();
    let wanted = inner.filter(|(path, kind)| depth > 1 && *kind == Kind::Folder && !has_word(path, EVALUATION_WORDS));
    // A link such as `latest` would find one log twice.
    wanted.filter(|(path, _)| !path.is_symlink()).flat_map(|(path, _)| logs_within(&path, depth - 1, read)).collect()
}

/// Several loggers in one folder wrote the same run. The one with most losses tells it best.
fn log_in(folder: &Path, read: &mut impl FnMut(&Found) -> Option<Log>) -> Option<Log> {
    let is_text_log = |path: &PathBuf| {
        let is_text = path.extension().is_some_and(|end| ["jsonl", "json", "csv", "tsv"].iter().any(|it| end == *it));
        let is_named = has_word(path, LOG_WORDS) && !has_word(path, EVALUATION_WORDS);
        is_text && is_named || matches!(name(path).as_str(), TRAINERS | "log.txt")
    };
    let files = entries(folder).into_iter().filter(|path| is_event_file(path) || is_text_log(path));
    let (mut events, others): (Vec<_>, Vec<_>) =
        files.filter(|path| store::is_file(path)).partition(|it| is_event_file(it));
    // Their names begin with the time, and an empty one's writer has yet to flush.
    events.retain(|path| store::entry(path).is_ok_and(|file| file.version.size > 0));
    let all = others.into_iter().map(|path| vec![path]).chain(Some(events).filter(|events| !events.is_empty()));
    // A summary such as `train_results.json` has a loss too, and no series.
    let points = |log: &Log| log.get(Series::LOSS).or(log.series.first()).map_or(0, |series| series.steps.len());
    all.filter_map(|found| read(&found)).filter(|log| points(log) > 1).max_by_key(points)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = store::paths_in(folder).collect();
    paths.sort_by_cached_key(|path| natural_order(path));
    paths
}
