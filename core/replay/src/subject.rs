//! What the caller hands to a replay.

use ckpt_audit_sdk::{Dtype, Recipe, Side, Value};

use crate::Quantization;

/// Reads tensors' values, which stay in their files until they are needed.
pub trait Source: Sync {
    /// Fills `out` with whole little-endian elements of tensor `id`, in row-major order from element `first`.
    /// The error names the file.
    fn read(&self, id: usize, first: u64, out: &mut [u8]) -> Result<(), String>;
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
    /// Adam's `exp_avg`, or SGD's momentum buffer.
    pub first_moment: Option<Stored>,
    /// Adam's `exp_avg_sq`.
    pub second_moment: Option<Stored>,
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
    /// Which text the token is in; all 0 if absent.
    pub types: Option<Vec<i64>>,
    /// Its row of the position table; its place if absent.
    pub positions: Option<Vec<i64>>,
}

/// How to train, and on what.
#[derive(Clone, Copy, Debug)]
pub struct Trial<'a> {
    /// The settings. An absent one takes PyTorch's default.
    pub recipe: &'a Recipe,
    /// The rows, in the file's order.
    pub rows: &'a [Row],
    /// The tokenizer's padding token. Without one, the config's is used.
    pub pad: Option<i64>,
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
