//! DeepSpeed's step folders. Each rank saves one flat partition of each parameter group's float32 masters and
//! moments, and the model file says which parameters those are.
//!
//! The result is laid out as a plain training checkpoint is: `module/NAME`, and `optimizer/state/NAME/exp_avg`.

mod experts;
mod files;
mod layers;
mod model;
mod optimizer;
mod partition;

use std::collections::HashSet;
use std::mem::take;

use ckpt_audit_sdk::{Dtype, Role, Value};
use rayon::prelude::*;

use super::RankSet;
use super::joiner::{Joiner, renumbered};
use super::slices::{self, Slice, entry, name_state};
use crate::{Checkpoint, Fault, Format, StoredTensor, shards};
use experts::Experts;
use files::{FileName, Ranks};
use layers::{LayerFile, Layers};

/// Besides the ranks' own files, there are a pipeline's layers and a mixture's experts.
pub(super) fn is_file_name(name: &str) -> bool {
    let is_whole = ["layer_", "expert_", "expp_rank_"].iter().any(|start| name.starts_with(start));
    is_whole && name.ends_with("_states.pt") || FileName::parse(name).is_some()
}

pub(super) fn open(set: &RankSet) -> Vec<Checkpoint> {
    let opened: Vec<_> = set.files.par_iter().map(|path| crate::open(path)).collect();
    let (mut files, mut whole): (Vec<_>, Vec<_>) =
        opened.into_iter().partition(|file| FileName::parse(&file.name()).is_some());
    let names: Vec<_> = files.iter().filter_map(|file| FileName::parse(&file.name())).collect();
    let mut ranks = Ranks::new(&names, &files);
    // Someone who names a few ranks wants those files, and is missing nothing.
    let is_selection = !set.is_whole_folder && !ranks.missing.is_empty();
    let is_layer = |file: &Checkpoint| LayerFile::parse(&file.name()).is_some();
    let is_one_file =
        names.iter().all(|name| name.rank.is_none()) && ranks.slices.len() == 1 && !whole.iter().any(is_layer);
    if is_selection || names.is_empty() || is_one_file {
        if let Some(first) = files.first_mut().filter(|_| !is_selection) {
            first.observations.extend(ranks.missing.iter().map(|name| shards::missing(name, 0)));
        }
        files.append(&mut whole);
        return files;
    }

    take(&mut ranks.strangers).into_iter().for_each(|(file, fault)| files[file].observe(fault));
    files.iter_mut().zip(&names).for_each(|(file, name)| file.rank = name.rank);
    let kept_apart = whole.iter().filter_map(|file| Some((file.name(), LayerFile::parse(&file.name())?)));
    let kept_apart: Vec<_> = kept_apart.collect();
    files.extend(whole.extract_if(.., |file| is_layer(file)));
    let mut sources: Vec<_> = files
        .iter_mut()
        .map(|file| Source { metadata: take(&mut file.metadata), tensors: take(&mut file.tensors) })
        .collect();
    let mut joined = Checkpoint::of_folder(&set.folder, Format::Zero);
    let layers = Layers::gather(&kept_apart, &mut sources, &ranks);
    let missing = ranks.missing.iter().chain(layers.missing.iter().filter(|_| set.is_whole_folder));
    joined.observations.extend(missing.map(|name| shards::missing(name, 0)));
    let experts: Vec<_> = ranks.slices.values().map(|slice| Experts::of(slice, &sources)).collect();
    joined.rank_files = files;
    let mut reader = Reader {
        joiner: Joiner::new(joined),
        sources: &sources,
        prefix: String::new(),
        used: HashSet::new(),
        listed: HashSet::new(),
    };
    let joined = match reader.read(&ranks, &layers, &experts) {
        Ok(mut slices) if slices.len() > 1 => {
            let holder = reader.joiner.finish(Ok(Value::Null));
            slices.retain(|_| !holder.tensors.is_empty());
            slices.iter_mut().for_each(|slice| with_named_state(&mut slice.tree, &holder));
            slices::join(holder, &slices, layers.width)
        }
        read => reader.joiner.finish(read.map(|mut only| only.pop().map(|slice| slice.tree).unwrap_or_default())),
    };
    whole.insert(0, joined);
    whole
}

/// Without ZeRO, a model file holds an ordinary optimizer.
fn with_named_state(tree: &mut Value, holder: &Checkpoint) {
    let weights = tree.get("module").entries().to_vec();
    entry(tree, "optimizer").into_iter().for_each(|optimizer| name_state(optimizer, &weights, &holder.tensors));
}

