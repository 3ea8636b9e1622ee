//! Finds the checkpoints under a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::{RankSet, Stack, Weights, foreign_format, side, weights_in};
use ckpt_audit_sdk::text::list;
use ckpt_audit_store::{self as store, Kind};
use rayon::prelude::*;

use super::group::{group, take_rank_sets};
use super::names::{
    COMPANION_STEMS, expectation_of, extension, has_stem, is_loose_array, is_named_as_weights, is_save_folder, name,
    natural_order,
};
use super::{Candidate, Expectation, Input, Unread};

/// Files that a dataset has by the million, and that are not worth opening to see whether they are weights.
const PLAIN_EXTENSIONS: &[&str] = &[
    "json", "jsonl", "txt", "md", "py", "pyc", "yaml", "log", "csv", "xml", "jpg", "jpeg", "png", "webp", "tif", "wav",
    "flac", "mp3", "mp4", "parquet", "arrow",
];
/// The folders into which trainers split one distributed save, without any number at their end.
const PARTS_OF_A_SAVE: &[&str] = &["pytorch_model_fsdp", "model", "weights", "optimizer", "optim"];

#[derive(Default)]
struct Folder {
    path: PathBuf,
    candidates: Vec<Candidate>,
    rank_sets: Vec<RankSet>,
}

type Folders = BTreeMap<Vec<(String, u64)>, Folder>;

fn folder_at<'a>(folders: &'a mut Folders, path: &Path) -> &'a mut Folder {
    // Without any trailing slash.
    let path = path.components().as_path();
    folders.entry(natural_order(path)).or_insert_with(|| Folder { path: path.to_owned(), ..Folder::default() })
}

pub(super) fn walk(input: &mut Input) {
    let mut folders = Folders::new();
    input.folders.push(input.path.components().as_path().to_owned());
    for (path, sorted) in under(&input.path, &[]) {
        match sorted {
            Sorted::Folder => input.folders.extend(Some(path).filter(|folder| is_save_folder(folder))),
            Sorted::Unlisted(error) => input.errors.push(format!("{}: {error}", path.display())),
            Sorted::Candidate(expectation) => {
                let folder = folder_at(
                    &mut folders,
                    Some(Stack::folder_of(&path)).filter(|it| it.starts_with(&input.path)).unwrap_or(&input.path),
                );
                folder.candidates.push(Candidate { path, expectation });
            }
            Sorted::Foreign(format) => input.unread.push(Unread::foreign(path, format)),
            Sorted::Side => input.side_files.push(path),
            Sorted::Other => {}
        }
    }

    for Folder { path, candidates, rank_sets } in folders.values_mut() {
        candidates.sort_by_cached_key(|file| natural_order(&file.path));
        *rank_sets = take_rank_sets(path, candidates, true);
        // Other programs call a file `.metadata` too.
        rank_sets.retain(|set| set.files.iter().any(|file| name(file) != ".metadata" || Stack::is_index(file)));
    }
    adopt_rank_sets(&mut folders, &input.path);
    let is_model = |file: &Candidate| file.expectation == Expectation::Checkpoint;
    let has_model = folders.values().any(|it| it.candidates.iter().any(is_model) || !it.rank_sets.is_empty());
    for Folder { path, mut candidates, rank_sets } in folders.into_values() {
        let arrays: Vec<_> = candidates.extract_if(.., |file| has_model && is_loose_array(&file.path)).collect();
        if !arrays.is_empty() {
            let (folder, names) = (path.display(), list(arrays.iter().map(|file| name(&file.path)), 3));
            input.passed_over.push(format!("{folder}: {names} taken for data; name a NumPy file to check it"));
        }
        if !candidates.is_empty() || !rank_sets.is_empty() {
            input.units.extend(group(&path, candidates, rank_sets, true));
        }
    }
}

/// All that is in a folder and its subfolders, in order. Links are followed, since the Hugging Face cache is made of
/// them, but not back to a folder `around` this one.
fn under(folder: &Path, around: &[PathBuf]) -> Vec<(PathBuf, Sorted)> {
    let own = store::canonical(folder).unwrap_or_default();
    let entries = match store::list(folder) {
        _ if around.contains(&own) => return Vec::new(),
        Ok(_) if !around.is_empty() && store::exists(&folder.join("pyvenv.cfg")) => return Vec::new(),
        Ok(entries) => entries,
        Err(error) => return vec![(folder.to_owned(), Sorted::Unlisted(error))],
    };
    let around = [around, &[own]].concat();
    let visit = |(path, kind): (PathBuf, Kind)| match kind {
        Kind::Folder if !stands_for_a_file(&path) => under(&path, &around),
        _ => vec![(path.clone(), sort(&path))],
    };
    let inside: Vec<_> =
        entries.into_par_iter().filter(|(path, kind)| is_wanted(path, *kind)).flat_map_iter(visit).collect();
    (around.len() > 1).then(|| (folder.to_owned(), Sorted::Folder)).into_iter().chain(inside).collect()
}

