//! Sorts the files under some paths into checkpoints, by their names.

mod exports;
mod group;
mod names;
mod walk;

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::shards::is_index_name;
use ckpt_audit_formats::{Checkpoint, RankSet, Stack, side};
use ckpt_audit_store::{self as store, Kind};

pub(crate) use exports::Unread;
use group::{group, take_rank_sets};
use names::{TEXT_EXTENSIONS, expectation_of, extension};
pub(crate) use names::{
    is_byproduct, is_named_as_weights, is_result, is_save_folder, is_written_by_saving, name, natural_order,
    state_kind, words,
};
use walk::walk;

/// One checkpoint: a model's weights, with the state and settings saved beside them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Unit {
    /// What to call it: its file, or its folder.
    pub label: PathBuf,
    pub folder: PathBuf,
    /// The shard index, which names more files.
    pub index: Option<Checkpoint>,
    pub rank_sets: Vec<RankSet>,
    pub files: Vec<Candidate>,
    /// Whether a folder held these as shards, so that all of them should be there.
    pub is_shard_set: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub path: PathBuf,
    pub expectation: Expectation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Expectation {
    /// Its name says that it is part of a checkpoint, so other content is damage.
    Checkpoint,
    /// The user named it, and its name says nothing.
    Named,
    /// It was found in a folder, and may be something else.
    Possible,
}

/// The checkpoints under one folder, or among the files named from one folder.
#[derive(Debug, Default)]
pub(crate) struct Input {
    pub path: PathBuf,
    pub units: Vec<Unit>,
    /// Configs, tokenizers and the like, whether or not a unit has them.
    pub side_files: Vec<PathBuf>,
    /// The folder that was given, and those under it that are named as saves.
    pub folders: Vec<PathBuf>,
    pub unread: Vec<Unread>,
    /// All that is not read, each with the reason.
    pub passed_over: Vec<String>,
    pub errors: Vec<String>,
}

pub(crate) fn discover(paths: &[PathBuf]) -> Vec<Input> {
    let mut inputs: Vec<(Input, Vec<PathBuf>)> = Vec::new();
    let (mut seen, mut by_folder) = (HashSet::new(), HashMap::new());
    for path in paths {
        let mut input = Input { path: path.clone(), ..Input::default() };
        match store::entry(path) {
            Err(error) if store::is_url(path) && error.kind() != ErrorKind::NotFound => {
                input.errors.push(format!("{}: {error}", path.display()));
            }
            Err(error) => input.errors.push(format!("{}: {error}; check the path", path.display())),
            Ok(entry) if entry.kind == Kind::Folder => store::with_readers(|| walk(&mut input)),
            Ok(_) if !seen.insert(path) => continue,
            Ok(_) => {
                let place = *by_folder.entry(Stack::folder_of(path)).or_insert(inputs.len());
                if place == inputs.len() {
                    inputs.push((input, Vec::new()));
                }
                inputs[place].1.push(path.clone());
                continue;
            }
        }
        inputs.push((input, Vec::new()));
    }
    for (input, named) in inputs.iter_mut().filter(|(_, named)| !named.is_empty()) {
        let has_checkpoint = named.iter().any(|path| expectation_of(path) == Some(Expectation::Checkpoint));
        let is_sidecar = |path: &Path| {
            let is_text = TEXT_EXTENSIONS.contains(&extension(path).as_str()) || name(path) == "latest";
            has_checkpoint && is_text && !is_index_name(&name(path))
        };
        let candidate = |path: &PathBuf| {
            let expectation = expectation_of(path).filter(|known| *known == Expectation::Checkpoint);
            Candidate { path: path.clone(), expectation: expectation.unwrap_or(Expectation::Named) }
        };
        let mut candidates = named.iter().filter(|path| !is_sidecar(path)).map(candidate).collect();
        input.side_files =
            named.iter().filter(|path| is_sidecar(path) && side::is_side_file(&name(path))).cloned().collect();
        let folder = Stack::folder_of(&named[0]);
        let rank_sets = take_rank_sets(folder, &mut candidates, false);
        input.units = group(folder, candidates, rank_sets, false);
        if let ([only], [unit]) = (&named[..], &mut input.units[..])
            && !unit.rank_sets.is_empty()
        {
            unit.label.clone_from(only);
        }
    }
    inputs.into_iter().map(|(input, _)| input).collect()
}
