//! Losses. Each is a function of the sequences' log-probabilities, so it is worked out on the host.

mod causal_lm;
mod dpo;
mod kto;
mod kto_pair;
pub mod next_token;
pub mod span;

use crate::batch::Batch;
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    CausalLm,
    Dpo,
    Kto,
    KtoPair,
    Span,
}

/// The summed log-probability of each sequence's labels.
#[derive(Clone, Default)]
pub struct Scores {
    pub batch: Vec<f64>,
    /// Those of [`Batch::mismatched`].
    pub mismatched: Vec<f64>,
}

/// One micro-batch's part of the step's loss.
pub struct Part {
    pub loss: f64,
    /// Its derivative by each sequence's log-probability.
    pub slopes: Vec<f64>,
    /// Why it is 0/0, if it is.
    pub undefined: Option<&'static str>,
}

impl Loss {
    pub const NAMES: &[(&str, Self)] = &[
        ("causal-lm", Self::CausalLm),
        ("dpo", Self::Dpo),
        ("kto", Self::Kto),
        ("kto-pair", Self::KtoPair),
        ("span", Self::Span),
    ];

    /// Whether it compares the model with the weights that it started from.
    pub fn has_reference(self) -> bool {
        !matches!(self, Self::CausalLm | Self::Span)
    }
}

/// The part that `batch` adds to the loss of `step`, which is all the micro-batches that are accumulated with it.
pub fn part(settings: &Settings, batch: &Batch, step: &[Batch], policy: &Scores, reference: &Scores) -> Part {
    let minus =
        |policy: &[f64], reference: &[f64]| policy.iter().zip(reference).map(|(a, b)| a - b).collect::<Vec<_>>();
    let (ratios, beta) = (minus(&policy.batch, &reference.batch), settings.beta);
    let mean = match settings.loss {
        Loss::CausalLm if settings.reduces_by_step => {
            return causal_lm::over_step(&policy.batch, step, settings.least_labels);
        }
        Loss::CausalLm => causal_lm::mean(&policy.batch, batch.tokens.supervised()),
        Loss::Dpo => dpo::mean(&ratios, beta),
        Loss::Kto => kto::mean(&ratios, &batch.desirable, &minus(&policy.mismatched, &reference.mismatched), beta),
        Loss::KtoPair => kto_pair::mean(&ratios, &batch.desirable, beta),
        Loss::Span => span::mean(&policy.batch, &batch.tokens),
    };
    let count = step.len() as f64;
    Part { loss: mean.loss / count, slopes: mean.slopes.iter().map(|slope| slope / count).collect(), ..mean }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `clamp(min=0)`, which unlike `f64::max` keeps NaN.
fn at_least_zero(x: f64) -> f64 {
    if x < 0.0 { 0.0 } else { x }
}
