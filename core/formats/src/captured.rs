//! A step that the Python package captured: a manifest, and the files that it lists. See `docs/captured-step.md`.

use std::collections::HashMap;
use std::path::Path;

use ckpt_audit_sdk::{Observation, Observed, Role, Value};
use ckpt_audit_store as store;

use crate::{Checkpoint, Fault, json, roles, side};

pub const MANIFEST: &str = "captured-step.json";
pub const WEIGHTS: &str = "weights.safetensors";
pub const GRADIENTS: &str = "gradients.safetensors";
pub const OPTIMIZER: &str = "optimizer.safetensors";
pub const UPDATED: &str = "updated.safetensors";
pub const ROWS: &str = "rows.jsonl";
const BATCH: &str = "batch.safetensors";
const FROZEN: &str = "frozen.safetensors";
const CONFIGS: [&str; 2] = ["config.json", "adapter_config.json"];

const FORMAT: &str = "ckpt-audit-captured-step";
/// The newest version that is understood. Every earlier one must stay readable.
const VERSION: u64 = 1;

/// The manifest, then the files that rules read. The optimizer's has the tree of a saved `state_dict()`.
pub fn open(folder: &Path) -> Vec<Checkpoint> {
    let mut manifest = json::open(&folder.join(MANIFEST));
    if let Some(fault) = refusal(&manifest.metadata).filter(|_| !manifest.is_damaged()) {
        manifest.forget_contents();
        manifest.observe(fault);
    }
    if manifest.is_damaged() {
        return vec![manifest];
    }
    let groups = prepare(&mut manifest.metadata);
    let mut files = Vec::new();
    for name in [WEIGHTS, FROZEN, GRADIENTS, OPTIMIZER, UPDATED, BATCH, ROWS].into_iter().chain(CONFIGS) {
        let path = folder.join(name);
        match name {
            _ if !lists(&manifest.metadata, name) => {}
            _ if !store::is_taken(&path) => manifest.observe(missing(name)),
            UPDATED | BATCH => files.extend(damage_of(crate::open(&path))),
            ROWS => files.extend(damage_of(side::verify(&path))),
            _ if CONFIGS.contains(&name) => files.push(json::open(&path)),
            OPTIMIZER => files.push(with_groups(crate::open(&path), &groups)),
            _ => files.push(with_roles(crate::open(&path), name)),
        }
    }
    files.insert(0, manifest);
    files
}

/// The manifest, if these are the files of a captured step.
pub fn manifest<'a>(files: impl IntoIterator<Item = &'a Checkpoint>) -> Option<&'a Checkpoint> {
    files.into_iter().find(|file| file.name() == MANIFEST)
}

/// Whether the step has this file.
pub fn lists(manifest: &Value, name: &str) -> bool {
    manifest.get("files").items().iter().any(|listed| listed.as_str() == Some(name))
}

fn refusal(manifest: &Value) -> Option<Fault> {
    let lacking = ["files", "calls"].into_iter().find(|key| !matches!(manifest.get(key), Value::List(_)));
    Some(match (manifest.get("format").as_str(), manifest.get("version").as_u64(), lacking) {
        (Some(FORMAT), Some(version), _) if version > VERSION => Fault::Refused(format!(
            "it is a captured step of version {version}, and this audit reads up to {VERSION}; upgrade audit"
        )),
        (Some(FORMAT), Some(1..), None) => return None,
        (Some(FORMAT), Some(1..), Some(key)) => Fault::malformed(format!("it has no list of {key}")),
        _ => Fault::malformed("it lacks the format and version of a captured step"),
    })
}

/// No rule reads this file's contents, so only its damage is passed on.
fn damage_of(mut file: Checkpoint) -> Option<Checkpoint> {
    file.forget_contents();
    Some(file).filter(Checkpoint::is_damaged)
}

fn missing(name: &str) -> Observation {
    let mut seen = Observation::default();
    (seen.kind, seen.subject) = (Observed::MissingShard, name.to_owned());
    seen.detail = format!("it lists {name}, which is not there");
    seen
}

/// Turns the spellings of non-finite numbers into numbers, and takes out the optimizer's parameter groups.
fn prepare(manifest: &mut Value) -> Value {
    let mut groups = Value::List(Vec::new());
    let Value::Map(entries) = manifest else { return groups };
    for (key, value) in entries.iter_mut().filter(|(key, _)| key != "calls") {
        read_numbers(value);
        if let ("optimizer", Value::Map(fields)) = (key.as_str(), value)
            && let Some(at) = fields.iter().position(|(key, _)| key == "param_groups")
        {
            groups = fields.remove(at).1;
        }
    }
    groups
}

fn read_numbers(value: &mut Value) {
    match value {
        Value::Text(text) if matches!(text.as_str(), "nan" | "inf" | "-inf") => {
            *value = Value::Float(text.parse().unwrap_or(f64::NAN));
        }
        Value::List(items) => items.iter_mut().for_each(read_numbers),
        Value::Map(entries) => {
            entries.iter_mut().filter(|(key, _)| key != "param_names").for_each(|(_, item)| read_numbers(item));
        }
        _ => {}
    }
}

/// The file and the name say what a tensor is, where a checkpoint leaves that to be guessed.
fn with_roles(mut file: Checkpoint, name: &str) -> Checkpoint {
    for tensor in file.tensors.iter_mut().filter(|tensor| tensor.role != Some(Role::QuantizationScale)) {
        tensor.role = Some(match name {
            GRADIENTS => Role::Gradient,
            FROZEN if tensor.name.starts_with("buffers/") => Role::Buffer,
            _ => Role::Weight,
        });
    }
    file
}

fn with_groups(mut file: Checkpoint, groups: &Value) -> Checkpoint {
    let (mut states, mut places) = (Vec::<(&str, Vec<_>)>::new(), HashMap::new());
    for (index, tensor) in file.tensors.iter().enumerate() {
        if let Some((position, key)) = tensor.name.strip_prefix("state/").and_then(|rest| rest.split_once('/')) {
            let place = *places.entry(position).or_insert(states.len());
            states.resize(states.len().max(place + 1), (position, Vec::new()));
            states[place].1.push((key, Value::Tensor(index)));
        }
    }
    let state = Value::map(states.into_iter().map(|(position, state)| (position, Value::map(state))));
    file.metadata = Value::map([("state", state), ("param_groups", groups.clone())]);
    roles::assign(&mut file);
    file
}
