//! Joins the state dicts of model-parallel ranks into one, and compares what several of them hold.
//!
//! Their trees are walked together. Whatever cannot be joined, and any copy that differs, is listed under its rank's
//! name, so that it is still checked.

mod blocks;
mod copies;
mod cuts;
mod layout;
mod naming;

use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{Role, Value};

use super::joiner::{Joiner, renumbered};
use crate::{Checkpoint, Fault, Format, StoredTensor};
pub(super) use copies::are_akin;
use cuts::{Cut, Cuts};
use layout::Layout;
pub(super) use naming::{entry, name_state};

/// Counts that every rank of one save has alike.
const COUNTERS: &[&str] = &["iteration", "global_steps", "global_step"];
/// The keys of a model's state dict.
const MODELS: &[&str] = &["model", "module"];
/// Kernels that add in no fixed order leave a moment's copies this far apart, as a share of its size.
const MOMENT_NOISE: f64 = 1e-3;
pub(super) const MOST_RANKS: u64 = 1 << 16;

/// One rank's state dict, whose tensors are the holder's.
pub(super) struct Slice {
    pub label: String,
    /// Its place among the tensor-parallel ranks.
    pub place: u64,
    pub tree: Value,
}

type Members<'a> = [(&'a Slice, &'a Value)];

/// Makes each file's tensors the holder's, under the file's label, and gives its tree.
pub(super) fn hold(mut holder: Checkpoint, files: Vec<(String, Checkpoint)>) -> (Checkpoint, Vec<Value>) {
    let mut contents = Vec::new();
    for (label, mut file) in files {
        contents.push((label, std::mem::take(&mut file.metadata), std::mem::take(&mut file.tensors)));
        holder.rank_files.push(file);
    }
    let mut joiner = Joiner::new(holder);
    let adopt = |(file, (label, tree, tensors)): (usize, (String, Value, Vec<StoredTensor>))| {
        let first = joiner.whole.tensors.len();
        tensors.iter().try_for_each(|it| joiner.copy(format!("{label}/{}", it.name), file, it).map(drop))?;
        renumbered(&tree, &mut |index| Ok(first + index))
    };
    match contents.into_iter().enumerate().map(adopt).collect() {
        Ok(trees) => (joiner.whole, trees),
        Err(fault) => (joiner.finish(Err(fault)), Vec::new()),
    }
}

/// `width` is the number of tensor-parallel ranks, or for DTensors of all ranks.
pub(super) fn join(mut holder: Checkpoint, slices: &[Slice], width: u64) -> Checkpoint {
    let mut whole = Checkpoint::of_folder(&holder.path, holder.format);
    (whole.observations, whole.unread) = (holder.observations.clone(), holder.unread.clone());
    for file in &mut holder.rank_files {
        let fragments = std::mem::take(&mut file.tensors);
        whole.rank_files.push(file.clone());
        file.tensors = fragments;
    }
    let models = slices.iter().flat_map(|slice| MODELS.iter().flat_map(|key| slice.tree.get(key).entries()));
    let mut merger = Merger {
        holder: &holder,
        joiner: Joiner::new(whole),
        width: width.clamp(1, MOST_RANKS),
        cuts: slices.first().map(|first| Cuts::of(&first.tree)).unwrap_or_default(),
        weights: HashMap::new(),
        decided: HashMap::new(),
        used: HashSet::new(),
    };
    for (name, value) in models {
        merger.weights.entry(name).or_default().extend(merger.holder.tensor_at(value));
    }
    let members: Vec<_> = slices.iter().map(|slice| (slice, &slice.tree)).collect();
    let tree = merger.merge(&mut Vec::new(), &members).and_then(|tree| merger.leftovers().map(|()| tree));
    merger.joiner.finish(tree)
}

struct Merger<'a> {
    holder: &'a Checkpoint,
    joiner: Joiner,
    width: u64,
    cuts: Cuts,
    /// Each parameter's slices.
    weights: HashMap<&'a str, Vec<&'a StoredTensor>>,
    decided: HashMap<String, Cut>,
    used: HashSet<usize>,
}

