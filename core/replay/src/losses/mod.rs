//! Losses. Each is a function of the lines' log-probabilities, so it is worked out on the host.

mod kto;
mod kto_pair;
mod labels;
pub mod next_token;
mod objective;
mod pairs;
pub mod small;

use crate::batch::Batch;
use crate::settings::Settings;
pub use objective::Objective;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    CausalLm,
    Seq2Seq,
    Classes,
    Span,
    Dpo,
    Ipo,
    Cpo,
    Simpo,
    Orpo,
    Kto,
    KtoPair,
}

/// What a forward pass gives a loss.
#[derive(Clone, Default)]
pub struct Scores {
    /// Log-probabilities, summed as [`crate::batch::Tokens::counts`] says.
    pub sums: Vec<f64>,
    /// Those of [`Batch::mismatched`].
    pub mismatched: Vec<f64>,
    /// The router's loss, times its weight.
    pub router: f64,
}

/// One micro-batch's part of the step's loss.
#[derive(Default)]
pub struct Part {
    pub loss: f64,
    /// Its derivative by each sum, and by the router's loss.
    pub slopes: Vec<f64>,
    pub router_slope: f64,
    /// Why it is 0/0, if it is.
    pub undefined: Option<&'static str>,
}

impl Loss {
    pub const NAMES: &[(&str, Self)] = &[
        ("causal-lm", Self::CausalLm),
        ("seq2seq", Self::Seq2Seq),
        ("classification", Self::Classes),
        ("span", Self::Span),
        ("dpo", Self::Dpo),
        ("ipo", Self::Ipo),
        ("cpo", Self::Cpo),
        ("simpo", Self::Simpo),
        ("orpo", Self::Orpo),
        ("kto", Self::Kto),
        ("kto-pair", Self::KtoPair),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, loss)| *loss == self).map_or("", |(name, _)| name)
    }

    /// Whether it sets some answers above others.
    pub fn is_preference(self) -> bool {
        !matches!(self, Self::CausalLm | Self::Seq2Seq | Self::Classes | Self::Span)
    }

    /// Whether it compares the model with the weights that it started from.
    pub fn has_reference(self) -> bool {
        matches!(self, Self::Dpo | Self::Ipo | Self::Kto | Self::KtoPair)
    }
}

impl Part {
    pub fn steepest(&self) -> f64 {
        self.slopes.iter().fold(0.0, |most, slope| most.max(slope.abs()))
    }

    /// With its derivatives multiplied, as by a loss scale.
    pub fn steepened(&self, by: f64) -> Self {
        Self {
            slopes: self.slopes.iter().map(|slope| slope * by).collect(),
            router_slope: self.router_slope * by,
            ..*self
        }
    }
}

/// The part that `batch` adds to the loss of `step`, which is all the micro-batches that are accumulated with it.
pub fn part(settings: &Settings, batch: &Batch, step: &[Batch], policy: &Scores, reference: &Scores) -> Part {
    let (loss, beta, tokens, share) = (settings.loss, settings.beta, &batch.tokens, (step.len() as f64).recip());
    let minus = |policy: &[f64], reference: &[f64]| -> Vec<_> {
        policy.iter().zip(reference).map(|(own, other)| if loss.has_reference() { own - other } else { *own }).collect()
    };
    let ratios = minus(&policy.sums[..tokens.lines()], &reference.sums);
    // Only a causal model's own loss uses the count of the step's labels that a Trainer hands to it.
    let uses_count = loss == Loss::CausalLm || !settings.is_trainers || settings.objective.label_smoothing > 0.0;
    let by_step = matches!(loss, Loss::CausalLm | Loss::Seq2Seq | Loss::Classes) && settings.reduces_by_step;
    let mean = match loss {
        _ if by_step && uses_count => {
            let labels: usize = step.iter().map(|batch| batch.tokens.supervised()).sum();
            // TRL counts at least 1, so that a step with no label has a loss of 0.
            labels::over_step(&policy.sums, labels.max(settings.is_trl.into()))
        }
        Loss::CausalLm | Loss::Seq2Seq | Loss::Classes | Loss::Span => labels::mean(&policy.sums, tokens.supervised()),
        Loss::Kto => kto::mean(&ratios, &batch.desirable, &minus(&policy.mismatched, &reference.mismatched), beta),
        Loss::KtoPair => kto_pair::mean(&ratios, &batch.desirable, beta),
        _ => {
            let pairs = pairs::Pairs { sums: &policy.sums, counts: &tokens.counts, scores: &ratios };
            pairs::mean(loss, &settings.objective, beta, &pairs)
        }
    };
    // A Trainer that counts the step's labels divides nothing more, and so adds up any means. TRL averages the router's.
    let (own, router_slope) = if by_step { (1.0, if settings.is_trl { share } else { 1.0 }) } else { (share, share) };
    Part { loss: mean.loss * own + policy.router * router_slope, router_slope, ..mean.steepened(own) }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `clamp(min=0)`, which unlike `f64::max` keeps NaN.
fn at_least_zero(x: f64) -> f64 {
    if x < 0.0 { 0.0 } else { x }
}
