//! The log-probability of each position's target, from a piece of the logits at a time.

use std::ops::Range;

use ckpt_audit_compute::formulas::RowMaxima;
use ckpt_audit_compute::{Device, Formula, Precision, Program, Tensor, Unrounded, formula};

use crate::Result;
use crate::batch::Tokens;
use crate::ops::counting;

formula! {
    /// The softmax's denominator and the target's logit. The subtraction brings back a NaN that the maximum dropped.
    Normaliser {} (logit, largest, token, target) -> [RowSum, RowSum] {
        [(logit - largest).exp(), token.equals(target).pick(logit, logit.constant(0.0))]
    }
}

formula! { LogitGradient {} (logit, largest, total, token, target, slope) -> [Each] {
    [(token.equals(target) - (logit - largest).exp() / total) * slope]
} }

pub fn formulas() -> Vec<Box<dyn Program>> {
    vec![Normaliser {}.program(), LogitGradient {}.program()]
}

pub struct Likelihood<'a> {
    tokens: &'a Tokens,
    vocabulary: Tensor,
    /// One row for each position, as in the next.
    targets: Tensor,
    /// The greatest logit, the softmax's denominator and the target's logit.
    folded: Tensor,
}

impl<'a> Likelihood<'a> {
    pub fn new(tokens: &'a Tokens, vocabulary: usize, device: &Device) -> Result<Self> {
        let targets: Vec<_> = tokens.targets.iter().map(|target| target.unwrap_or(0) as f32).collect();
        Ok(Self {
            tokens,
            vocabulary: counting(vocabulary, device)?,
            targets: device.tensor(&targets, &[targets.len(), 1], Precision::F32)?,
            folded: device.blank(&[targets.len(), 3], Precision::F32)?,
        })
    }

    /// Takes in the logits of these positions.
    pub fn add(&self, positions: Range<usize>, logits: &Tensor) -> Result<()> {
        let (largest, targets) = (RowMaxima {}.of([logits]).exact()?, self.targets.narrow(0, positions.clone()));
        let [total, picked] = Normaliser {}.all([logits, &largest, &self.vocabulary, &targets], Precision::F32)?;
        Ok(Tensor::join(&[largest, total, picked], 1)?.copy_to(&self.folded.narrow(0, positions))?)
    }

    /// For each sequence, summed over its targets, once all positions are in.
    pub fn log_probabilities(&self) -> Result<Vec<f64>> {
        let Tokens { length, targets, .. } = self.tokens;
        let mut sums = vec![0.0; targets.len() / length];
        for (at, [largest, total, picked]) in self.folded.to_vec()?.as_chunks().0.iter().enumerate() {
            if targets[at].is_some() {
                sums[at / length] += f64::from(picked - largest - total.ln());
            }
        }
        Ok(sums)
    }

    /// The gradient of some positions' logits, given the loss's derivative by each sequence's log-probability.
    pub fn gradient(&self, positions: Range<usize>, logits: &Tensor, slopes: &[f64]) -> Result<Unrounded> {
        let slope = |at: usize| self.tokens.targets[at].map_or(0.0, |_| slopes[at / self.tokens.length] as f32);
        let slopes: Vec<_> = positions.clone().map(slope).collect();
        let slopes = logits.device().tensor(&slopes, &[slopes.len(), 1], Precision::F32)?;
        let (folded, targets) = (self.folded.narrow(0, positions.clone()), self.targets.narrow(0, positions));
        let (largest, total) = (folded.narrow(1, 0..1), folded.narrow(1, 1..2));
        Ok(LogitGradient {}.of([logits, &largest, &total, &self.vocabulary, &targets, &slopes]))
    }
}
