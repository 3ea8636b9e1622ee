//! Sharded Hugging Face checkpoints: an index, and files named `model-00001-of-00003.safetensors`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Component, Path};

use ckpt_audit_sdk::text::{count, fold_names};
use ckpt_audit_sdk::{Observation, Observed};

use crate::{Checkpoint, Fault};

pub fn is_index_name(name: &str) -> bool {
    name.ends_with(".json")
        && [".safetensors.index.", ".bin.index.", ".pdparams.index."].iter().any(|mark| name.contains(mark))
}

/// A file name that says which of how many shards it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardName<'a> {
    stem: &'a str,
    number: &'a str,
    total: &'a str,
    extension: &'a str,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (before, after) = name.rsplit_once("-of-")?;
        let (stem, number) = before.rsplit_once('-')?;
        let (total, extension) = after.split_once('.')?;
        let is_number = |text: &str| (1..=6).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit());
        (is_number(number) && is_number(total)).then_some(Self { stem, number, total, extension })
    }

    /// What the shards of one checkpoint have in common.
    pub fn family(&self) -> String {
        format!("{}-of-{}.{}", self.stem, self.total, self.extension)
    }
}

/// The tensors that an index promises, by the name of their file, which is an error if it leaves the folder.
fn promises(index: &Checkpoint) -> BTreeMap<Result<String, &str>, Vec<&str>> {
    let mut promised: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (tensor, file) in index.metadata.get("weight_map").entries() {
        let name = file.as_str().unwrap_or_default();
        promised.entry(inside(name).ok_or(name)).or_default().push(tensor.as_str());
    }
    promised
}

/// The one spelling of a path that stays inside its folder, so that no file is read twice under two names.
pub(crate) fn inside(name: &str) -> Option<String> {
    let parts = Path::new(name).components().filter(|part| *part != Component::CurDir);
    let parts = parts.map(|part| if let Component::Normal(part) = part { part.to_str() } else { None });
    Some(parts.collect::<Option<Vec<_>>>()?.join("/")).filter(|name| !name.is_empty())
}

pub(crate) fn escapes(name: &str) -> Fault {
    Fault::malformed(format!("it names {name:?}, which is not a file inside its folder"))
}

/// The files that an index names inside its own folder.
pub fn named_by(index: &Checkpoint) -> Vec<String> {
    promises(index).into_keys().flatten().collect()
}

/// Notes on `index` each way in which `shards`, the files that exist, differ from it.
pub fn compare_with_index(index: &mut Checkpoint, shards: &[Checkpoint]) {
    let mut seen: Vec<Observation> = Vec::new();
    let promised = promises(index);
    let by_path: HashMap<_, _> = shards.iter().map(|shard| (&shard.path, shard)).collect();
    if promised.is_empty() && !index.is_damaged() {
        seen.push(Fault::malformed("it has no weight_map").into());
    }
    for (name, tensors) in promised {
        let name = match &name {
            Ok(name) => name,
            Err(outside) => {
                seen.push(escapes(outside).into());
                continue;
            }
        };
        match by_path.get(&index.path.with_file_name(name)) {
            None => seen.push(missing(name, tensors.len() as u64)),
            Some(shard) if shard.is_damaged() => {}
            Some(shard) => {
                // Non-tensor entries, and tensors stored in parts, are keys of the shard too.
                let keys = shard.metadata.entries().iter().map(|(key, _)| key.as_str());
                let held: HashSet<_> = shard.tensors.iter().map(|tensor| tensor.name.as_str()).chain(keys).collect();
                let absent: Vec<_> = tensors.iter().filter(|tensor| !held.contains(**tensor)).collect();
                if !absent.is_empty() {
                    let (how_many, names) = (count(absent.len(), "tensor"), fold_names(absent));
                    seen.push(Fault::malformed(format!("it lists {how_many} that {name} lacks: {names}")).into());
                }
            }
        }
    }
    index.observations.extend(seen);
}

/// Notes on the first of a folder's shards that their index is absent, and any shard that their names imply.
pub fn compare_with_names(shards: &mut [Checkpoint]) {
    let names: Vec<_> = shards.iter().map(Checkpoint::name).collect();
    let present: Vec<_> = names.iter().filter_map(|name| ShardName::parse(name)).collect();
    let Some(ShardName { stem, number, total, extension }) = present.first() else { return };
    let numbers: HashSet<u32> = present.iter().filter_map(|shard| shard.number.parse().ok()).collect();
    let (first, width) = (u32::from(!numbers.contains(&0)), number.len());
    let wanted = first..first + total.parse().unwrap_or(0);
    for absent in wanted.filter(|number| !numbers.contains(number)).take(1000) {
        shards[0].observe(missing(&format!("{stem}-{absent:0width$}-of-{total}.{extension}"), 0));
    }
    // Other loaders find shards by name alone.
    if ["model", "pytorch_model", "diffusion_pytorch_model"].contains(stem) && *extension != "gguf" {
        shards[0].observe(missing(&format!("{stem}.{extension}.index.json"), 0));
    }
}

pub(crate) fn missing(name: &str, tensors: u64) -> Observation {
    let mut seen = Observation::default();
    (seen.kind, seen.subject, seen.amount) = (Observed::MissingShard, name.to_owned(), tensors);
    seen.detail = format!("{name} is missing");
    seen
}
