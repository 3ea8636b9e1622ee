//! Opens checkpoints.

mod scanned;

use std::path::{Path, PathBuf};

use ckpt_audit_formats::{Checkpoint, Format, RankSet, json, pair_codes_and_scales, shards};
use ckpt_audit_sdk::{Observation, Observed};
use rayon::prelude::*;

use crate::discover::{Candidate, Expectation, Input, Unit, is_save_folder};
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

/// Opens an input's checkpoints, and adds to its errors if it has none.
pub(crate) fn open(input: &mut Input) -> Vec<Opened> {
    let steps = crate::captured::take(input);
    let units = std::mem::take(&mut input.units);
    let opened: Vec<_> = units.into_iter().map(|unit| open_unit(unit, input)).collect();
    let has_weights = |unit: &Opened| {
        unit.files.iter().any(|file| file.format != Format::Json || shards::is_index_name(&file.name()))
    };
    let has_substance = |unit: &Opened| unit.files.iter().any(|file| !file.tensors.is_empty() || file.is_damaged());
    let (mut models, mut rest): (Vec<_>, Vec<_>) =
        opened.into_iter().partition(|unit| has_weights(unit) && has_substance(unit));
    models.extend(steps);
    if models.is_empty()
        && let Some(first) = rest.iter().position(has_weights)
    {
        models.push(rest.remove(first));
    }
    match models.first_mut() {
        Some(first) => {
            first.strays =
                rest.into_iter().flat_map(|unit| unit.files).filter(|file| file.name() != "config.json").collect()
        }
        None if input.errors.is_empty() => {
            let others: String = input.passed_over.drain(..).take(3).map(|reason| format!(" ({reason})")).collect();
            input.errors.push(format!(
                "{}: no checkpoint is there{others}; give a .safetensors, .pth, .pt, .bin or .ckpt file, or its folder",
                input.path.display()
            ));
        }
        None => {}
    }
    models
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
            .filter(|path| path.exists())
            .collect();
        files = paths.par_iter().map(|path| ckpt_audit_formats::open(path)).collect();
        shards::compare_with_index(&mut index, &files);
        files.push(index);
    }
    let opened: Vec<_> = unit.files.par_iter().map(|file| open(&file.path)).collect();
    for (Candidate { path, expectation }, file) in unit.files.iter().zip(opened) {
        match (expectation, other_content(&file, *expectation)) {
            (Expectation::Possible, Some(reason)) => input.passed_over.push(format!("{}: {reason}", path.display())),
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
        Expectation::Possible => {
            failure.kind == Observed::NotACheckpoint
                || matches!(file.format, Format::Unknown | Format::Pickle | Format::Json)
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
