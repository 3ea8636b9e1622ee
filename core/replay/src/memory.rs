//! What a replay will need, what the machine has, and what the user's trainer would need.

use std::fs::read_to_string;

use ckpt_audit_sdk::text::{bytes, number};

use crate::batch::Tokens;
use crate::models::Model;
use crate::ops::SCORES_AT_ONCE;
use crate::parameters::{BLOCK, Parameter};
use crate::precision::Precision;
use crate::settings::{Optimizer, Settings};
use crate::{Error, Result};

/// Activations are kept up to this many bytes. Beyond it, each layer is run again for its backward pass.
const KEPT_ACTIVATIONS: f64 = (1 << 30) as f64;
/// The program itself, and what the allocator holds back.
const OVERHEAD: f64 = (128 << 20) as f64;
/// candle's CUDA kernels index with 32 bits, and go wrong in silence beyond that.
const MOST_ON_A_GPU: f64 = if cfg!(test) { 2e4 } else { (1u64 << 31) as f64 };

/// The bytes that a replay needs at its peak. They are floats, so that no size in a file can overflow them.
#[derive(Clone, Copy, Default)]
pub struct Need {
    /// For the trainable weights, their gradients and state, and any updates kept for comparison.
    weights: f64,
    /// For activations, when those of every layer are kept.
    keeping: f64,
    /// For activations, when each layer is run again.
    recomputing: f64,
    /// The values in the largest tensor.
    largest: f64,
}

impl Need {
    pub fn new(model: &Model, settings: &Settings, updates_kept: usize) -> Self {
        let counts = || model.trainable().map(|parameter| parameter.count() as f64);
        let copies = (2 + moments(settings) + updates_kept) as f64;
        // A gradient exists up to three times over while it is rounded and added to another.
        let passing = 2.0 * counts().fold(BLOCK as f64, f64::max);
        let largest = counts().fold(0.0, f64::max);
        Self { weights: 4.0 * (copies * counts().sum::<f64>() + passing) + OVERHEAD, largest, ..Self::default() }
    }

    /// Makes room for this micro-batch.
    pub fn fit(&mut self, model: &Model, tokens: &Tokens) {
        let sizes = model.architecture.sizes();
        let (count, length, layers) = (tokens.ids.len() as f64, tokens.length as f64, sizes.layers as f64);
        let layer = count * (12 * sizes.hidden + 5 * sizes.inner) as f64;
        let scores = 8.0 * (sizes.group as f64 * length * length).max(SCORES_AT_ONCE as f64);
        let logits = if tokens.marks.is_some() { 2 } else { sizes.vocabulary };
        let passing = (3.0 * count * logits as f64).max(scores + layer);
        let widest = logits.max(sizes.inner).max(3 * sizes.hidden) as f64;
        self.largest = self.largest.max(count * widest).max(sizes.group as f64 * length * length);
        self.keeping = self.keeping.max(4.0 * (passing + layers * layer));
        self.recomputing = self.recomputing.max(4.0 * (passing + layer + layers * count * sizes.hidden as f64));
    }

    pub fn check_gpu_limit(self) -> Result<()> {
        if self.largest <= MOST_ON_A_GPU {
            return Ok(());
        }
        let (values, most) = (number(self.largest), number(MOST_ON_A_GPU));
        Err(Error::Memory(format!(
            "replay would make a tensor of {values} values, and on a GPU it takes at most {most}; lower \
             --set batch_size or --set max_length, or train less with --set lora_r=8"
        )))
    }

    /// What can be taken of `limit` beside the run. A part is left, since freed memory is not always reused.
    pub fn spare(self, limit: Option<u64>, recomputes: bool) -> u64 {
        let run = self.weights + if recomputes { self.recomputing } else { self.keeping };
        (0.9 * limit.unwrap_or(0) as f64 - 1.5 * run) as u64
    }

    /// Whether activations are to be recomputed. An error if even that does not fit in `limit`.
    pub fn recomputes(self, limit: Option<u64>) -> Result<bool> {
        let room = limit.map_or(f64::INFINITY, |limit| limit as f64) - self.weights;
        if self.keeping.min(self.recomputing) <= room {
            return Ok(self.keeping > room || self.keeping - self.recomputing > KEPT_ACTIVATIONS);
        }
        let advice = match self.weights > self.recomputing {
            true => "train less with --set lora_r=8, or use a larger machine",
            false => "lower --set batch_size or --set max_length, or choose shorter --rows",
        };
        Err(Error::Memory(format!(
            "replay would need about {} ({} for what trains, {} for activations) and {} is available; {advice}",
            bytes((self.weights + self.recomputing) as u64),
            bytes(self.weights as u64),
            bytes(self.recomputing as u64),
            bytes(limit.unwrap_or_default()),
        )))
    }
}

fn moments(settings: &Settings) -> usize {
    if settings.optimizer == Optimizer::Sgd { usize::from(settings.momentum > 0.0) } else { 2 }
}

/// What PyTorch holds for one value that trains: itself, its gradient and its optimizer state.
pub fn bytes_to_train(precision: Precision, settings: &Settings) -> usize {
    match precision.dtype().size() {
        2 if settings.master_weights => 2 * 2 + 4 * (1 + moments(settings)),
        size => size * (2 + moments(settings)),
    }
}

/// What PyTorch would hold for weights, gradients and optimizer state.
pub fn training_bytes(model: &Model, settings: &Settings) -> u64 {
    let each = |parameter: &Parameter| match parameter.trains {
        true => bytes_to_train(parameter.precision, settings),
        false => parameter.precision.dtype().size(),
    };
    let bytes = |it: &Parameter| it.quantization.map_or(each(it) as f64, |kind| kind.bits() as f64 / 8.0);
    model.parameters.iter().map(|parameter| parameter.count() as f64 * bytes(parameter)).sum::<f64>() as u64
}

/// The memory that this process can still take on the host, within any control group. `None` where Linux's
/// `/proc` is not there to ask.
pub fn available_memory() -> Option<u64> {
    let machine = field(&read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? * 1024;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let room_in = |folder: String, limit: &str, used: &str| {
        let read = |name: &str| read_to_string(format!("{folder}/{name}")).ok();
        let stat = read("memory.stat")?;
        Some(read(limit)?.trim().parse::<u64>().ok()?.saturating_sub(field(&stat, used)?))
    };
    let ancestors = std::path::Path::new(own).ancestors();
    let version_2 = ancestors.map(|group| room_in(format!("/sys/fs/cgroup{}", group.display()), "memory.max", "anon"));
    let version_1 = room_in("/sys/fs/cgroup/memory".to_owned(), "memory.limit_in_bytes", "total_rss");
    version_2.chain([version_1, Some(machine)]).flatten().min()
}

fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(name)).then(|| words.next())?)?.parse().ok()
}
