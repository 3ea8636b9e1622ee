//! The mean over labels: of tokens, of marks or of classes.

use super::Part;

pub fn mean(sums: &[f64], labels: usize) -> Part {
    Part {
        loss: (0.0 - sums.iter().sum::<f64>()) / labels as f64,
        slopes: vec![-1.0 / labels.max(1) as f64; sums.len()],
        undefined: (labels == 0).then_some("no token in the batch is supervised, so the mean over them is 0/0"),
        ..Part::default()
    }
}

/// As a Trainer does it, over all of the step's labels. With none, the gradients are still 0.
pub fn over_step(sums: &[f64], labels: usize) -> Part {
    let part = mean(sums, labels);
    let why = "no token in the whole step is supervised, so its loss is 0/0, although its gradients are 0";
    Part { undefined: part.undefined.and(Some(why)), ..part }
}
