//! UIE's loss: binary cross-entropy on each token's chance of starting an answer, and of ending one.

use ckpt_audit_compute::{Device, Precision, Tensor};

use super::Part;
use crate::Result;
use crate::batch::Tokens;
use crate::tape::Var;

/// Paddle and PyTorch both clamp the logarithm here, and the variance that the gradient divides by.
const LEAST_LOG: f32 = -100.0;
const LEAST_VARIANCE: f32 = 1e-12;

/// The derivative of the marks' log-likelihood by each logit. There are two a token, so it stays on the host.
pub struct Likelihood(Vec<f32>);

impl Likelihood {
    /// It comes with each sequence's log-likelihood, padding included.
    pub fn of(logits: &Var, marks: &[[f32; 2]], length: usize) -> Result<(Self, Vec<f64>)> {
        let (mut derivatives, mut sums) = (Vec::new(), vec![0.0; marks.len() / length]);
        let values = logits.tensor.to_vec()?;
        for (at, (logit, mark)) in values.into_iter().zip(marks.as_flattened()).enumerate() {
            // The model stores the probability, so a large logit gives exactly 1, and then no gradient.
            let chance = logits.slot.precision.round(1.0 / (1.0 + (-logit).exp()));
            let [yes, no] = [chance, 1.0 - chance].map(|chance| chance.ln().clamp(LEAST_LOG, 0.0));
            sums[at / 2 / length] += f64::from(mark * yes + (1.0 - mark) * no);
            let variance = chance * (1.0 - chance);
            derivatives.push((mark - chance) / variance.max(LEAST_VARIANCE) * variance);
        }
        Ok((Self(derivatives), sums))
    }

    /// The logits' gradient, given the loss's derivative by each sequence's log-likelihood.
    pub fn gradient(&self, slopes: &[f64], device: &Device) -> Result<Tensor> {
        let sequences = self.0.chunks(self.0.len() / slopes.len()).zip(slopes);
        let values = sequences.flat_map(|(derivatives, &slope)| derivatives.iter().map(move |it| it * slope as f32));
        Ok(device.tensor(&values.collect::<Vec<_>>(), &[self.0.len() / 2, 2], Precision::F32)?)
    }
}

/// The mean over every position of the batch, and over starts and ends.
pub fn mean(log_likelihoods: &[f64], tokens: &Tokens) -> Part {
    super::causal_lm::mean(log_likelihoods, 2 * tokens.ids.len())
}
