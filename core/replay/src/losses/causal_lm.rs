//! Cross-entropy on the next token.

use super::Part;
use crate::batch::Batch;

pub fn mean(log_probabilities: &[f64], tokens: usize) -> Part {
    Part {
        loss: (0.0 - log_probabilities.iter().sum::<f64>()) / tokens as f64,
        slopes: vec![-1.0 / tokens.max(1) as f64; log_probabilities.len()],
        undefined: (tokens == 0).then_some("no token in the batch is supervised, so the mean over them is 0/0"),
    }
}

/// As a Trainer does it: over all of the step's tokens, counted as `least` or more. With none, the gradients are still 0.
pub fn over_step(log_probabilities: &[f64], step: &[Batch], least: usize) -> Part {
    let part = mean(log_probabilities, step.iter().map(|batch| batch.tokens.supervised()).sum::<usize>().max(least));
    let why = "no token in the whole step is supervised, so its loss is 0/0, although its gradients are 0";
    Part { undefined: part.undefined.and(Some(why)), ..part }
}
