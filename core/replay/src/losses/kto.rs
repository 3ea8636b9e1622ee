//! KTO as TRL has it, with both classes weighted 1.

use super::{Part, at_least_zero, sigmoid};

/// The KL term is the mean log-ratio of `mismatched` pairs, and gets no gradient.
pub fn mean(ratios: &[f64], desirable: &[bool], mismatched: &[f64], beta: f64) -> Part {
    let kl = at_least_zero(mismatched.iter().sum::<f64>() / mismatched.len() as f64);
    against(ratios, desirable, beta, |_| kl)
}

/// The loss when each class is measured from the KL term that `kl` gives for it.
pub fn against(ratios: &[f64], desirable: &[bool], beta: f64, kl: impl Fn(bool) -> f64) -> Part {
    let mut part = Part::default();
    for (ratio, &is_desirable) in ratios.iter().zip(desirable) {
        let signed_beta = if is_desirable { beta } else { -beta };
        let value = sigmoid(signed_beta * (ratio - kl(is_desirable)));
        part.loss += (1.0 - value) / ratios.len() as f64;
        part.slopes.push(-signed_beta * value * (1.0 - value) / ratios.len() as f64);
    }
    part
}
