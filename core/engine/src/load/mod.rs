//! Opens checkpoints.

mod rank_files;
mod scanned;
mod weightless;
mod writing;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use ckpt_audit_formats::{Checkpoint, Format, RankSet, json, pair_codes_and_scales, shards, side};
use ckpt_audit_sdk::{Observation, Observed};
use ckpt_audit_store as store;
use rayon::prelude::*;

use crate::discover::{
    Candidate, Expectation, Input, Unit, Unread, is_named_as_weights, is_save_folder, natural_order,
};
pub(crate) use scanned::Scanned;

/// One checkpoint whose structure has been read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Opened {
    pub label: PathBuf,
    pub folder: PathBuf,
    pub files: Vec<Checkpoint>,
    /// Files with no tensors from elsewhere in the input. They are checked, and say nothing of this recipe.
    pub strays: Vec<Checkpoint>,
}

/// Opens an input's checkpoints. It adds to the input's errors if there is none, or if other weights go unread.
pub(crate) fn open(input: &mut Input) -> Vec<Opened> {
    let models = open_readable(input);
    let has_config = |model: &&Opened| model.files.iter().any(|file| file.name() == "config.json");
    let hub_models: HashSet<_> = models.iter().filter(has_config).map(|model| model.folder.as_path()).collect();
    let unchecked = input.unread.iter().filter(|file| file.holds_weights && !file.is_export_of(&hub_models));
    input.errors.extend(unchecked.filter(|_| !models.is_empty()).map(|Unread { path, reason, .. }| {
        format!(
            "{}: {reason}, so these weights are unchecked; move them away, or name the files to check",
            path.display()
        )
    }));
    models
}

/// For a command that wants one checkpoint, whatever else is there.
pub(crate) fn open_readable(input: &mut Input) -> Vec<Opened> {
    store::with_readers(|| open_units(input))
}

fn open_units(input: &mut Input) -> Vec<Opened> {
    let steps = crate::captured::take(input);
    let units = std::mem::take(&mut input.units);
    let mut units: Vec<_> = units.into_iter().map(|unit| open_unit(unit, input)).collect();
    rank_files::join(&mut units, &input.path);
    input.passed_over.extend(input.unread.iter().map(|file| format!("{}: {}", file.path.display(), file.reason)));
    add_side_files(&input.side_files, &mut units, &steps);
    if store::is_folder(&input.path) {
        add_weightless_saves(input, &mut units, &steps);
        units.iter_mut().for_each(|unit| writing::excuse(&mut unit.files, &unit.folder));
    }

    let is_settings = |file: &Checkpoint| side::is_side_file(&file.name());
    let has_checkpoint = |unit: &Opened| !unit.files.iter().all(is_settings);
    let is_substance = |file: &Checkpoint| {
        !file.tensors.is_empty() || file.format == Format::Weightless || file.is_damaged() && !is_settings(file)
    };
    let (mut models, mut rest): (Vec<_>, Vec<_>) =
        units.into_iter().partition(|unit| unit.files.iter().any(is_substance));
    models.extend(steps);
    if models.is_empty()
        && let Some(first) = rest.iter().position(has_checkpoint)
    {
        models.push(rest.remove(first));
    }
    if !models.is_empty() {
        adopt_strays(&mut models, rest);
    } else if input.errors.is_empty() {
        let others: String = input.passed_over.drain(..).take(3).map(|reason| format!(" ({reason})")).collect();
        input.errors.push(format!(
            "{}: no checkpoint is there{others}; give a .safetensors, .pth, .pt, .bin, .ckpt or .gguf file, or its folder",
            input.path.display()
        ));
    }
    models
}

/// The first unit in `folder`, which is made if there is none.
fn unit_in<'a>(units: &'a mut Vec<Opened>, folder: &Path) -> &'a mut Opened {
    let place = units.iter().position(|unit| unit.folder == folder).unwrap_or_else(|| {
        units.push(Opened { label: folder.to_owned(), folder: folder.to_owned(), ..Opened::default() });
        units.len() - 1
    });
    &mut units[place]
}

/// Verifies the side files that no unit has read, and gives those that are damaged to their folder's.
fn add_side_files(paths: &[PathBuf], units: &mut Vec<Opened>, steps: &[Opened]) {
    let read: HashSet<_> = units.iter().chain(steps).flat_map(|unit| &unit.files).map(|file| &file.path).collect();
    let folders: HashSet<_> = units.iter().map(|unit| unit.folder.as_path()).collect();
    // Other programs' files have these names too. Their syntax is their own, and they may be anywhere.
    let is_generic = |path: &Path| path.ends_with("config.json") || path.ends_with("params.json");
    let is_foreign = |file: &Checkpoint| is_generic(&file.path) && other_content(file, Expectation::Possible).is_some();
    let is_wanted = |path: &&PathBuf| {
        !read.contains(path) && (!is_generic(path) || path.parent().is_some_and(|folder| folders.contains(folder)))
    };
    let verified = paths.par_iter().filter(is_wanted).map(|path| side::verify(path));
    let damaged: Vec<_> = verified.filter(|file| file.is_damaged() && !is_foreign(file)).collect();
    for file in damaged {
        unit_in(units, file.path.parent().unwrap_or(Path::new(""))).files.push(file);
    }
}

