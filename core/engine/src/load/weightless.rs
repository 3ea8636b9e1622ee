//! Finds the saves whose weights never arrived.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use ckpt_audit_formats::{Checkpoint, Format};
use ckpt_audit_store as store;

use super::Opened;
use crate::discover::{Input, is_result, is_save_folder, state_kind};
use crate::timeline::has_weights;

/// The folders that were begun as saves, and have no weights in or under them.
pub(super) fn folders(input: &Input, units: &[Opened]) -> Vec<PathBuf> {
    let files = || units.iter().flat_map(|unit| unit.files.iter().map(move |file| (unit.folder.as_path(), file)));
    let is_model = |file: &Checkpoint| {
        let is_lost = file.is_damaged() && (file.format != Format::Json || file.name().contains(".index."));
        (has_weights(file) || is_lost) && state_kind(&file.path).is_none() && !is_result(&file.path)
    };
    let unread = input.unread.iter().filter(|file| file.holds_weights).map(|file| file.path.as_path());
    let models = files().filter(|(_, file)| is_model(file)).map(|(folder, _)| folder).chain(unread);
    let filled: HashSet<&Path> = models.flat_map(Path::ancestors).collect();
    let filled_series: HashSet<_> = filled.iter().filter_map(|folder| series(folder)).collect();
    let mut states: HashMap<&Path, HashSet<_>> = HashMap::new();
    for (folder, file) in files() {
        states.entry(folder).or_default().extend(state_kind(&file.path).filter(|kind| *kind != "training_args"));
    }

    let was_begun = |folder: &Path| {
        let has = |name: &str| store::exists(&folder.join(name));
        let (states, is_named) = (states.get(folder).map_or(0, HashSet::len), is_save_folder(folder));
        let is_given = folder == input.path;
        let is_trainers = has("trainer_state.json") || has("training_args.bin");
        let has_config = has("config.json") || has("adapter_config.json");
        let has_whole_sibling = series(folder).is_some_and(|series| filled_series.contains(&series));
        match states {
            0 => is_named && (is_trainers || has_whole_sibling || has_config && is_given) || is_trainers && is_given,
            _ => is_trainers || has_config || has_whole_sibling || states > 1 && (is_named || is_given),
        }
    };
    let is_part_of_save = |folder: &Path| {
        let mut around = folder.ancestors().skip(1).take_while(|outer| outer.starts_with(&input.path));
        around.any(|outer| is_save_folder(outer) && (filled.contains(outer) || was_begun(outer)))
    };
    let all: BTreeSet<&Path> = states.keys().copied().chain(input.folders.iter().map(PathBuf::as_path)).collect();
    let weightless = all.into_iter().filter(|folder| !filled.contains(folder) && was_begun(folder));
    weightless.filter(|folder| !is_part_of_save(folder)).map(Path::to_owned).collect()
}

/// What a numbered folder has in common with the other saves of its run.
fn series(folder: &Path) -> Option<(&Path, String)> {
    let name = folder.file_name()?.to_string_lossy();
    let letters = name.replace(|c: char| c.is_ascii_digit(), "");
    (letters.len() < name.len()).then_some((folder.parent()?, letters))
}
