//! Finds the checkpoints under a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::{RankSet, Stack, foreign_format, weights_in};
use ckpt_audit_sdk::text::list;
use walkdir::{DirEntry, WalkDir};

use super::group::{group, take_rank_sets};
use super::names::{COMPANION_STEMS, expectation_of, extension, has_stem, is_loose_array, name, natural_order};
use super::{Candidate, Expectation, Input};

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
    // The Hugging Face cache links each file of a snapshot to a blob.
    let walk =
        WalkDir::new(&input.path).follow_links(true).sort_by_key(|entry| natural_order(entry.path())).into_iter();
    let is_hidden = |path: &Path| name(path).starts_with('.') && name(path) != ".metadata";
    let is_wanted = |entry: &DirEntry| match entry.file_type().is_dir() {
        true => !name(entry.path()).starts_with('.') && !entry.path().join("pyvenv.cfg").exists(),
        false => !is_hidden(entry.path()),
    };
    for entry in walk.filter_entry(|entry| entry.depth() == 0 || is_wanted(entry)) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => match (expectation_of(entry.path()), entry.into_path()) {
                (Some(expectation), path) => {
                    let folder = folder_at(&mut folders, path.parent().unwrap_or(Path::new("")));
                    folder.candidates.push(Candidate { path, expectation });
                }
                (None, path) => input.passed_over.extend(other_weights(&path)),
            },
            Err(error) => input.errors.extend(explain(&error, &input.path)),
        }
    }

    for Folder { path, candidates, rank_sets } in folders.values_mut() {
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

/// Names a file that is no candidate, if its name or its content says that it holds weights.
fn other_weights(path: &Path) -> Option<String> {
    let by_content = || weights_in(Some(path).filter(|path| !PLAIN_EXTENSIONS.contains(&extension(path).as_str()))?);
    Some(match by_content().or(foreign_format(path).map(|format| (format, false)))? {
        (format, false) => format!("{}: {format} files are not read", path.display()),
        (format, true) => format!("{}: it is a {format} file under another name; name it to check it", path.display()),
    })
}

fn explain(error: &walkdir::Error, root: &Path) -> Option<String> {
    let path = error.path().unwrap_or(root);
    if error.loop_ancestor().is_some() {
        None
    } else if path.is_symlink() && !path.exists() {
        let broken = format!("{}: it links to a file that is gone; download or copy it again", path.display());
        (expectation_of(path) == Some(Expectation::Checkpoint)).then_some(broken)
    } else {
        Some(format!("{}: {}", path.display(), error.io_error().map_or(error.to_string(), ToString::to_string)))
    }
}
