//! What a checkpoint holds that bears on resuming from it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use ckpt_audit_formats::{Checkpoint, saved_optimizers};
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{File, Origin, Role, Tensor, Value};

use crate::discover::state_kind;

/// Counts from the start of the run.
const GLOBAL_STEPS: &[&str] = &["global_step", "global_steps", "num_updates", "ss_steps"];
/// May count from the start of the epoch.
const STEPS: &[&str] = &["step", "iter", "iteration", "iter_num", "n_iter", "train_step", "steps", "iters"];
const EPOCHS: &[&str] = &["epoch", "current_epoch", "ss_epoch"];
/// Where trainers keep those, when not at the top.
const PROGRESS: &[&str] = &["meta", "state", "extra_state", "train_state", "trainer_state"];

#[derive(Debug, Default)]
pub(crate) struct Contents {
    /// With the epoch, where the step may count within one.
    pub step: Option<(u64, u64)>,
    pub epoch: Option<u64>,
    /// How many updates its optimizer has made.
    pub updates: Option<u64>,
    /// The same for all checkpoints whose weights have these names and shapes.
    pub layout: Option<u64>,
    pub files: Vec<Held>,
    /// Whether its trainer was told to leave out the optimizer.
    pub is_model_only: bool,
    /// Damaged files from other folders, which were checked with it and are no part of it.
    pub damaged_strays: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Held {
    pub path: PathBuf,
    pub has_weights: bool,
    pub has_optimizer: bool,
    pub is_damaged: bool,
}

pub(crate) fn has_weights(file: &Checkpoint) -> bool {
    file.tensors.iter().any(|tensor| is_weight(tensor.role.unwrap_or_default(), tensor.position))
}

fn is_weight(role: Role, position: Option<u64>) -> bool {
    role == Role::MasterCopy || matches!(role, Role::Weight | Role::PackedBits) && position.is_none()
}

impl Contents {
    pub fn of(tables: &Tables, folder: &Path) -> Self {
        let (own, strays): (Vec<&File>, Vec<_>) = (tables.files.iter())
            .filter(|file| file.origin == Origin::Subject)
            .partition(|file| Path::new(&file.path).starts_with(folder));
        let mut tensors: Vec<Vec<&Tensor>> = vec![Vec::new(); tables.files.len()];
        tables.tensors.iter().for_each(|tensor| tensors[tensor.file].push(tensor));
        let weights = |file: &File| tensors[file.index].iter().filter(|it| is_weight(it.role, it.position));
        let held = |file: &&File| Held {
            path: file.path.clone().into(),
            has_weights: weights(file).next().is_some(),
            has_optimizer: tensors[file.index]
                .iter()
                .any(|it| matches!(it.role, Role::FirstMoment | Role::SecondMoment))
                || file.format != "json" && !saved_optimizers(&file.metadata).is_empty(),
            is_damaged: file.is_damaged(),
        };

        // accelerate keeps a `step` with its random states, which counts micro-batches since the last update.
        let records = || {
            let is_record = |file: &&&File| match file.format.as_str() {
                "json" => file.name() == "trainer_state.json",
                _ => state_kind(Path::new(&file.path)).is_none_or(|kind| kind == "optimizer"),
            };
            let roots = own.iter().filter(is_record).map(|file| &file.metadata);
            roots.flat_map(|root| [root].into_iter().chain(PROGRESS.iter().map(|key| root.get(key))))
        };
        let stored = |keys: &[&str]| keys.iter().find_map(|key| records().find_map(|it| count(it.get(key), tables)));
        let epoch = stored(EPOCHS);
        let counters =
            own.iter().flat_map(|file| &tensors[file.index]).filter(|it| it.position.is_some() && it.key() == "step");
        let hash = |it: &&Tensor| BuildHasherDefault::<DefaultHasher>::default().hash_one((it.key(), &it.shape));
        Self {
            step: stored(GLOBAL_STEPS).map(|step| (0, step)).or_else(|| Some((epoch.unwrap_or(0), stored(STEPS)?))),
            epoch,
            updates: counters.filter_map(|it| count(&Value::Tensor(it.index), tables)).max(),
            layout: own.iter().flat_map(|file| weights(file)).map(hash).reduce(u64::wrapping_add),
            files: own.iter().map(held).collect(),
            is_model_only: own.iter().any(|file| file.metadata.get("save_only_model").as_bool() == Some(true)),
            damaged_strays: strays.iter().filter(|file| file.is_damaged()).map(|file| file.path.clone()).collect(),
        }
    }
}

/// A safetensors header holds numbers as text.
fn count(value: &Value, tables: &Tables) -> Option<u64> {
    let number = match value {
        Value::Tensor(index) => tables.tensors.get(*index).filter(|tensor| tensor.numel() == 1)?.stats?.max,
        Value::Text(text) => text.parse().ok()?,
        _ => value.as_f64()?,
    };
    (number >= 0.0 && number.fract() == 0.0).then_some(number as u64)
}
