use crate::{Data, File, History, Merged, Origin, Plan, Recipe, Tensor, Value};

/// All that a plugin sees of a checkpoint without asking for values.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
pub struct Tables {
    pub files: Vec<File>,
    pub tensors: Vec<Tensor>,
    pub recipe: Recipe,
    pub plan: Plan,
    pub data: Option<Data>,
    pub history: History,
    /// Its tensors' indices go on from the table's.
    pub merged: Option<Merged>,
}

/// What the host asks too. [`Run`](crate::Run) documents each.
impl Tables {
    pub fn file_named(&self, name: &str) -> Option<&File> {
        self.files.iter().filter(|file| file.name() == name).min_by_key(|file| file.origin)
    }

    /// Any tensor that can be read.
    pub fn readable(&self, index: usize) -> Option<&Tensor> {
        self.tensors.get(index).or_else(|| self.merged.as_ref()?.tensors.get(index - self.tensors.len()))
    }

    pub fn captured_step(&self) -> Option<&File> {
        self.file_named("captured-step.json")
    }

    pub fn captured_weights(&self) -> impl Iterator<Item = &Tensor> {
        let is_captured = self.captured_step().is_some();
        self.tensors.iter().filter(move |tensor| {
            is_captured && tensor.origin == Origin::Subject && self.files[tensor.file].name() == "weights.safetensors"
        })
    }

    pub fn is_whole(&self, origin: Origin) -> bool {
        let files = || self.files.iter().filter(|file| file.origin == origin);
        let has_name = |part: &str| files().any(|file| file.name().contains(part));
        !files().any(File::is_damaged) && (!has_name("-of-") || has_name(".index."))
    }

    pub fn number(&self, value: &Value) -> Option<f64> {
        let Value::Tensor(index) = value else { return value.as_f64() };
        let stats = self.tensors.get(*index).filter(|tensor| tensor.numel() == 1)?.stats?;
        Some(match (stats.pos_inf, stats.neg_inf) {
            (0, 0) => stats.max,
            (0, _) => f64::NEG_INFINITY,
            _ => f64::INFINITY,
        })
    }
}
