//! Paired KTO, OpenRLHF's `--vanilla_loss`: each class is measured from the mean log-ratio of the other.

use super::{Part, at_least_zero, kto};

pub fn mean(ratios: &[f64], desirable: &[bool], beta: f64) -> Part {
    let members = |class: bool| (0..ratios.len()).filter(move |&at| desirable[at] == class);
    let count = |class| members(class).count() as f64;
    let mean = |class| members(class).map(|at| ratios[at]).sum::<f64>() / count(class);
    let mut part = kto::against(ratios, desirable, beta, |class| at_least_zero(mean(!class)));

    // These KL terms are not detached, so their gradient flows wherever the clamp is not at work.
    let direct = part.slopes.clone();
    for class in [true, false].into_iter().filter(|&class| mean(class) > 0.0) {
        let through_kl = -members(!class).map(|at| direct[at]).sum::<f64>() / count(class);
        members(class).for_each(|at| part.slopes[at] += through_kl);
    }
    if count(true) == 0.0 || count(false) == 0.0 {
        part.undefined = Some("the batch holds one class only, so the mean over the other is 0/0");
    }
    part
}
