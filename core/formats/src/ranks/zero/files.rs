//! Which rank each of DeepSpeed's files belongs to, and which files are absent.

use std::collections::{BTreeMap, BTreeSet};

use ckpt_audit_sdk::Value;

use crate::{Checkpoint, Fault};

const MOST_NAMED: usize = 1000;

/// `[bf16_][zero_pp_rank_R_]mp_rank_MM_{model,optim}_states.pt`
#[derive(Clone, Copy)]
pub(super) struct FileName {
    is_bf16: bool,
    /// The data-parallel rank. Below stage 3, one model file stands for all of them.
    pub rank: Option<u64>,
    /// The tensor- or pipeline-parallel rank.
    slice: u64,
    is_optimizer: bool,
}

impl FileName {
    pub fn parse(name: &str) -> Option<Self> {
        let (ranks, slice) = name.strip_suffix("_states.pt")?.split_once("mp_rank_")?;
        let rank = match ranks.trim_start_matches("bf16_") {
            "" => None,
            rank => Some(rank.strip_prefix("zero_pp_rank_")?.strip_suffix('_')?.parse::<u32>().ok()?.into()),
        };
        let is_optimizer = slice.ends_with("optim") && rank.is_some();
        let slice = slice.strip_suffix(if is_optimizer { "optim" } else { "model" })?.trim_end_matches('_');
        Some(Self { is_bf16: name.starts_with("bf16_"), rank, slice: slice.parse::<u32>().ok()?.into(), is_optimizer })
    }

    fn spelled(self) -> String {
        let rank = self.rank.map_or(String::new(), |rank| format!("zero_pp_rank_{rank}_"));
        let (prefix, kind) =
            (if self.is_bf16 { "bf16_" } else { "" }, if self.is_optimizer { "optim" } else { "model" });
        format!("{prefix}{rank}mp_rank_{:02}_{kind}_states.pt", self.slice)
    }
}

/// The files of one model-parallel rank, by data-parallel rank. They hold a model of their own.
#[derive(Default)]
pub(super) struct Slice {
    pub models: BTreeMap<u64, usize>,
    pub optimizers: BTreeMap<u64, usize>,
    /// How many data-parallel ranks saved it.
    pub world: u64,
}

pub(super) struct Ranks {
    pub slices: BTreeMap<u64, Slice>,
    /// The slice of each file.
    pub slice_of: Vec<u64>,
    pub missing: Vec<String>,
    /// Files that another job wrote.
    pub strangers: Vec<(usize, Fault)>,
}

fn world_of(optimizer: &Value) -> Option<u64> {
    let count = optimizer.get("optimizer_state_dict").get("partition_count");
    count.items().iter().chain([count]).filter_map(Value::as_u64).max().filter(|&world| world > 0)
}

impl Ranks {
    pub fn new(names: &[FileName], files: &[Checkpoint]) -> Self {
        let optimizers = || names.iter().filter(|name| name.is_optimizer);
        let distinct = |pick: fn(&FileName) -> Option<u64>| optimizers().map(pick).collect::<BTreeSet<_>>().len();
        // Sequence parallelism numbers its files as slices, but partitions one model over all of them.
        let is_one_model = distinct(|name| Some(name.slice)) > 1 && distinct(|name| name.rank) == optimizers().count();
        let slice_of: Vec<_> = names.iter().map(|name| if is_one_model { 0 } else { name.slice }).collect();

        let mut slices: BTreeMap<u64, Slice> = BTreeMap::new();
        for (file, name) in names.iter().enumerate() {
            let slice = slices.entry(slice_of[file]).or_default();
            let of_kind = if name.is_optimizer { &mut slice.optimizers } else { &mut slice.models };
            of_kind.entry(name.rank.unwrap_or(0)).or_insert(file);
        }
        let mut ranks = Self { slices, slice_of, missing: Vec::new(), strangers: Vec::new() };
        ranks.count_ranks(files);
        let saved_slices = files.iter().filter_map(|file| file.metadata.get("mp_world_size").as_u64()).max();
        ranks.find_missing(names, files, saved_slices.filter(|_| !is_one_model).unwrap_or(1));
        ranks
    }

    fn count_ranks(&mut self, files: &[Checkpoint]) {
        for slice in self.slices.values_mut() {
            let by_optimizer = slice.optimizers.values().find_map(|&file| world_of(&files[file].metadata));
            let by_model = slice.models.values().find_map(|&file| files[file].metadata.get("dp_world_size").as_u64());
            let by_name = slice.optimizers.keys().chain(slice.models.keys()).max().map_or(1, |last| last + 1);
            slice.world = by_optimizer.or(by_model).unwrap_or(by_name).max(1);
            for &file in slice.optimizers.values() {
                if let Some(other) = world_of(&files[file].metadata).filter(|&other| other != slice.world) {
                    let cause =
                        format!("a job of {other} ranks saved it, and one of {} the files beside it", slice.world);
                    self.strangers.push((file, Fault::Malformed(cause)));
                }
            }
            slice.optimizers.retain(|&rank, file| {
                rank < slice.world && world_of(&files[*file].metadata).is_none_or(|world| world == slice.world)
            });
        }
    }

    fn find_missing(&mut self, names: &[FileName], files: &[Checkpoint], saved_slices: u64) {
        let any_says = |says: &dyn Fn(&Value) -> bool| files.iter().any(|file| says(&file.metadata));
        let is_partitioned = names.iter().any(|name| !name.is_optimizer && name.rank.is_some())
            || any_says(&|saved| saved.get("optimizer_state_dict").has("fp32_flat_groups"));
        // Optimizer files are often deleted to save space. Under stage 3 the weights go with them.
        let needs_optimizers = names.iter().any(|name| name.is_optimizer)
            || is_partitioned && any_says(&|saved| !saved.get("param_shapes").items().is_empty());
        let is_bf16 = match names.iter().find(|name| name.is_optimizer) {
            Some(name) => name.is_bf16,
            None => any_says(&|saved| saved.get("ds_config").get("bf16").get("enabled").as_bool() == Some(true)),
        };

        let absent =
            Slice { world: self.slices.values().map(|slice| slice.world).max().unwrap_or(1), ..Slice::default() };
        let last = self.slices.keys().max().map_or(0, |last| last + 1).max(saved_slices);
        let missing = (0..last).flat_map(|number| {
            let slice = self.slices.get(&number).unwrap_or(&absent);
            let name = move |rank, is_optimizer| FileName {
                is_bf16: is_bf16 && is_optimizer,
                rank,
                slice: number,
                is_optimizer,
            };
            let models =
                (0..if is_partitioned { slice.world } else { 1 }).filter(|rank| !slice.models.contains_key(rank));
            let optimizers =
                (0..if needs_optimizers { slice.world } else { 0 }).filter(|rank| !slice.optimizers.contains_key(rank));
            let models = models.map(move |rank| name(is_partitioned.then_some(rank), false));
            models.chain(optimizers.map(move |rank| name(Some(rank), true)))
        });
        let present: BTreeSet<_> = files.iter().map(Checkpoint::name).collect();
        self.missing = missing.take(MOST_NAMED).map(FileName::spelled).filter(|name| !present.contains(name)).collect();
    }
}
