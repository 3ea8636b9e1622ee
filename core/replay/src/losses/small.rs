//! The losses of heads with few outputs, which are worked out on the host: UIE's marks, and classes.

use ckpt_audit_compute::{Precision, Tensor};

use crate::Result;
use crate::batch::{Answers, Tokens};
use crate::tape::Var;

/// Paddle and PyTorch both clamp the logarithm here, and the variance that the gradient divides by.
const LEAST_LOG: f32 = -100.0;
const LEAST_VARIANCE: f32 = 1e-12;

/// The derivative of the answers' log-likelihood by each logit.
pub struct Likelihood(Vec<f32>);

impl Likelihood {
    /// It comes with each line's log-likelihood.
    pub fn of(logits: &Var, tokens: &Tokens, smoothing: f64) -> Result<(Self, Vec<f64>)> {
        let (mut derivatives, mut sums) = (logits.tensor.to_vec()?, Vec::new());
        let width = derivatives.len() / tokens.lines();
        for (line, values) in derivatives.chunks_mut(width).enumerate() {
            sums.push(match &tokens.answers {
                Answers::Marks(marks) => of_marks(values, &marks.as_flattened()[line * width..], logits.slot.precision),
                Answers::Classes(numbers) if width == 1 => of_number(&mut values[0], numbers[line]),
                Answers::Classes(classes) => of_class(values, classes[line] as usize, smoothing as f32),
                Answers::Tokens(_) => unreachable!("a vocabulary's logits stay on the device"),
            });
        }
        Ok((Self(derivatives), sums))
    }

    /// The logits' gradient, given the loss's derivative by each line's log-likelihood.
    pub fn gradient(&self, slopes: &[f64], logits: &Tensor) -> Result<Tensor> {
        let lines = self.0.chunks(self.0.len() / slopes.len()).zip(slopes);
        let values = lines.flat_map(|(derivatives, &slope)| derivatives.iter().map(move |it| it * slope as f32));
        Ok(logits.device().tensor(&values.collect::<Vec<_>>(), logits.shape(), Precision::F32)?)
    }
}

// Each of these gives a line's log-likelihood, and writes its derivatives over the logits.

/// Binary cross-entropy on each token's chance of starting an answer and of ending one, padding included.
fn of_marks(logits: &mut [f32], marks: &[f32], precision: Precision) -> f64 {
    let of_mark = |(logit, mark): (&mut f32, &f32)| {
        // The model stores the probability, so a large logit gives exactly 1, and then no gradient.
        let chance = precision.round(1.0 / (1.0 + (-*logit).exp()));
        let [yes, no] = [chance, 1.0 - chance].map(|chance| chance.ln().clamp(LEAST_LOG, 0.0));
        let variance = chance * (1.0 - chance);
        *logit = (mark - chance) / variance.max(LEAST_VARIANCE) * variance;
        f64::from(mark * yes + (1.0 - mark) * no)
    };
    logits.iter_mut().zip(marks).map(of_mark).sum()
}

fn of_number(output: &mut f32, wanted: f64) -> f64 {
    let error = f64::from(*output) - wanted;
    *output = -2.0 * error as f32;
    -error * error
}

fn of_class(logits: &mut [f32], class: usize, smoothing: f32) -> f64 {
    let (largest, spread) = (logits.iter().copied().fold(f32::MIN, f32::max), smoothing / logits.len() as f32);
    let log_total = logits.iter().map(|logit| (logit - largest).exp()).sum::<f32>().ln();
    let of_logit = |(at, logit): (usize, &mut f32)| {
        let (wanted, log_chance) = (f32::from(at == class) * (1.0 - smoothing) + spread, *logit - largest - log_total);
        *logit = wanted - log_chance.exp();
        f64::from(wanted * log_chance)
    };
    logits.iter_mut().enumerate().map(of_logit).sum()
}
