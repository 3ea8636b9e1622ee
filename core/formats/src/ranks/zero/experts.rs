//! A group of experts is partitioned over a few ranks each, and every rank counts its own experts from 0.

use std::collections::HashMap;

use ckpt_audit_sdk::Value;

use super::Source;
use super::files::Slice;

const MARK: &str = "deepspeed_experts.";
/// The names of all ranks' experts are kept.
const MOST_NAMES: u64 = 1 << 20;

/// The experts of one slice.
#[derive(Default)]
pub(super) struct Experts {
    /// By partition and then by expert-parallel rank: the parameters' shapes, under their names in the whole model.
    pub shapes: HashMap<usize, Vec<Value>>,
    are_neighbours: bool,
}

fn split(name: &str) -> Option<(&str, u64, &str)> {
    let (layer, rest) = name.split_once(MARK)?;
    let (number, key) = rest.split_once('.')?;
    Some((layer, number.parse::<u32>().ok()?.into(), key))
}

impl Experts {
    pub fn of(slice: &Slice, sources: &[Source]) -> Self {
        let first = |files: &std::collections::BTreeMap<u64, usize>| {
            files.values().next().map_or(&Value::Null, |&file| &sources[file].metadata)
        };
        let (model, counts) =
            (first(&slice.models), first(&slice.optimizers).get("optimizer_state_dict").get("partition_count"));
        let groups = model.get("param_shapes").items();
        let mut per_rank: HashMap<&str, u64> = HashMap::new();
        for (layer, number, _) in groups.iter().flat_map(Value::entries).filter_map(|(name, _)| split(name)) {
            per_rank.entry(layer).and_modify(|count| *count = (number + 1).max(*count)).or_insert(number + 1);
        }
        let names = groups.iter().map(|group| group.entries().len() as u64).sum::<u64>();
        let of_group = |(partition, (group, count)): (usize, (&Value, &Value))| {
            let ranks =
                slice.world.checked_div(count.as_u64().filter(|&count| slice.world.checked_rem(count) == Some(0))?)?;
            let renamed = |rank: u64| {
                let entry = |(name, shape): &(String, Value)| {
                    let (layer, number, key) = split(name)?;
                    Some((format!("{layer}{MARK}{}.{key}", rank * per_rank[layer] + number), shape.clone()))
                };
                group.entries().iter().map(entry).collect::<Option<_>>().map(Value::Map)
            };
            (!group.entries().is_empty() && ranks.saturating_mul(names) <= MOST_NAMES).then_some(())?;
            Some((partition, (0..ranks).map(renamed).collect::<Option<_>>()?))
        };
        let are_neighbours = model.get("ds_config").get("use_data_before_expert_parallelism").as_bool() == Some(true);
        Self { shapes: groups.iter().zip(counts.items()).enumerate().filter_map(of_group).collect(), are_neighbours }
    }

    /// A data-parallel rank's place among `ranks` expert-parallel ones, and among the `sharing` that have its experts.
    pub fn place(&self, rank: u64, ranks: u64, sharing: u64) -> (u64, u64) {
        if self.are_neighbours { (rank / sharing, rank % sharing) } else { (rank % ranks, rank / ranks) }
    }
}
