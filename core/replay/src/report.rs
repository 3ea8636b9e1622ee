//! What a replay found, in the shape of its JSON.

use std::fmt;

use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{Recipe, Setting, Source, Value};
use serde::{Serialize, Serializer};

/// A float that strict JSON can hold: when not finite it is written as `"nan"`, `"inf"` or `"-inf"`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Number(pub f64);

impl Number {
    /// A figure that was not measured, written as `null`. It is a NaN that no arithmetic makes.
    pub const UNKNOWN: Self = Self(f64::from_bits(0x7ff8_0000_0000_07a2));

    /// The figure, if it was measured.
    pub fn known(self) -> Option<f64> {
        Some(self.0).filter(|number| number.to_bits() != Self::UNKNOWN.0.to_bits())
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.known().is_none() {
            serializer.serialize_none()
        } else if self.0.is_finite() {
            serializer.serialize_f64(self.0)
        } else {
            serializer.serialize_str(&self.0.to_string().to_lowercase())
        }
    }
}

/// Settings by their `--set` keys. Displayed as `dtype=float32 autocast=bfloat16`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignments(pub Vec<(String, Value)>);

impl Assignments {
    /// The recipe with these settings in place of its own.
    pub fn applied_to(&self, recipe: &Recipe) -> Recipe {
        let mut recipe = recipe.clone();
        for (key, value) in &self.0 {
            let mut setting = Setting::default();
            (setting.key, setting.value, setting.source) = (key.clone(), value.clone(), Source::CommandLine);
            recipe.settings.retain(|setting| setting.key != *key);
            recipe.settings.push(setting);
        }
        recipe
    }

    /// The value for `key`, or `Null`.
    pub fn get(&self, key: &str) -> &Value {
        self.0.iter().rfind(|(name, _)| name == key).map_or(&Value::Null, |(_, value)| value)
    }
}

impl<K: Into<String>> FromIterator<(K, Value)> for Assignments {
    fn from_iter<T: IntoIterator<Item = (K, Value)>>(entries: T) -> Self {
        Self(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }
}

impl fmt::Display for Assignments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" "))
    }
}

impl Serialize for Assignments {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, Json(value))))
    }
}

struct Json<'a>(&'a Value);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Null => serializer.serialize_none(),
            Value::Bool(flag) => flag.serialize(serializer),
            Value::Int(integer) => integer.serialize(serializer),
            Value::Float(number) => Number(*number).serialize(serializer),
            Value::List(items) => serializer.collect_seq(items.iter().map(Json)),
            other => serializer.collect_str(other),
        }
    }
}

/// Some training steps under one recipe.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Run {
    /// The settings that were in effect, defaults included.
    pub settings: Assignments,
    /// The steps, from 0.
    pub steps: Vec<Step>,
    /// The loss of one more forward pass on the last micro-batch.
    pub loss_after: Number,
    /// Where it broke, if it did.
    pub first_non_finite: Option<Fault>,
    /// How its loss ran away, if it stayed finite and did.
    pub divergence: Option<Divergence>,
    /// Whether the first step's rows are known to have a higher loss at the end.
    #[serde(skip)]
    pub has_risen: bool,
    /// The modules whose outputs and gradients came nearest to the end of their range, nearest first.
    pub closest_to_overflow: Vec<Magnitude>,
    /// Each result of the forward and backward passes at its highest, in the order first seen, up to any fault.
    #[serde(skip)]
    pub ranges: Vec<Magnitude>,
    /// Where it ran, as `--device` spells it. It is empty if nothing was computed.
    #[serde(skip)]
    pub device: String,
    /// The numbers of the rows that were run, in order and once each.
    pub rows: Vec<u64>,
    /// How many parameters the model has, as tensors.
    pub tensors: usize,
    /// How many of them train.
    pub trainable_tensors: usize,
    /// What a trainer would hold for weights, gradients and optimizer state. Activations come on top.
    pub training_bytes: u64,
    /// Where the replay had to assume something, or differs from real training.
    pub notes: Vec<String>,
    /// What keeps it from standing for the real run.
    #[serde(skip)]
    pub caveats: Caveats,
}

impl Run {
    /// Whether it stayed finite, and did not diverge.
    pub fn is_sound(&self) -> bool {
        self.first_non_finite.is_none() && self.divergence.is_none()
    }
}

/// A measure of the first step's rows that ends far above where it began.
#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    /// `loss`, or under a preference loss `preferred answers' cross-entropy`.
    pub measure: &'static str,
    /// In the first step.
    pub before: Number,
    /// After the last.
    pub after: Number,
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} goes from {} to {}", self.measure, number(self.before.0), number(self.after.0))
    }
}

/// One row, run forward and backward by itself.
#[derive(Clone, Debug, Serialize)]
pub struct RowFigures {
    /// Its line in the file.
    pub row: u64,
    /// How many tokens the model reads of it.
    pub tokens: usize,
    /// Not known for a row with no label.
    pub loss: Number,
    /// The same.
    pub grad_norm: Number,
    /// The output that comes nearest to the end of its range.
    pub nearest_overflow: Option<Magnitude>,
    /// Where it broke, if it did.
    pub first_non_finite: Option<Fault>,
}

