//! Opens and scans checkpoints, and lays them out as the tables that plugins see.

use std::path::{Path, PathBuf};

use ckpt_audit_formats::{Checkpoint, Format, json, shards};
use ckpt_audit_scan::{Scanner, scan, workload};
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{File, Observed, Origin, Stats, Tensor, Value};
use rayon::prelude::*;

use crate::Progress;
use crate::discover::{Candidate, Expectation, Input, Unit};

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
    let units = std::mem::take(&mut input.units);
    let opened: Vec<_> = units.into_iter().map(|unit| open_unit(unit, input)).collect();
    let has_weights = |unit: &Opened| {
        unit.files.iter().any(|file| file.format != Format::Json || shards::is_index_name(&file.name()))
    };
    let has_substance = |unit: &Opened| unit.files.iter().any(|file| !file.tensors.is_empty() || file.is_damaged());
    let (mut models, mut rest): (Vec<_>, Vec<_>) =
        opened.into_iter().partition(|unit| has_weights(unit) && has_substance(unit));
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
    if let Some(mut index) = unit.index.as_deref().map(json::open) {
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
    Opened { label: unit.label, folder: unit.folder, files, strays: Vec::new() }
}

/// Why a file whose name promises nothing is taken for something else, rather than for a damaged checkpoint.
fn other_content(file: &Checkpoint, expectation: Expectation) -> Option<&str> {
    let failure = file.observations.iter().find(|seen| seen.kind.is_failure())?;
    let is_failed_download = failure.subject.contains("LFS") || failure.subject.contains("HTML");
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
    let is_save = model.folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with("checkpoint-"));
    let run = model.folder.parent().filter(|_| is_save).map(Path::to_owned);
    [Some(model.folder.clone()), run, base.cloned()].into_iter().flatten().collect()
}

/// Files with their statistics.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scanned {
    pub files: Vec<Checkpoint>,
    stats: Vec<Vec<Option<Stats>>>,
}

impl Scanned {
    pub fn new(
        mut files: Vec<Checkpoint>,
        label: &Path,
        scanner: &Scanner,
        progress: &dyn Progress,
    ) -> Result<Self, String> {
        progress.start(&format!("scanning {}", label.display()), files.iter().map(workload).sum());
        let stats = scan(&mut files, scanner, &|bytes| progress.advance(bytes))?;
        Ok(Self { files, stats })
    }

    /// For a command that reads the values in its own way.
    pub fn unscanned(files: Vec<Checkpoint>) -> Self {
        Self { stats: files.iter().map(|file| vec![None; file.tensors.len()]).collect(), files }
    }

    pub fn config(&self) -> Option<&Value> {
        self.files.iter().find(|file| file.name() == "config.json").map(|file| &file.metadata)
    }

    /// The tables of a subject and, after it, its base. The recipe and the data are left for the caller.
    pub fn tables(&self, base: Option<&Self>) -> Tables {
        let mut tables = Tables::default();
        self.add_to(&mut tables, Origin::Subject);
        let config = self.config().or(base.and_then(Self::config)).unwrap_or(&Value::Null);
        ckpt_audit_layout::link(&self.files, &mut tables.tensors, config);
        base.into_iter().for_each(|base| base.add_to(&mut tables, Origin::Base));
        let observations = tables.files.iter_mut().flat_map(|file| &mut file.observations);
        observations.enumerate().for_each(|(id, seen)| seen.id = id);
        tables
    }

    fn add_to(&self, tables: &mut Tables, origin: Origin) {
        for (checkpoint, stats) in self.files.iter().zip(&self.stats) {
            let first = tables.tensors.len();
            let mut file = File::default();
            (file.index, file.origin, file.size) = (tables.files.len(), origin, checkpoint.size);
            (file.path, file.format) = (checkpoint.path.display().to_string(), checkpoint.format.name().to_owned());
            (file.metadata, file.observations) = (checkpoint.metadata.clone(), checkpoint.observations.clone());
            renumber(&mut file.metadata, first);
            file.observations.iter_mut().flat_map(|seen| &mut seen.tensors).for_each(|index| *index += first);
            for (stored, stats) in checkpoint.tensors.iter().zip(stats) {
                let mut tensor = Tensor::default();
                (tensor.index, tensor.file, tensor.origin) = (tables.tensors.len(), file.index, origin);
                (tensor.name, tensor.dtype, tensor.shape) = (stored.name.clone(), stored.dtype, stored.shape.clone());
                (tensor.role, tensor.position, tensor.stats) =
                    (stored.role.unwrap_or_default(), stored.position, *stats);
                tables.tensors.push(tensor);
            }
            tables.files.push(file);
        }
    }
}

/// Makes a file's tensor indices count from `first`.
fn renumber(value: &mut Value, first: usize) {
    match value {
        Value::Tensor(index) => *index += first,
        Value::List(items) => items.iter_mut().for_each(|item| renumber(item, first)),
        Value::Map(entries) => entries.iter_mut().for_each(|(_, item)| renumber(item, first)),
        _ => {}
    }
}