fn add_weightless_saves(input: &Input, units: &mut Vec<Opened>, steps: &[Opened]) {
    let mut folders = weightless::folders(input, units);
    folders.retain(|folder| !steps.iter().any(|step| step.folder.starts_with(folder)));
    for folder in &folders {
        let unit = unit_in(units, folder);
        unit.label.clone_from(folder);
        unit.files.push(Checkpoint::of_folder(folder, Format::Weightless));
    }
    if !folders.is_empty() {
        units.sort_by_cached_key(|unit| natural_order(&unit.folder));
    }
}

/// Gives files with no tensors to the model in their folder or the nearest above, and failing that to the first.
fn adopt_strays(models: &mut [Opened], rest: Vec<Opened>) {
    let places: HashMap<_, _> = models.iter().enumerate().rev().map(|(at, model)| (model.folder.clone(), at)).collect();
    for Opened { folder, files, .. } in rest {
        let owner = &mut models[folder.ancestors().find_map(|folder| places.get(folder).copied()).unwrap_or(0)];
        // Rules would take another folder's config for this model's.
        owner.strays.extend(files.into_iter().filter(|file| file.name() != "config.json"));
    }
}

fn open_unit(unit: Unit, input: &mut Input) -> Opened {
    let open = |path: &Path| match path.extension().is_some_and(|extension| extension == "json") {
        true => json::open(path),
        false => ckpt_audit_formats::open(path),
    };
    let mut files = Vec::new();
    if let Some(mut index) = unit.index {
        let paths: Vec<_> = shards::named_by(&index)
            .iter()
            .map(|name| index.path.with_file_name(name))
            .filter(|path| store::is_taken(path))
            .collect();
        files = paths.par_iter().map(|path| ckpt_audit_formats::open(path)).collect();
        shards::compare_with_index(&mut index, &files);
        files.push(index);
    }
    let opened: Vec<_> = unit.files.par_iter().map(|file| open(&file.path)).collect();
    for (Candidate { path, expectation }, file) in unit.files.iter().zip(opened) {
        match (expectation, other_content(&file, *expectation)) {
            (Expectation::Possible, Some(reason)) => {
                let holds_weights = is_named_as_weights(path);
                input.unread.push(Unread { path: path.clone(), reason: reason.to_owned(), holds_weights });
            }
            (Expectation::Named, Some(reason)) => {
                input.errors.push(format!("{}: not a checkpoint: {reason}", path.display()))
            }
            _ => files.push(file),
        }
    }
    if unit.is_shard_set {
        shards::compare_with_names(&mut files);
    }
    files.extend(unit.rank_sets.iter().flat_map(RankSet::open));
    if files.iter().filter(|file| !file.tensors.is_empty()).count() > 1 {
        pair_codes_and_scales(&mut files);
    }
    for file in &files {
        input.passed_over.extend(file.unread.iter().map(|what| format!("{}: {what}", file.path.display())));
    }
    Opened { label: unit.label, folder: unit.folder, files, strays: Vec::new() }
}

/// Why a file whose name promises nothing is taken for something else, rather than for a damaged checkpoint.
fn other_content(file: &Checkpoint, expectation: Expectation) -> Option<&str> {
    let failure = file.observations.iter().find(|seen| seen.kind.is_failure())?;
    let is_failed_download = matches!(failure.subject.as_str(), Observation::LFS_POINTER | Observation::HTML_PAGE);
    let is_other = match expectation {
        // Some programs allow comments in their config.json.
        Expectation::Possible if side::is_side_file(&file.name()) => failure.kind == Observed::Malformed,
        Expectation::Possible if is_named_as_weights(&file.path) => {
            let is_unknown = file.format == Format::Unknown && failure.kind == Observed::Unreadable;
            is_unknown || failure.kind == Observed::NotACheckpoint && !is_failed_download
        }
        Expectation::Possible => {
            failure.kind == Observed::NotACheckpoint || matches!(file.format, Format::Unknown | Format::Pickle)
        }
        _ => failure.kind == Observed::NotACheckpoint && !is_failed_download,
    };
    is_other.then_some(&failure.detail)
}

/// Where to look for a model's tokenizer: its folder, the run's folder above a `checkpoint-N`, then its base's.
pub(crate) fn model_folders(model: &Opened, base: Option<&PathBuf>) -> Vec<PathBuf> {
    let run = model.folder.parent().filter(|_| is_save_folder(&model.folder)).map(Path::to_owned);
    [Some(model.folder.clone()), run, base.cloned()].into_iter().flatten().collect()
}
