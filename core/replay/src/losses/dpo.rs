//! Sigmoid DPO.

use super::{Part, at_least_zero, sigmoid};

/// `ratios` holds the log-ratio of policy to reference for each chosen sequence, then for its rejected one.
pub fn mean(ratios: &[f64], beta: f64) -> Part {
    let pairs = ratios.as_chunks().0;
    let mut part = Part { loss: 0.0, slopes: Vec::new(), undefined: None };
    for [chosen, rejected] in pairs {
        let margin = beta * (chosen - rejected);
        part.loss += (at_least_zero(-margin) + (-margin.abs()).exp().ln_1p()) / pairs.len() as f64;
        let slope = beta * sigmoid(-margin) / pairs.len() as f64;
        part.slopes.extend([-slope, slope]);
    }
    part
}
