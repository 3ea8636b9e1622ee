//! The log-probability of each position's target, from a piece of the logits at a time.

use std::ops::Range;

use ckpt_audit_compute::formulas::{RowMaxima, RowSums};
use ckpt_audit_compute::{Device, Formula, Precision, Program, Tensor, Unrounded, formula};

use crate::Result;
use crate::batch::Target;
use crate::ops::counting;

formula! {
    /// The softmax's denominator and the target's logit. The subtraction brings back a NaN that the maximum dropped.
    Normaliser {} (logit, largest, token, target) -> [RowSum, RowSum] {
        [(logit - largest).exp(), token.equals(target).pick(logit, logit.constant(0.0))]
    }
}

formula! {
    /// The target has the weight `own`, and every token `spread` on top.
    LogitGradient { own: f32, spread: f32 } (logit, largest, total, token, target, slope) -> [Each] {
        [(token.equals(target) * own + spread - (logit - largest).exp() / total) * slope]
    }
}

pub fn formulas() -> Vec<Box<dyn Program>> {
    vec![Normaliser {}.program(), LogitGradient { own: 0.9, spread: 0.01 }.program()]
}

/// What a position adds to its sum, if not its target's log-probability alone.
#[derive(Clone, Copy)]
pub struct Weighing {
    /// The share that goes to the mean over all tokens.
    pub smoothing: f32,
    /// Whether it is multiplied by the target's probability, which gets no gradient.
    pub by_chance: bool,
}

pub struct Likelihood<'a> {
    targets: &'a [Option<Target>],
    weighing: Weighing,
    vocabulary: Tensor,
    /// One row for each position, as in the next.
    wanted: Tensor,
    /// The greatest logit, the softmax's denominator, the target's logit and, with smoothing, the sum of the logits.
    folded: Tensor,
    /// Each position's factor, once all are in.
    weights: Vec<f32>,
}

impl<'a> Likelihood<'a> {
    pub fn new(targets: &'a [Option<Target>], vocabulary: usize, weighing: Weighing, device: &Device) -> Result<Self> {
        let wanted: Vec<_> = targets.iter().map(|target| target.map_or(0, |it| it.token) as f32).collect();
        Ok(Self {
            targets,
            weighing,
            vocabulary: counting(vocabulary, device)?,
            wanted: device.tensor(&wanted, &[wanted.len(), 1], Precision::F32)?,
            folded: device.blank(&[wanted.len(), 4], Precision::F32)?,
            weights: Vec::new(),
        })
    }

    /// Takes in the logits of these positions.
    pub fn add(&self, positions: Range<usize>, logits: &Tensor) -> Result<()> {
        let (largest, wanted) = (RowMaxima {}.of([logits]).exact()?, self.wanted.narrow(0, positions.clone()));
        let [total, picked] = Normaliser {}.all([logits, &largest, &self.vocabulary, &wanted], Precision::F32)?;
        let all = if self.weighing.smoothing > 0.0 { RowSums {}.of([logits]).exact()? } else { picked.clone() };
        Ok(Tensor::join(&[largest, total, picked, all], 1)?.copy_to(&self.folded.narrow(0, positions))?)
    }

    /// The sums that the targets go to, once all positions are in.
    pub fn finish(&mut self, count: usize) -> Result<Vec<f64>> {
        let (mut sums, Weighing { smoothing, by_chance }) = (vec![0.0; count], self.weighing);
        for (target, [largest, total, picked, all]) in self.targets.iter().zip(self.folded.to_vec()?.as_chunks().0) {
            let mean = all / self.vocabulary.count() as f32;
            let picked = if smoothing > 0.0 { picked + (mean - picked) * smoothing } else { *picked };
            let log_chance = picked - largest - total.ln();
            let weight = if by_chance { log_chance.exp() } else { 1.0 };
            self.weights.push(weight);
            target.iter().for_each(|target| sums[target.sum as usize] += f64::from(log_chance * weight));
        }
        Ok(sums)
    }

    /// The gradient of some positions' logits, given the loss's derivative by each sum.
    pub fn gradient(&self, positions: Range<usize>, logits: &Tensor, slopes: &[f64]) -> Result<Unrounded> {
        let slope = |at: usize| self.targets[at].map_or(0.0, |it| slopes[it.sum as usize] as f32 * self.weights[at]);
        let slopes: Vec<_> = positions.clone().map(slope).collect();
        let slopes = logits.device().tensor(&slopes, &[slopes.len(), 1], Precision::F32)?;
        let (folded, wanted) = (self.folded.narrow(0, positions.clone()), self.wanted.narrow(0, positions));
        let (largest, total, smoothing) = (folded.narrow(1, 0..1), folded.narrow(1, 1..2), self.weighing.smoothing);
        let formula = LogitGradient { own: 1.0 - smoothing, spread: smoothing / self.vocabulary.count() as f32 };
        Ok(formula.of([logits, &largest, &total, &self.vocabulary, &wanted, &slopes]))
    }
}
