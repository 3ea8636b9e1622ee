//! The order in which a Trainer takes its rows.

use ckpt_audit_sdk::text::{count, number};
use ckpt_audit_sdk::{Recipe, Value};
use rand_mt::Mt;

use super::{Files, SPARE_STEPS, word};

/// These shuffle or split the data before their Trainer sees it.
const SHUFFLING: [&str; 2] = ["axolotl", "ms-swift"];
/// Arguments with which the order depends on more than the seed.
const OTHER_ORDERS: [&str; 6] =
    ["group_by_length", "sortish_sampler", "shuffle_dataset", "ignore_data_skip", "split_batches", "dispatch_batches"];
/// From this many rows on, PyTorch shuffles in another way.
const MOST_ROWS: usize = u32::MAX as usize / 20;
/// Beyond this many, the rows go round, since all are held in memory.
const MOST_TAKEN: usize = 1 << 22;

pub struct Sampler {
    /// `None` for the file's order.
    seed: Option<u64>,
    batch_size: usize,
    processes: usize,
    accumulation: usize,
    drops_last: bool,
    /// Where the save is, in steps and in epochs.
    step: usize,
    epoch: f64,
    /// How many steps the run had still to take.
    left: usize,
    /// How long the run was to be in both, if the epochs decided that.
    planned: Option<(f64, f64)>,
}

impl Sampler {
    /// The error says why the order cannot be known.
    pub(super) fn new(Files { arguments, state, .. }: Files, recipe: &Recipe) -> Result<Self, String> {
        let loader = arguments.get("accelerator_config");
        let is_on = |key: &str| [arguments, loader].iter().any(|it| it.get(key).as_bool() == Some(true));
        let strategy = word(arguments.get("train_sampling_strategy"));
        let is_sequential = strategy == "sequential" || recipe.is("order", "file");
        if let Some(name) = SHUFFLING.iter().find(|name| recipe.is("framework", name)) {
            return Err(format!("{name} shuffles the data by itself"));
        } else if let Some(key) = OTHER_ORDERS.into_iter().find(|key| is_on(key)) {
            return Err(format!("it has {key}"));
        } else if !["", "random", "sequential"].contains(&strategy.as_str()) {
            return Err(format!("it has train_sampling_strategy={strategy}"));
        } else if !is_sequential && !is_on("use_seedable_sampler") {
            return Err("its sampler has no seed of its own".to_owned());
        }
        let size = |value: &Value| value.as_u64().filter(|size| (1..1 << 20).contains(size)).map(|size| size as usize);
        let known = || {
            let (batch_size, processes) =
                (size(state.get("train_batch_size"))?, arguments.get("distributed_state").get("num_processes"));
            let by_epochs = arguments.get("max_steps").as_i64().is_some_and(|steps| steps <= 0);
            Some(Self {
                seed: Some(arguments.get("data_seed").as_u64().or(arguments.get("seed").as_u64())?)
                    .filter(|_| !is_sequential),
                batch_size,
                processes: size(processes).unwrap_or(1),
                accumulation: size(arguments.get("gradient_accumulation_steps"))?,
                drops_last: is_on("dataloader_drop_last"),
                step: state.get("global_step").as_u64()?.try_into().ok()?,
                left: state.get("max_steps").as_u64()?.saturating_sub(state.get("global_step").as_u64()?) as usize,
                epoch: state.get("epoch").as_f64()?,
                planned: state
                    .get("max_steps")
                    .as_f64()
                    .zip(arguments.get("num_train_epochs").as_f64())
                    .filter(|_| by_epochs),
            })
        };
        let sampler = known().ok_or("the save lacks its seed or its batch size")?;
        // One process that drives several GPUs takes a batch for each.
        let (size, asked) = (sampler.batch_size as u64, arguments.get("per_device_train_batch_size").as_u64());
        match [asked, recipe.value("batch_size").as_u64()].contains(&Some(size)) {
            true => Ok(sampler),
            false => Err(format!("its batches had {size} rows; add --set batch_size={size}")),
        }
    }

    pub fn processes(&self) -> usize {
        self.processes
    }

    /// At least `wanted` of the next rows for each process, each as its place among `rows` and its epoch. The error
    /// says that the run cannot have had that many.
    pub fn upcoming(&self, rows: usize, wanted: usize) -> Result<Vec<(usize, u64)>, String> {
        // Every process gets as many micro-batches, and beside others only whole ones.
        let round = self.batch_size * self.processes;
        let rounds = if self.drops_last { rows / round } else { rows.div_ceil(round) };
        let taken = if self.drops_last || self.processes > 1 { rounds * round } else { rows };
        let steps = rounds.div_ceil(self.accumulation).max(1);
        let (epoch, done) = (self.step / steps, self.step % steps * self.accumulation);
        let reached = epoch as f64 + done as f64 / rounds as f64;
        let is_as_planned = self.planned.is_none_or(|(all, epochs)| all == (epochs * steps as f64).ceil());
        if taken == 0 || rows >= MOST_ROWS || (reached - self.epoch).abs() > 1e-9 || !is_as_planned {
            return Err(format!(
                "it reached epoch {} in {}, which does not fit the {} that it would get from --data",
                number(self.epoch),
                count(self.step, "step"),
                count(rows, "row"),
            ));
        }
        let of_epoch =
            |epoch: u64| self.permutation(rows, epoch).into_iter().cycle().take(taken).map(move |at| (at, epoch));
        let of_step = round * self.accumulation;
        let steps = wanted.saturating_mul(self.processes).div_ceil(of_step).min(self.left.saturating_add(SPARE_STEPS));
        let wanted = steps.saturating_mul(of_step).min(MOST_TAKEN);
        Ok((epoch as u64..).flat_map(of_epoch).skip(done * round).take(wanted).collect())
    }

    /// `torch.randperm` from the generator that accelerate seeds for an epoch.
    fn permutation(&self, rows: usize, epoch: u64) -> Vec<usize> {
        let mut order: Vec<_> = (0..rows).collect();
        if let Some(mut random) = self.seed.map(|seed| Mt::new(seed.wrapping_add(epoch) as u32)) {
            (0..rows - 1).for_each(|at| order.swap(at, at + random.next_u32() as usize % (rows - at)));
        }
        order
    }
}