/// A rank file as it is stored.
struct Source {
    metadata: Value,
    tensors: Vec<StoredTensor>,
}

/// A file, and one of its tensors.
type Place = (usize, usize);
/// A tensor's last key, dtype, shape and offset, and the CRC of its storage.
type Fingerprint<'a> = (&'a str, Dtype, &'a [u64], u64, u32);

struct Reader<'a> {
    joiner: Joiner,
    sources: &'a [Source],
    /// What the names of the slice being read begin with.
    prefix: String,
    used: HashSet<Place>,
    listed: HashSet<Fingerprint<'a>>,
}

impl<'a> Reader<'a> {
    fn read(&mut self, ranks: &Ranks, layers: &'a Layers, experts: &'a [Experts]) -> Result<Vec<Slice>, Fault> {
        let mut slices = Vec::new();
        for ((&number, slice), experts) in ranks.slices.iter().zip(experts) {
            let label = format!("mp_rank_{number:02}");
            if ranks.slices.len() > 1 {
                self.prefix = format!("{label}/");
            }
            let mut model = self.model(slice, layers.weights.get(&number).map_or(&[], Vec::as_slice))?;
            let optimizer = self.optimizer(slice, experts, &mut model)?;
            let mut entries = model.into_entries();
            entries.extend(optimizer.map(|optimizer| ("optimizer".to_owned(), optimizer)));
            let mut configs = self.sources.iter().map(|source| source.metadata.get("ds_config")).enumerate();
            if let Some((file, config)) = configs.find(|(_, config)| !config.is_null()).filter(|_| slices.is_empty()) {
                entries.push(("ds_config".to_owned(), self.adopt(file, config)?));
            }
            (0..ranks.slice_of.len())
                .filter(|&file| ranks.slice_of[file] == number)
                .try_for_each(|it| self.leftovers(it))?;
            slices.push(Slice { label, place: number % layers.width, tree: Value::Map(entries) });
        }
        (ranks.slice_of.len()..self.sources.len()).try_for_each(|file| self.leftovers(file))?;
        Ok(slices)
    }

    fn stored(&self, (file, index): Place) -> &'a StoredTensor {
        &self.sources[file].tensors[index]
    }

    /// A tree of one file's, with its tensors listed under their own names.
    fn adopt(&mut self, file: usize, value: &Value) -> Result<Value, Fault> {
        renumbered(value, &mut |index| {
            let stored = self.stored((file, index));
            self.used.insert((file, index));
            self.listed.extend(self.fingerprint((file, index)));
            self.joiner.copy(format!("{}{}", self.prefix, stored.name), file, stored)
        })
    }

    fn adopt_entries(&mut self, file: usize, map: &Value, left_out: &[&str]) -> Result<Vec<(String, Value)>, Fault> {
        let kept = map.entries().iter().filter(|(key, value)| !left_out.contains(&key.as_str()) && !value.is_null());
        kept.map(|(key, value)| Ok((key.clone(), self.adopt(file, value)?))).collect()
    }

    fn fingerprint(&self, place: Place) -> Option<Fingerprint<'a>> {
        let stored = self.stored(place);
        let view = stored.view.as_ref()?;
        let crc = self.joiner.whole.rank_files[place.0].blobs[view.blob].crc?;
        Some((stored.name.rsplit('/').next()?, stored.dtype, &stored.shape, view.offset, crc))
    }

    /// Lists by rank whatever was not joined, so that it is still checked. Exact copies are listed once.
    fn leftovers(&mut self, file: usize) -> Result<(), Fault> {
        let rank = self.joiner.whole.rank_files[file].rank.unwrap_or(0);
        for (index, stored) in self.sources[file].tensors.iter().enumerate() {
            let is_new = !self.used.contains(&(file, index))
                && stored.numel() > 0
                && self.fingerprint((file, index)).is_none_or(|fingerprint| self.listed.insert(fingerprint));
            if is_new {
                let tensor = self.joiner.copy(format!("{}rank_{rank}/{}", self.prefix, stored.name), file, stored)?;
                // It is one rank's copy or piece of a weight, and no parameter of its own.
                if stored.role == Some(Role::Weight) {
                    self.joiner.whole.tensors[tensor].role = Some(Role::Buffer);
                }
            }
        }
        Ok(())
    }
}
