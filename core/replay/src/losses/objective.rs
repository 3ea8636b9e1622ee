//! What `loss_type` and the other options of a loss come to.

use ckpt_audit_sdk::Value;

use super::Loss;
use super::next_token::Weighing;
use crate::settings::Reader;
use crate::{Error, Result};

/// One part of a loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// Cross-entropy. Of pairs, on the chosen.
    Sft,
    Dft,
    Sigmoid,
    SigmoidNorm,
    Hinge,
    Ipo,
    Robust,
    Simpo,
    /// ORPO's ratio of odds.
    Odds,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Objective {
    /// Each with its weight.
    pub terms: Vec<(Term, f64)>,
    /// The share of each label that is spread over all tokens or classes.
    pub label_smoothing: f64,
    /// The chance that a pair is the wrong way round.
    pub pair_smoothing: f64,
    pub simpo_gamma: f64,
    /// The settings that were given, for the report.
    pub given: Vec<(&'static str, Value)>,
}

/// The values of `loss_type` that a loss takes. The first is its default.
fn types_of(loss: Loss) -> &'static [(&'static str, Term)] {
    use Term::*;
    match loss {
        Loss::CausalLm | Loss::Seq2Seq => &[("nll", Sft), ("dft", Dft)],
        Loss::Dpo => &[
            ("sigmoid", Sigmoid),
            ("sigmoid_norm", SigmoidNorm),
            ("hinge", Hinge),
            ("ipo", Ipo),
            ("robust", Robust),
            ("sft", Sft),
        ],
        Loss::Cpo => &[("sigmoid", Sigmoid), ("hinge", Hinge), ("ipo", Ipo), ("simpo", Simpo)],
        Loss::Ipo => &[("ipo", Ipo)],
        Loss::Simpo => &[("simpo", Simpo)],
        Loss::Orpo => &[("orpo", Odds)],
        Loss::Kto | Loss::KtoPair => &[("kto", Sigmoid)],
        Loss::Span | Loss::Classes => &[("nll", Sft)],
    }
}

impl Objective {
    pub const KEYS: [&str; 5] = ["loss_type", "loss_weights", "label_smoothing", "simpo_gamma", "cpo_alpha"];

    pub fn new(read: &Reader, loss: Loss) -> Result<Self> {
        let types = types_of(loss);
        let wanted = types.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        let term = |value: &Value| Some(types.iter().find(|(name, _)| value.as_str() == Some(name))?.1);
        let chosen = read.parse("loss_type", &format!("{wanted} under loss={}", loss.name()), |value| {
            let most = if loss == Loss::Dpo { usize::MAX } else { 1 };
            value.items().iter().map(term).collect::<Option<Vec<_>>>().filter(|all| (1..=most).contains(&all.len()))
        })?;
        let chosen = chosen.unwrap_or(vec![types[0].1]);
        let weights = read.parse("loss_weights", "one number for each loss_type of dpo", |value| {
            let weights: Vec<_> = value.items().iter().map(Value::as_f64).collect::<Option<_>>()?;
            (loss == Loss::Dpo && weights.len() == chosen.len()).then_some(weights)
        })?;
        let mut terms: Vec<_> = chosen.iter().copied().zip(weights.unwrap_or(vec![1.0; chosen.len()])).collect();
        let likelihood = match loss {
            Loss::Orpo => 1.0,
            Loss::Cpo | Loss::Simpo => read.number("cpo_alpha")?.unwrap_or((loss == Loss::Cpo).into()),
            _ => 0.0,
        };
        terms.extend((likelihood > 0.0).then_some((Term::Sft, likelihood)));

        let most = if chosen.contains(&Term::Robust) { 0.5 } else { 1.0 };
        let smoothing = read.parse("label_smoothing", &format!("a number from 0 to under {most}"), |value| {
            value.as_f64().filter(|share| (0.0..most).contains(share))
        })?;
        let smoothing = smoothing.unwrap_or(0.0);
        if smoothing > 0.0 && matches!(loss, Loss::Span | Loss::Kto | Loss::KtoPair) {
            return Err(Error::Setting(format!(
                "replay does not implement label_smoothing under loss={}",
                loss.name()
            )));
        }
        let given = Self::KEYS.into_iter().map(|key| (key, read.0.value(key).clone()));
        Ok(Self {
            terms,
            // TRL's `dft` takes no smoothing.
            label_smoothing: if chosen == [Term::Sft] && !loss.is_preference() { smoothing } else { 0.0 },
            pair_smoothing: smoothing,
            simpo_gamma: read.number("simpo_gamma")?.unwrap_or(0.5),
            given: given.filter(|(_, value)| !value.is_null()).collect(),
        })
    }

    /// Cross-entropy, and nothing else.
    pub fn plain() -> Self {
        Self {
            terms: vec![(Term::Sft, 1.0)],
            label_smoothing: 0.0,
            pair_smoothing: 0.0,
            simpo_gamma: 0.0,
            given: Vec::new(),
        }
    }

    pub fn weighing(&self) -> Weighing {
        Weighing { smoothing: self.label_smoothing as f32, by_chance: self.terms[0].0 == Term::Dft }
    }
}