impl<'a> Merger<'a> {
    fn merge(&mut self, path: &mut Vec<String>, members: &Members<'a>) -> Result<Value, Fault> {
        let Some(&(_, first)) = members.iter().find(|(_, value)| !value.is_null()) else { return Ok(Value::Null) };
        match (path.last().map_or("", String::as_str), first) {
            (key, Value::Int(_)) if path.len() == 1 && COUNTERS.contains(&key) => {
                let counts = members.iter().filter_map(|(slice, value)| Some((slice.label.clone(), value.as_u64()?)));
                self.joiner.compare_counts(key, counts);
            }
            // Each stage lists its own parameters.
            ("params", Value::List(names)) if names.iter().all(|name| name.as_str().is_some()) => {
                let (names, mut seen) = (members.iter().flat_map(|(_, names)| names.items()), HashSet::new());
                return Ok(names
                    .filter_map(Value::as_str)
                    .filter(|name| seen.insert(*name))
                    .collect::<Vec<_>>()
                    .into());
            }
            _ => {}
        }
        let mut under = |this: &mut Self, key: &str, members: &Members<'a>| {
            path.push(key.to_owned());
            let merged = this.merge(path, members);
            path.pop();
            merged
        };
        match first {
            Value::Tensor(_) => self.tensor(path, members),
            Value::Map(_) => {
                let (mut keys, mut places) = (Vec::<(&str, Vec<_>)>::new(), HashMap::new());
                for (slice, (key, value)) in
                    members.iter().flat_map(|(slice, it)| it.entries().iter().map(|it| (*slice, it)))
                {
                    let place = *places.entry(key).or_insert(keys.len());
                    keys.extend((place == keys.len()).then(|| (key.as_str(), Vec::new())));
                    keys[place].1.push((slice, value));
                }
                let entries = keys.iter().map(|(key, members)| Ok(((*key).to_owned(), under(self, key, members)?)));
                entries.collect::<Result<_, _>>().map(Value::Map)
            }
            Value::List(_) => {
                let longest = members.iter().map(|(_, list)| list.items().len()).max().unwrap_or(0);
                let column = |at: usize| {
                    Vec::from_iter(members.iter().filter_map(|(slice, list)| Some((*slice, list.items().get(at)?))))
                };
                (0..longest)
                    .map(|at| under(self, &at.to_string(), &column(at)))
                    .collect::<Result<_, _>>()
                    .map(Value::List)
            }
            _ => Ok(first.clone()),
        }
    }

    fn tensor(&mut self, path: &[String], members: &Members<'a>) -> Result<Value, Fault> {
        let indexed = members
            .iter()
            .filter_map(|&(slice, value)| if let Value::Tensor(index) = value { Some((slice, *index)) } else { None });
        let (ranks, indices): (Vec<&Slice>, Vec<usize>) = indexed.unzip();
        let slices: Vec<_> = indices.iter().map(|&index| &self.holder.tensors[index]).collect();
        let places: Vec<_> = ranks.iter().map(|rank| rank.place).collect();
        let layout = match slices[0].shard {
            Some(_) => Layout::of_shards(&slices, self.width),
            None => Layout::of_cut(self.cut_at(path, &slices), &slices, &places, self.width),
        };
        let layout = layout.filter(|_| slices.iter().all(|slice| slice.dtype == slices[0].dtype));
        let Layout { shape, blocks, is_strict } = layout.unwrap_or_else(|| Layout::copies(&slices, false));

        let name = if path.is_empty() { "tensor".to_owned() } else { path.join("/") };
        let tensor = self.joiner.tensor(name.clone(), slices[0].dtype, &shape, slices[0].role)?;
        let mut firsts = HashMap::new();
        for (at, own) in blocks.iter().enumerate() {
            self.used.insert(indices[at]);
            let first = *firsts.entry(own).or_insert(at);
            if first == at {
                for (origin, file, fragment) in own.iter().flat_map(|block| block.parts(self.holder, slices[at])) {
                    self.joiner.part(tensor, origin, file, &fragment)?;
                }
                continue;
            }
            let difference = copies::difference(self.holder, [slices[first], slices[at]], !is_strict);
            if own.is_empty() || difference.as_ref().is_some_and(|it| it.elements == 0) {
                continue;
            }
            let copy = self.list_apart(format!("{}/{name}", ranks[at].label), slices[at])?;
            let is_moment = matches!(slices[0].role, Some(Role::FirstMoment | Role::SecondMoment));
            let noise = if is_moment && slices[0].shard.is_none() { MOMENT_NOISE } else { 0.0 };
            if let Some(found) = difference.filter(|it| is_strict && it.largest > noise * it.scale) {
                let (ours, theirs, largest) = (&ranks[first].label, &ranks[at].label, number(found.largest));
                let detail = format!(
                    "{ours} and {theirs} differ in {} of its {} values, by up to {largest}",
                    found.elements,
                    slices[at].numel()
                );
                self.joiner.observe_replicas(&name, detail, found.elements, vec![tensor, copy]);
            }
        }
        Ok(Value::Tensor(tensor))
    }

    /// A weight's, or that of the parameter whose elementwise state this is.
    fn cut_at(&mut self, path: &[String], slices: &[&StoredTensor]) -> Cut {
        let name = match path {
            _ if self.holder.format == Format::DTensors => return Cut::Unknown,
            [model, name] if MODELS.contains(&model.as_str()) => name,
            [.., state, name, _] if state == "state" => name,
            _ => return Cut::Unknown,
        };
        let shape_of = |name: &str| Some(&self.weights.get(name)?.first()?.shape[..]);
        let Some(shape) = shape_of(name).filter(|shape| **shape == slices[0].shape) else { return Cut::Unknown };
        *self.decided.entry(name.clone()).or_insert_with(|| {
            match (self.cuts.cut(name, shape, shape_of), &self.weights[name.as_str()][..]) {
                // Only tied weights are on several stages.
                (_, [weight, ..]) if self.width == 1 && weight.role == Some(Role::Weight) => Cut::Whole,
                (Cut::RowsOrWhole, &[first, second, ..]) if are_akin(self.holder, [first, second]) => Cut::Whole,
                (Cut::RowsOrWhole, _) => Cut::Along(0),
                (cut, _) => cut,
            }
        })
    }

    /// It is one rank's copy or piece of a weight, and no parameter of its own.
    fn list_apart(&mut self, name: String, stored: &StoredTensor) -> Result<usize, Fault> {
        let role = stored.role.map(|role| if role == Role::Weight { Role::Buffer } else { role });
        let tensor = self.joiner.tensor(name, stored.dtype, &stored.shape, role)?;
        for part in &stored.parts {
            self.joiner.part(tensor, part.origin.clone(), part.file, self.holder.fragment(part))?;
        }
        Ok(tensor)
    }

    fn leftovers(&mut self) -> Result<(), Fault> {
        let used = std::mem::take(&mut self.used);
        let mut left =
            self.holder.tensors.iter().enumerate().filter(|(index, it)| !used.contains(index) && it.numel() > 0);
        left.try_for_each(|(_, stored)| self.list_apart(stored.name.clone(), stored).map(drop))
    }
}