/// What a replay cannot vouch for. With any of these, a finite run does not show that the device is at fault.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Caveats {
    /// Settings that decide the precision or the scale and that nothing gave, as `dtype=float32`.
    pub assumed: Vec<String>,
    /// What training has and the replay did not.
    pub left_out: Vec<String>,
    /// The keys of configs whose effect is not known, by name.
    pub unknown_keys: Vec<String>,
}

impl Caveats {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.assumed.is_empty() && self.left_out.is_empty() && self.unknown_keys.is_empty()
    }

    /// Adds those of `more`.
    pub fn extend(&mut self, more: &Self) {
        self.assumed.extend_from_slice(&more.assumed);
        self.left_out.extend_from_slice(&more.left_out);
        self.unknown_keys.extend_from_slice(&more.unknown_keys);
    }
}

/// One optimizer step. Shares run from 0 to 1.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Step {
    /// The loss over its micro-batches.
    pub loss: Number,
    /// The gradients' norm, unscaled and before clipping.
    pub grad_norm: Number,
    /// The learning rate, where replay set it.
    pub lr: Option<Number>,
    /// Whether a dynamic loss scale left out its update.
    pub is_skipped: bool,
    /// The loss scale, if any, after backing off.
    pub loss_scale: Option<Number>,
    /// The share of the weights' gradients that were not 0 until they were rounded.
    pub gradients_underflowed: f64,
    /// The same for the gradients that flow between modules.
    pub activation_gradients_underflowed: f64,
    /// The share of the weights with an update that stayed as they were.
    pub updates_rounded_away: f64,
    /// In the worst tensor, the share of second moments stored as 0 beside a first moment that is not.
    pub second_moments_lost: f64,
    /// The share of the trainable weights that are NaN or infinite afterwards.
    pub weights_non_finite: f64,
}

/// A part of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Phase {
    Forward,
    Loss,
    Backward,
    Optimizer,
}

impl Phase {
    /// In the order of a step.
    pub const ALL: [Self; 4] = [Self::Forward, Self::Loss, Self::Backward, Self::Optimizer];

    /// The one that reports call so.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|phase| phase.name() == name)
    }

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Loss => "loss",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
        }
    }
}

/// The first NaN or infinity.
#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// Counted from 0. The pass that gives `loss_after` counts as the start of the next step.
    pub step: usize,
    /// The part of the step.
    pub phase: Phase,
    /// The PyTorch name of the module or parameter that produced it, or `loss`.
    pub site: String,
    /// What happened there, as a sentence.
    pub cause: String,
    /// The rows being run or, if only some make a fault by themselves, those.
    pub rows: Vec<u64>,
    /// Whether other rows might not have made it.
    #[serde(skip)]
    pub are_rows_to_blame: bool,
    /// The magnitudes just before it, oldest first.
    pub lead_up: Vec<Magnitude>,
    /// The operation, where PyTorch ran it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    /// Its `file:line`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

/// The greatest magnitude in one tensor, before it was rounded.
#[derive(Clone, Debug, Serialize)]
pub struct Magnitude {
    /// The module or parameter.
    pub site: String,
    /// Which of its tensors: `output`, `scores`, `gradient`.
    pub what: &'static str,
    /// The part of the step.
    pub phase: Phase,
    /// The magnitude.
    pub peak: Number,
    /// The dtype that PyTorch holds it in.
    pub dtype: &'static str,
    /// The magnitude over the greatest value of that dtype.
    pub share_of_range: Number,
}

/// What a change is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Something is not finite.
    Fails,
    /// It is finite, but does not update the weights as float32 would.
    Drifts,
    /// It updates the weights as float32 would, and the loss runs away.
    Diverges,
    /// None of those.
    Confirmed,
}

impl Verdict {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fails => "fails",
            Self::Drifts => "drifts",
            Self::Diverges => "diverges",
            Self::Confirmed => "confirmed",
        }
    }
}

/// A run with some settings changed, and the verdict on it.
#[derive(Clone, Debug, Serialize)]
pub struct Fix {
    /// The settings that differ from the baseline's.
    pub change: Assignments,
    /// The verdict.
    pub verdict: Verdict,
    /// Why, in a few words: `657x too large`.
    pub reason: String,
    /// The norm of its update over that of the float32 reference. For a new LoRA, the worse of A and B.
    pub update_ratio: Option<Number>,
    /// The cosine between the two updates.
    pub update_cosine: Option<Number>,
    /// Whether the search lowered the rate, and this is the highest that held.
    #[serde(skip)]
    pub is_highest_rate: bool,
    /// What to write in the trainer. Left empty for the caller, who knows the user's files.
    pub how_to_apply: Vec<String>,
    /// The run itself.
    #[serde(flatten)]
    pub run: Run,
}

/// How a replayed update compares with the one that PyTorch made.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Agreement {
    /// How many weights were kept from after PyTorch's update: the first of each tensor.
    pub compared: u64,
    /// How many of them replay gives exactly, NaN and infinity included.
    pub identical: u64,
    /// How many it gives exactly or within the rounding of their dtype.
    pub matching: u64,
    /// How many of all the updated weights PyTorch left NaN or infinite.
    pub non_finite_recorded: u64,
    /// The same for replay.
    pub non_finite_replayed: u64,
}

/// The fixes that were tried for a failed run.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// In the order tried, but with the one to use last.
    pub fixes: Vec<Fix>,
    /// Changes that could not be run, each with the reason.
    pub untried: Vec<(Assignments, String)>,
}
