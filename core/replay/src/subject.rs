//! What the caller hands to a replay.

use ckpt_audit_compute::{Device, Precision, Tensor, Values};
use ckpt_audit_sdk::{Dtype, Side, Value};

use crate::places::split;
use crate::{Error, Quantization};

/// Reads tensors' values, which stay in their files until they are needed. Elements are in row-major order, and an
/// error names the file.
pub trait Source: Sync {
    /// Fills `out` with the values of tensor `id` from element `first` on.
    fn floats(&self, id: usize, first: u64, out: &mut [f32]) -> Result<(), String>;

    /// The same as little-endian bytes. It is asked only of a tensor that is stored in half precision.
    fn halves(&self, id: usize, first: u64, out: &mut [u8]) -> Result<(), String>;
}

/// A tensor that a [`Source`] can read.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    /// What the source knows it by.
    pub id: usize,
    /// The element type in the file.
    pub dtype: Dtype,
    /// The size of each dimension.
    pub shape: Vec<u64>,
    /// The element of the source's tensor that it starts at, where it is one of several stacked there.
    pub first: u64,
}

impl Stored {
    /// As many of its values as `shape` holds, from element `first` on, in a tensor that nothing else holds.
    pub(crate) fn load(
        &self,
        (source, device): (&dyn Source, &Device),
        first: u64,
        shape: &[usize],
        precision: Precision,
    ) -> crate::Result<Tensor> {
        let first = self.first + first;
        let floats = |at: usize, out: &mut [f32]| source.floats(self.id, first + at as u64, out);
        let halves = |at: usize, out: &mut [u8]| source.halves(self.id, first + at as u64, out);
        let half = Precision::of(self.dtype).filter(|&stored| stored != Precision::F32);
        let values = Values { floats: &floats, stored: half.map(|half| (half, &halves as _)) };
        Ok(device.upload(&values, shape, precision)?)
    }

    /// Whether the two hold the same values. A NaN is taken to equal a NaN.
    pub(crate) fn equals(&self, other: &Self, source: &dyn Source) -> crate::Result<bool> {
        const READ: usize = 1 << 17;
        if self.shape != other.shape {
            return Ok(false);
        }
        for range in split(self.shape.iter().product::<u64>() as usize, READ) {
            let read = |stored: &Self| {
                let mut values = vec![0.0; range.len()];
                source
                    .floats(stored.id, stored.first + range.start as u64, &mut values)
                    .map(|()| values)
                    .map_err(Error::Read)
            };
            if read(self)?.into_iter().zip(read(other)?).any(|(a, b)| a != b && !(a.is_nan() && b.is_nan())) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A saved parameter.
#[derive(Clone, Debug, Default)]
pub struct Weight {
    /// Its key in the state dict. Wrappers' prefixes, such as `module.`, may be left on.
    pub name: String,
    /// Its values.
    pub stored: Stored,
    /// What the optimizer had saved for it.
    pub state: SavedState,
    /// How it was quantized before it was saved. The source then gives its values dequantized.
    pub quantization: Option<Quantization>,
}

/// One parameter's part of a saved optimizer. The default is a fresh start.
#[derive(Clone, Debug, Default)]
pub struct SavedState {
    /// Its moments, each under one of [`SavedState::KEYS`].
    pub tensors: Vec<(&'static str, Stored)>,
    /// The float32 copy that the optimizer steps.
    pub master: Option<Stored>,
    /// How many steps it has taken.
    pub step: u64,
    /// Whether its parameter group has weight decay, where the groups differ in that.
    pub decays: Option<bool>,
    /// Its group's learning rate over the highest group's, where the groups differ in that.
    pub rate_share: Option<f64>,
    /// Whether the optimizer is known not to hold it, so that it does not train.
    pub is_left_out: bool,
}

/// The model to train.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    /// Its `config.json`.
    pub config: Value,
    /// Its parameters; with an adapter, the base model's.
    pub weights: Vec<Weight>,
    /// A saved adapter, which is then all that trains.
    pub adapter: Option<Adapter>,
    /// The optimizer's state for tensors that hold all of a layer's experts, by name, where the weights are apart.
    pub stacked_states: Vec<(String, SavedState)>,
}

/// A saved LoRA adapter.
#[derive(Clone, Debug, Default)]
pub struct Adapter {
    /// Its `adapter_config.json`, or `Null`.
    pub config: Value,
    /// Its tensors.
    pub weights: Vec<Weight>,
}

/// One row of training data.
#[derive(Clone, Debug, Default)]
pub struct Row {
    /// Its line in the file, from 1.
    pub number: u64,
    /// One sequence, a chosen and a rejected one, the documents of a packed row, or the windows of a span row.
    pub sequences: Vec<Sequence>,
    /// For KTO: whether the completion is desirable.
    pub label: Option<bool>,
    /// For a classifier: its class, or the number to predict.
    pub target: Option<f64>,
    /// The lines of the file that a trainer's packing has put in it, or none.
    pub packed: Vec<u64>,
    /// In a run's own order, the epoch. No micro-batch or step reaches across two.
    pub epoch: u64,
}

/// Tokens before truncation and before the labels' shift.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    /// Which of the row's sequences this is.
    pub side: Side,
    /// The token ids.
    pub input_ids: Vec<i64>,
    /// One for each id; -100 where the loss ignores it.
    pub labels: Vec<i64>,
    /// One for each id, if there is a mask.
    pub attention_mask: Option<Vec<i64>>,
    /// Which text each token is in; all 0 if absent.
    pub types: Option<Vec<i64>>,
    /// What the span loss reads in place of the labels.
    pub marks: Option<Marks>,
}

/// What a span row has for each token.
#[derive(Clone, Debug, Default)]
pub struct Marks {
    /// 1 where an answer starts, and 0 elsewhere.
    pub starts: Vec<f32>,
    /// 1 on an answer's last token.
    pub ends: Vec<f32>,
    /// Its row of the position table; its place if absent.
    pub positions: Option<Vec<i64>>,
}

/// How the run that made a save went on. The default knows nothing of it.
#[derive(Clone, Debug, Default)]
pub struct Course {
    /// If the rows are in the run's own order, how many processes took turns at the micro-batches.
    pub processes: Option<usize>,
    /// The share of the peak rate at each coming update. The last goes on; with none, it is the peak.
    pub rates: Vec<f64>,
    /// Where a dynamic loss scale stood.
    pub scaler: Option<Scaler>,
}

/// The state of a dynamic loss scale.
#[derive(Clone, Copy, Debug)]
pub struct Scaler {
    /// The scale.
    pub scale: f64,
    /// How many steps in a row have been finite.
    pub finite_steps: u64,
    /// After how many of those the scale doubles.
    pub growth_interval: u64,
}

impl Course {
    /// The share of the peak rate at an update, counted from 0, under a `warmup` of the replay's own.
    pub(crate) fn share(&self, update: usize, warmup: usize) -> f64 {
        let scheduled = self.rates.get(update).or(self.rates.last()).unwrap_or(&1.0);
        scheduled * ((update + 1) as f64 / (warmup + 1) as f64).min(1.0)
    }
}

/// How far a replay has got.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// Which run: `baseline`, a change, or `float32 reference`.
    pub run: &'a str,
    /// What it is doing: `step 0 backward`.
    pub task: &'a str,
    /// The parts of that task that are done.
    pub done: usize,
    /// All of its parts.
    pub total: usize,
}
