//! The optimizer files: flat masters, and the state of an optimizer that sees each partition as one parameter.

use std::collections::{BTreeMap, HashMap};

use ckpt_audit_sdk::{Dtype, Role, Value};

use super::experts::Experts;
use super::files::Slice;
use super::model::{Flats, Model};
use super::partition::Partitioning;
use super::{Place, Reader};
use crate::{BlobReader, Fault, saved_optimizers};

/// The keys of the masters and of the inner optimizer: under stages 1 and 2, then under stage 3.
const MASTERS: [&str; 2] = ["single_partition_of_fp32_groups", "fp32_flat_groups"];
const INNER: [&str; 2] = ["base_optimizer_state", "optimizer_state_dict"];

/// One rank's state.
#[derive(Clone)]
struct Saved<'a> {
    rank: u64,
    file: usize,
    root: &'a Value,
    is_stage_3: bool,
    masters: &'a [Value],
    groups: &'a [Value],
    /// For each partition, its parameter group and its state. Stage 3 cuts a large group into several.
    states: Vec<(usize, &'a Value)>,
}

impl<'a> Saved<'a> {
    fn new(rank: u64, file: usize, metadata: &'a Value) -> Option<Self> {
        let root = metadata.get("optimizer_state_dict");
        let kind = MASTERS.iter().position(|key| root.has(key))?;
        let inner = root.get(INNER[kind]);
        let (groups, states) = match saved_optimizers(inner).into_iter().next() {
            Some(optimizer) => {
                let groups = optimizer.states.into_iter().enumerate();
                let states = groups.flat_map(|(group, states)| states.into_iter().map(move |state| (group, state)));
                (optimizer.groups, states.collect())
            }
            // An elastic checkpoint has only the states.
            None => (&[][..], inner.items().iter().enumerate().collect()),
        };
        Some(Self { rank, file, root, is_stage_3: kind == 1, masters: root.get(MASTERS[kind]).items(), groups, states })
    }

    fn state(&self, partition: usize) -> &'a Value {
        self.states
            .get(partition)
            .filter(|_| self.states.len() == self.masters.len())
            .map_or(&Value::Null, |found| found.1)
    }
}

/// A parameter's name, and its state.
type State<'a> = (&'a str, Value);

impl<'a> Reader<'a> {
    /// The state dict that the optimizer would have without ZeRO, keyed by name.
    pub(super) fn optimizer(
        &mut self,
        slice: &Slice,
        experts: &'a Experts,
        model: &mut Model<'a>,
    ) -> Result<Option<Value>, Fault> {
        let sources = self.sources;
        let saved: Vec<_> = slice
            .optimizers
            .iter()
            .filter_map(|(&rank, &file)| Saved::new(rank, file, &sources[file].metadata))
            .collect();
        let Some(first) = saved.first() else { return Ok(None) };
        let mut by_group: BTreeMap<usize, Vec<State>> = (0..first.groups.len()).map(|group| (group, vec![])).collect();
        let mut unjoined = 0;
        for partition in 0..first.masters.len() {
            let group = first.states.get(partition).map_or(partition, |found| found.0);
            // Keys are looked up in both for each partition.
            let options = first.groups.get(group).map_or(0, |options| options.entries().len());
            self.joiner.budget.charge((options + first.root.entries().len()) as u64)?;
            let mut joined = Vec::new();
            if let Some(by_rank) = experts.shapes.get(&partition) {
                let (ranks, sharing) = (by_rank.len() as u64, slice.world / by_rank.len() as u64);
                self.joiner.budget.charge(ranks * saved.len() as u64)?;
                for (own, shapes) in (0..).zip(by_rank) {
                    let placed = saved
                        .iter()
                        .map(|it| (experts.place(it.rank, ranks, sharing), it))
                        .filter(|(at, _)| at.0 == own);
                    let sharers: Vec<_> = placed.map(|((_, rank), it)| Saved { rank, ..it.clone() }).collect();
                    joined.push(self.partition(&sharers, partition, sharing, Some(shapes), model)?);
                }
            } else {
                // Experts that are not known by their names would share them across ranks.
                let is_expert = first.groups.get(group).is_some_and(|group| group.get("moe").as_bool() == Some(true));
                let shapes =
                    model.shapes.get(partition).filter(|_| model.shapes.len() == first.masters.len() && !is_expert);
                joined.push(self.partition(&saved, partition, slice.world, shapes, model)?);
            }
            unjoined += usize::from(joined.contains(&None));
            by_group.entry(group).or_default().extend(joined.into_iter().flatten().flatten());
        }
        if unjoined > 0 && !self.joiner.whole.is_damaged() {
            let total = first.masters.len();
            self.joiner.whole.unread.push(format!(
                "{unjoined} of {total} ZeRO partitions could not be cut into parameters (such as state that was \
                 offloaded to NVMe), so what the rank files hold of them is checked flat"
            ));
        }

        let mut groups = Vec::new();
        for (&group, states) in &by_group {
            let mut options = self.adopt_entries(
                first.file,
                first.groups.get(group).unwrap_or(&Value::Null),
                &["params", "param_names"],
            )?;
            options.push(("params".to_owned(), states.iter().map(|(name, _)| *name).collect::<Vec<_>>().into()));
            groups.push(Value::Map(options));
        }
        let left_out =
            [&MASTERS[..], &INNER, &["param_slice_mappings", "param_alignment_paddings", "group_paddings"]].concat();
        let mut entries = self.adopt_entries(first.file, first.root, &left_out)?;
        entries.push(("state".to_owned(), Value::map(by_group.into_values().flatten())));
        entries.push(("param_groups".to_owned(), Value::List(groups)));
        Ok(Some(Value::Map(entries)))
    }