/// Trainers put a save's rank files in a subfolder, and the rest of it beside that. This makes them one again.
fn adopt_rank_sets(folders: &mut Folders, root: &Path) {
    let mut by_parent: BTreeMap<PathBuf, Vec<(PathBuf, Stack)>> = BTreeMap::new();
    for folder in folders.values().filter(|folder| folder.path != root && folder.candidates.is_empty()) {
        if let ([only], Some(parent)) = (&folder.rank_sets[..], folder.path.parent()) {
            by_parent.entry(parent.to_owned()).or_default().push((folder.path.clone(), only.stack));
        }
    }
    for (parent, children) in by_parent {
        let beside = &folder_at(folders, &parent).candidates;
        let has_state = beside.iter().any(|file| has_stem(&file.path, COMPANION_STEMS).is_some())
            || store::is_file(&parent.join("trainer_state.json"));
        let stem = |path: &Path| name(path).trim_end_matches(|c: char| c == '_' || c.is_ascii_digit()).to_owned();
        let mut alike: BTreeMap<String, usize> = BTreeMap::new();
        children.iter().for_each(|(child, _)| *alike.entry(stem(child)).or_default() += 1);
        for (child, stack) in &children {
            let belongs = match stack {
                Stack::DeepSpeed => has_state && children.len() == 1,
                // `model_100` beside `model_200` is a series of saves.
                Stack::Megatron => false,
                Stack::Distributed | Stack::DistributedShards => {
                    PARTS_OF_A_SAVE.contains(&stem(child).as_str()) && alike[&stem(child)] == 1
                }
            };
            if belongs {
                let mut sets = std::mem::take(&mut folder_at(folders, child).rank_sets);
                folder_at(folders, &parent).rank_sets.append(&mut sets);
            }
        }
    }
}

fn is_wanted(path: &Path, kind: Kind) -> bool {
    match name(path).as_str() {
        ".metadata" => kind != Kind::Folder,
        "blobs" if kind == Kind::Folder => !store::is_folder(&path.with_file_name("snapshots")),
        name => !name.starts_with('.'),
    }
}

/// Mounting a file that does not exist leaves a folder. A full one, such as `last.ckpt/`, may be a save of many files.
fn stands_for_a_file(folder: &Path) -> bool {
    let is_empty = || store::list(folder).is_ok_and(|entries| entries.is_empty());
    side::is_side_file(&name(folder)) || expectation_of(folder) == Some(Expectation::Checkpoint) && is_empty()
}

enum Sorted {
    Folder,
    Unlisted(std::io::Error),
    Candidate(Expectation),
    Foreign(&'static str),
    Side,
    Other,
}

fn sort(path: &Path) -> Sorted {
    let expectation = expectation_of(path);
    match expectation {
        Some(Expectation::Checkpoint) => return Sorted::Candidate(Expectation::Checkpoint),
        _ if side::is_side_file(&name(path)) => return Sorted::Side,
        _ if PLAIN_EXTENSIONS.contains(&extension(path).as_str()) => return Sorted::Other,
        _ => {}
    }
    match (weights_in(path), foreign_format(path)) {
        (Ok(Some(Weights::Readable)), _) => Sorted::Candidate(expectation.unwrap_or(Expectation::Checkpoint)),
        (Ok(Some(Weights::Foreign(format))), _) | (_, Some(format)) => Sorted::Foreign(format),
        // What cannot be opened cannot be shown to be something else.
        (Err(_), _) if expectation.is_some() && store::is_file(path) => Sorted::Candidate(Expectation::Checkpoint),
        (Err(_), _) if path.extension().is_none() && store::is_file(path) && is_named_as_weights(path) => {
            Sorted::Candidate(Expectation::Checkpoint)
        }
        _ => expectation.map_or(Sorted::Other, Sorted::Candidate),
    }
}
