use crate::Tensor;

/// What the run did on its way to this save: its log, and how its weights moved from save to save.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct History {
    /// The path of the log. Empty when there is none.
    pub log: String,
    /// Each figure of the whole log, which may go on past this save.
    pub series: Vec<Series>,
    /// Where this save stands among the log's steps, if that is known.
    pub step: Option<u64>,
    /// Whether no later save of the run is being checked.
    pub is_last: bool,
    /// One for each pair of successive saves, up to this one.
    pub moves: Vec<Move>,
    /// The weights that are as they were in the run's first save, as places in the tensor table.
    pub unmoved: Vec<usize>,
    /// The names of the weights that the save `lost_since` had, and this one lacks.
    pub lost: Vec<String>,
    /// That save's path.
    pub lost_since: String,
}

/// One logged figure. A long log is thinned out, but for its end and what is not finite.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Series {
    /// One of this type's constants, whatever the logger calls it, or else the logger's own name.
    pub name: String,
    /// In rising order. Epochs, in a log that counts no steps.
    pub steps: Vec<u64>,
    /// One for each step.
    pub values: Vec<f64>,
}

/// How the weight matrices changed between two saves, judged on a sample of each.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Move {
    /// The earlier save's path.
    pub from: String,
    /// How many steps, or epochs, lie between the two.
    pub steps: u64,
    /// The norm of a matrix's change over its norm in the run's first save: the median of those that changed, or 0.
    pub distance: f64,
}

/// The model that the adapter is said to have been merged into, as in `audit MERGED ADAPTER --base BASE`.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Merged {
    /// Its path.
    pub path: String,
    /// Each has the base's tensor of the same name, if there is one, as its `parameter`. They are read like any other,
    /// but are not in the tensor table and have no `file`, so a finding cannot name them.
    pub tensors: Vec<Tensor>,
}

impl Series {
    /// The training loss.
    pub const LOSS: &str = "loss";
    /// The evaluation loss.
    pub const EVAL_LOSS: &str = "eval_loss";
    /// The norm of all gradients.
    pub const GRAD_NORM: &str = "grad_norm";
    /// The learning rate.
    pub const RATE: &str = "learning_rate";
    /// The count of epochs.
    pub const EPOCH: &str = "epoch";

    /// A series of these steps and values.
    pub fn new(name: &str, points: impl IntoIterator<Item = (u64, f64)>) -> Self {
        let (steps, values) = points.into_iter().unzip();
        Self { name: name.to_owned(), steps, values }
    }

    /// Each step with its value.
    pub fn points(&self) -> impl DoubleEndedIterator<Item = (u64, f64)> + ExactSizeIterator + Clone {
        self.steps.iter().copied().zip(self.values.iter().copied())
    }

    /// The value that was logged at this very step.
    pub fn at(&self, step: u64) -> Option<f64> {
        self.values.get(self.steps.binary_search(&step).ok()?).copied()
    }
}

impl Move {
    /// A move of this distance.
    pub fn new(from: &str, steps: u64, distance: f64) -> Self {
        Self { from: from.to_owned(), steps, distance }
    }
}

impl History {
    /// The series of this name.
    pub fn get(&self, name: &str) -> Option<&Series> {
        self.series.iter().find(|series| series.name == name)
    }

    /// A series' points as far as this save, or all of them if its step is not known.
    pub fn so_far(&self, name: &str) -> Vec<(u64, f64)> {
        let points = self.get(name).into_iter().flat_map(Series::points);
        points.take_while(|(step, _)| self.step.is_none_or(|last| *step <= last)).collect()
    }
}
