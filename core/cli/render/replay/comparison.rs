//! Where PyTorch and the native engine part, in sentences.

use ckpt_audit_engine::replayed::{Comparison, Parted, Phase};
use ckpt_audit_sdk::text::{count, number};

use super::breaks_in;

pub fn sentences(comparison: &Comparison) -> Vec<String> {
    let Comparison { device, compared, largest_difference, parted, pytorch } = comparison;
    let Some(parted) = parted else {
        return vec![format!(
            "PyTorch on {device} agrees with the native engine: in {} of the first pass, to {} at worst, and in each \
             step's loss.",
            count(*compared, "tensor"),
            number(largest_difference.0)
        )];
    };
    let Parted { site, what, phase, step, difference, after } = parted;
    let how = match difference.known() {
        Some(difference) if difference.is_finite() => format!("differs by {} of its size", number(difference)),
        _ => "is finite in only one of them".to_owned(),
    };
    let before = after.as_ref().map(|after| format!(" All agreed up to the {after}.")).unwrap_or_default();
    let suspect = match (phase, *what) {
        (Phase::Forward, "output") => "that module's kernel",
        (Phase::Forward, "input") | (_, "gradient") => "the kernels between those two",
        (_, "weight gradient") => "the backward kernel of that weight's module",
        (Phase::Optimizer, _) => "the optimizer's kernel",
        _ => "a kernel that only some rows or values reach",
    };
    let mut lines = vec![
        format!(
            "PyTorch on {device} parts from the native engine at {site}, in step {step}: its {what} {how}.{before}"
        ),
        format!("Suspect {suspect}, on that device and in this build of PyTorch."),
    ];
    lines.extend(
        pytorch.first_non_finite.iter().map(|fault| format!("In PyTorch: {}", breaks_in(fault, fault.step as u64))),
    );
    lines
}
