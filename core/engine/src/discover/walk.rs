//! Finds the checkpoints under a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::{RankSet, Stack, Weights, foreign_format, side, weights_in};
use ckpt_audit_sdk::text::list;
use walkdir::{DirEntry, WalkDir};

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
    // The Hugging Face cache links each file of a snapshot to a blob.
    let walk = WalkDir::new(&input.path).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    for entry in walk.filter_entry(is_wanted) {
        let path = match entry {
            Ok(entry) if entry.file_type().is_dir() && !stands_for_a_file(entry.path()) => {
                input.folders.extend(Some(entry.into_path()).filter(|folder| is_save_folder(folder)));
                continue;
            }
            Ok(entry) => entry.into_path(),
            Err(error) if error.loop_ancestor().is_some() => continue,
            Err(error) => match error.path().filter(|path| path.is_symlink() && !path.exists()) {
                Some(broken) if is_hidden(broken) => continue,
                Some(broken) => broken.to_owned(),
                None => {
                    let cause = error.io_error().map_or(error.to_string(), ToString::to_string);
                    input.errors.push(format!("{}: {cause}", error.path().unwrap_or(&input.path).display()));
                    continue;
                }
            },
        };
        match sort(&path) {
            Sorted::Candidate(expectation) => {
                let folder = folder_at(&mut folders, path.parent().unwrap_or(Path::new("")));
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
            || parent.join("trainer_state.json").is_file();
        let stem = |path: &Path| name(path).trim_end_matches(|c: char| c == '_' || c.is_ascii_digit()).to_owned();
        let mut alike: BTreeMap<String, usize> = BTreeMap::new();
        children.iter().for_each(|(child, _)| *alike.entry(stem(child)).or_default() += 1);
        for (child, stack) in &children {
            let belongs = match stack {
                Stack::DeepSpeed => has_state && children.len() == 1,
                // `model_100` beside `model_200` is a series of saves.
                Stack::Distributed => PARTS_OF_A_SAVE.contains(&stem(child).as_str()) && alike[&stem(child)] == 1,
            };
            if belongs {
                let mut sets = std::mem::take(&mut folder_at(folders, child).rank_sets);
                folder_at(folders, &parent).rank_sets.append(&mut sets);
            }
        }
    }
}

fn is_hidden(path: &Path) -> bool {
    name(path).starts_with('.') && name(path) != ".metadata"
}

fn is_wanted(entry: &DirEntry) -> bool {
    let (path, name) = (entry.path(), name(entry.path()));
    let is_cache_blobs = || name == "blobs" && path.with_file_name("snapshots").is_dir();
    match entry.file_type().is_dir() {
        true => !name.starts_with('.') && !path.join("pyvenv.cfg").exists() && !is_cache_blobs(),
        false => !is_hidden(path),
    }
}

/// Mounting a file that does not exist leaves a folder. A full one, such as `last.ckpt/`, may be a save of many files.
fn stands_for_a_file(folder: &Path) -> bool {
    let is_empty = || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    side::is_side_file(&name(folder)) || expectation_of(folder) == Some(Expectation::Checkpoint) && is_empty()
}

enum Sorted {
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
        (Err(_), _) if expectation.is_some() && path.is_file() => Sorted::Candidate(Expectation::Checkpoint),
        (Err(_), _) if path.extension().is_none() && path.is_file() && is_named_as_weights(path) => {
            Sorted::Candidate(Expectation::Checkpoint)
        }
        _ => expectation.map_or(Sorted::Other, Sorted::Candidate),
    }
}
