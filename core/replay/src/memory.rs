//! What a replay will need, and what the user's trainer would need.

use ckpt_audit_compute::Precision;
use ckpt_audit_sdk::text::bytes;

use crate::batch::{Answers, Batch, Tokens};
use crate::models::Model;
use crate::optimizers::state::{self, moments};
use crate::parameters::Parameter;
use crate::places::Place;
use crate::settings::Settings;
use crate::{Error, Result, resident};

/// On the CPU, activations are kept up to this many bytes. Beyond it, each layer is run again for its backward pass.
const KEPT_ACTIVATIONS: f64 = (1 << 30) as f64;
/// The program itself, and what the allocator holds back.
const OVERHEAD: f64 = (128 << 20) as f64;

/// The bytes that a replay needs at its peak. They are floats, so that no size in a file can overflow them.
pub struct Need<'a> {
    model: &'a Model,
    place: &'a Place,
    /// For the trainable weights, their gradients and state, and any updates kept for comparison.
    weights: f64,
    /// For the largest frozen weight that a GPU holds in another precision than it is used in, which is cast whole.
    cast: f64,
    /// For activations, when those of every layer are kept.
    keeping: f64,
    /// For activations, when each layer is run again.
    recomputing: f64,
}

/// How a run is to use its device's memory.
pub struct Budget {
    /// Whether to keep only each stage's input, and run the stage again for its backward pass.
    pub recomputes: bool,
    /// The bytes for frozen weights to stay in.
    pub for_frozen: u64,
}

impl<'a> Need<'a> {
    pub fn new(model: &'a Model, settings: &Settings, updates_kept: usize, place: &'a Place) -> Self {
        let size = |precision| place.device.size_of(precision);
        let each = |parameter: &Parameter| {
            let stepped = if settings.master_weights { Precision::F32 } else { parameter.precision };
            let (stepped, kept) = (size(stepped), size(state::precision(settings, stepped)));
            parameter.count() as f64
                * (size(parameter.precision) + stepped + kept * moments(settings) + 4 * updates_kept) as f64
        };
        // A gradient exists up to three times over while it is rounded and added to another.
        let most = place.pieces.weight;
        let at_once = model.parameters.iter().map(|it| if it.trains { it.count() } else { it.count().min(most) });
        let passing = 2.0 * 4.0 * at_once.max().unwrap_or(0) as f64;
        let weights = model.trainable().map(each).sum::<f64>() + passing + OVERHEAD;
        let cast = model.parameters.iter().map(|it| resident::size_when_cast(it, settings.autocast)).max();
        Self { model, place, weights, cast: cast.unwrap_or(0) as f64, keeping: 0.0, recomputing: 0.0 }
    }

    /// Makes room for this micro-batch.
    pub fn fit(&mut self, batch: &Batch) {
        [Some(&batch.tokens), batch.mismatched.as_ref()].into_iter().flatten().for_each(|it| self.fit_pass(it));
    }

    fn fit_pass(&mut self, tokens: &Tokens) {
        let (sizes, pieces) = (self.model.architecture.sizes(), self.place.pieces);
        let length = tokens.length.max(tokens.source.as_ref().map_or(0, |source| source.length)) as f64;
        let (count, layers) = (tokens.lines() as f64 * length, sizes.layers as f64);
        let layer = count * (12 * sizes.hidden + 5 * sizes.inner) as f64;
        let scores = (count * sizes.heads as f64 * length).min(pieces.scores as f64).max(sizes.heads as f64 * length);
        let width = if let Answers::Tokens(_) = tokens.answers { sizes.vocabulary as f64 } else { 2.0 };
        let logits = (count * width).min(pieces.logits as f64).max(width);
        // What one stage works with may all be float32. What is kept of it is as wide as the model.
        // A bias of the scores has a table of ids, a gradient, and copies of both.
        let bias = if tokens.source.is_some() { 6.0 * sizes.heads as f64 * length * length } else { 0.0 };
        let passing = 4.0 * ((3.0 * logits).max(8.0 * scores + layer) + bias);
        let size = self.place.device.size_of(self.model.dtype()) as f64;
        self.keeping = self.keeping.max(passing + size * layers * layer);
        self.recomputing = self.recomputing.max(passing + size * (layer + layers * count * sizes.hidden as f64));
    }

    /// An error if the run does not fit even when it recomputes.
    pub fn budget(&self) -> Result<Budget> {
        let limit = self.place.memory.map_or(f64::INFINITY, |limit| limit as f64);
        let room = limit - self.weights;
        if self.keeping.min(self.recomputing) > room {
            let advice = match self.weights > self.recomputing {
                true => "train less with --set lora_r=8, or use a larger machine",
                false => "lower --set batch_size or --set max_length, or choose shorter --rows",
            };
            return Err(Error::Memory(format!(
                "replay would need about {} ({} for what trains, {} for activations) and {} is available; {advice}",
                bytes((self.weights + self.recomputing) as u64),
                bytes(self.weights as u64),
                bytes(self.recomputing as u64),
                bytes(limit as u64),
            )));
        } else if !self.place.device.is_gpu() {
            let recomputes = self.keeping > room || self.keeping - self.recomputing > KEPT_ACTIVATIONS;
            return Ok(Budget { recomputes, for_frozen: 0 });
        }
        // A part is left, since freed memory is not always reused. Running a layer again is faster than reading its
        // weights again, so those come first.
        let spare = |activations: f64| 0.9 * limit - self.cast - 1.25 * (self.weights + activations);
        let frozen: f64 = self.model.parameters.iter().map(|parameter| resident::size(parameter) as f64).sum();
        let recomputes = spare(self.keeping) < frozen && self.recomputing < self.keeping;
        Ok(Budget { recomputes, for_frozen: spare(if recomputes { self.recomputing } else { self.keeping }) as u64 })
    }
}

/// What PyTorch holds for one value that trains: itself, its gradient and its optimizer state.
pub fn bytes_to_train(precision: Precision, settings: &Settings) -> usize {
    match precision.dtype().size() {
        2 if settings.master_weights => 2 * 2 + 4 * (1 + moments(settings)),
        size => size * 2 + state::precision(settings, precision).dtype().size() * moments(settings),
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