    /// The state of each parameter of one partition, unless its tensors do not fit the shapes.
    fn partition(
        &mut self,
        saved: &[Saved<'a>],
        partition: usize,
        world: u64,
        shapes: Option<&'a Value>,
        model: &mut Model<'a>,
    ) -> Result<Option<Vec<State<'a>>>, Fault> {
        let Some(shapes) = shapes.filter(|_| !saved.is_empty()) else { return Ok(None) };
        let place = |saved: &Saved, value: &Value| match value {
            Value::Tensor(index) => Some((saved.rank, (saved.file, *index))),
            _ => None,
        };
        let masters: Flats = saved.iter().filter_map(|saved| place(saved, saved.masters.get(partition)?)).collect();
        let mut kinds: Vec<(&str, Flats)> = Vec::new();
        let mut known = HashMap::new();
        for saved in saved {
            let entries = saved.state(partition).entries();
            self.joiner.budget.charge(entries.len() as u64 * 16)?;
            for (key, found) in entries.iter().filter_map(|(key, value)| Some((key.as_str(), place(saved, value)?))) {
                let kind = *known.entry(key).or_insert(kinds.len());
                kinds.extend((kind == kinds.len()).then(|| (key, Vec::new())));
                if kinds[kind].1.last().is_none_or(|last| last.0 != saved.rank) {
                    kinds[kind].1.push(found);
                }
            }
        }
        let Some(partitioning) = self.partitioning(&saved[0], partition, world, shapes.entries(), &masters, &kinds)
        else {
            return Ok(None);
        };

        let mut steps: Vec<_> =
            saved.iter().filter_map(|it| Some((it.file, it.state(partition).get("step").as_f64()?))).collect();
        for &(_, place) in kinds.iter().filter(|(key, _)| *key == "step").flat_map(|(_, steps)| steps) {
            let Some(count) = self.scalar(place).filter(|count| count.is_finite()) else { continue };
            self.used.insert(place);
            steps.push((place.0, count));
        }
        let named: Vec<_> =
            steps.iter().map(|&(file, count)| (self.joiner.whole.rank_files[file].name(), count as u64)).collect();
        self.joiner.compare_counts("the optimizer's step", named.into_iter());
        let step = steps.first().map(|(_, count)| *count);
        kinds.retain(|(key, flats)| *key != "step" && self.all_fit(&partitioning, flats));

        let mut states = Vec::new();
        for parameter in &partitioning.parameters {
            let name = parameter.name;
            let mut state: Vec<_> = step.map(|step| ("step", Value::Float(step))).into_iter().collect();
            // Where the module does not hold a weight, its master is the only copy, and stands in for it.
            if model.holds(name) {
                let path = format!("optimizer/state/{name}/master_param");
                state.push(("master_param", self.join(&path, None, &partitioning, parameter, &masters)?));
            } else {
                let path = format!("module/{name}");
                model.set(name, self.join(&path, Some(Role::Weight), &partitioning, parameter, &masters)?);
            }
            for (key, flats) in &kinds {
                let path = format!("optimizer/state/{name}/{key}");
                state.push((key, self.join(&path, None, &partitioning, parameter, flats)?));
            }
            states.push((name, Value::map(state)));
        }
        Ok(Some(states))
    }

    fn partitioning(
        &self,
        first: &Saved,
        partition: usize,
        world: u64,
        shapes: &'a [(String, Value)],
        masters: &Flats,
        kinds: &[(&str, Flats)],
    ) -> Option<Partitioning<'a>> {
        let of_partition = |key: &str| first.root.get(key).items().get(partition).unwrap_or(&Value::Null);
        if of_partition("partition_count").as_u64().is_some_and(|count| count != world) {
            return None;
        }
        let partitioning = if first.is_stage_3 {
            Partitioning::of_each(shapes, world)
        } else {
            let moments = kinds.iter().flat_map(|(_, flats)| flats).map(|&(_, place)| self.stored(place));
            let moments = moments.filter(|flat| matches!(flat.role, Some(Role::FirstMoment | Role::SecondMoment)));
            let length =
                masters.iter().map(|&(_, place)| self.stored(place)).chain(moments).map(|flat| flat.numel()).max()?;
            Partitioning::of_group(shapes, of_partition("param_alignment_paddings").items(), world, length)
        };
        partitioning.filter(|partitioning| self.all_fit(partitioning, masters))
    }

    /// The value of a step counter, which PyTorch keeps as a float32 tensor.
    fn scalar(&self, place: Place) -> Option<f64> {
        let (file, stored) = (&self.joiner.whole.rank_files[place.0], self.stored(place));
        let view = stored.view.as_ref().filter(|_| stored.dtype == Dtype::F32 && stored.numel() == 1)?;
        let (blob, mut bytes) = (Some(&file.blobs[view.blob]).filter(|blob| blob.is_seekable())?, [0; 4]);
        BlobReader::new(&file.reopen().ok()?, blob).read_at(view.offset * 4, &mut bytes).ok()?;
        view.to_little_endian(Dtype::F32, &mut bytes);
        Some(f32::from_le_bytes(bytes).into())
    }
}
