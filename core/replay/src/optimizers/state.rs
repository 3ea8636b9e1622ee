//! What each optimizer keeps for a weight.

use ckpt_audit_compute::Precision;

use crate::settings::{Optimizer, Settings};
use crate::{SavedState, Stored};

const GREATEST: &str = "max_exp_avg_sq";
const BUFFER: &str = "momentum_buffer";

/// One tensor of the state.
pub struct Kept {
    /// Its key in PyTorch's state dict.
    pub key: &'static str,
    /// Its name in reports.
    pub what: &'static str,
    pub shape: Vec<usize>,
}

impl SavedState {
    /// The keys of every tensor that replay can resume from.
    pub const KEYS: [&str; 7] =
        ["exp_avg", "exp_avg_sq", GREATEST, BUFFER, "square_avg", "exp_avg_sq_row", "exp_avg_sq_col"];

    /// The tensor with this key.
    pub fn get(&self, key: &str) -> Option<&Stored> {
        self.tensors.iter().find(|(known, _)| *known == key).map(|(_, stored)| stored)
    }
}

/// In the order in which the optimizer's step takes them. A momentum buffer is there even where it is only scratch.
pub fn layout(settings: &Settings, shape: &[usize]) -> Vec<Kept> {
    let whole = |key, what| Kept { key, what, shape: shape.to_vec() };
    let [first, second] = [whole("exp_avg", "first moment"), whole("exp_avg_sq", "second moment")];
    match (settings.optimizer, shape) {
        (Optimizer::AdamW | Optimizer::Adam, _) => [first, second]
            .into_iter()
            .chain(settings.amsgrad.then(|| whole(GREATEST, "greatest second moment")))
            .collect(),
        (Optimizer::Sgd, _) => vec![whole(BUFFER, "first moment")],
        (Optimizer::Lion, _) => vec![first],
        (Optimizer::RmsProp, _) => vec![whole("square_avg", "second moment"), whole(BUFFER, "first moment")],
        (Optimizer::Adafactor, &[rows, columns]) => vec![
            Kept { key: "exp_avg_sq_row", what: "rows' second moment", shape: vec![rows] },
            Kept { key: "exp_avg_sq_col", what: "columns' second moment", shape: vec![columns] },
        ],
        (Optimizer::Adafactor, _) => vec![second],
    }
}

/// The dtype of the state, beside weights that are stepped in `stepped`.
pub fn precision(settings: &Settings, stepped: Precision) -> Precision {
    if matches!(settings.optimizer, Optimizer::Lion | Optimizer::Adafactor) { Precision::F32 } else { stepped }
}

/// How many tensors as large as the weight a trainer holds.
pub fn moments(settings: &Settings) -> usize {
    let is_real = |kept: &Kept| kept.shape.len() == 2 && (kept.key != BUFFER || settings.momentum > 0.0);
    layout(settings, &[1, 1]).into_iter().filter(is_real).count()
}

/// Whether the saved state is that of this kind of optimizer. What only an option keeps may be there or not.
pub fn resumes(settings: &Settings, saved: &SavedState, shape: &[usize]) -> bool {
    let own: Vec<_> = layout(settings, shape).into_iter().map(|kept| kept.key).collect();
    let has_all = own.iter().all(|key| saved.get(key).is_some() || own.len() > 1 && [GREATEST, BUFFER].contains(key));
    has_all && saved.tensors.iter().all(|(key, _)| own.contains(key) || *key == GREATEST)
}
