//! Compares replayed weights with those that PyTorch's own step left.

use ckpt_audit_compute::{Precision, Tensor};

use crate::{Agreement, Result};

/// Kernels order an update's few operations differently, and each may round the other way.
const ROUNDINGS_OF_UPDATE: f32 = 8.0;

impl Agreement {
    /// Whether replay did what PyTorch did. A sum that nearly cancels leaves a rare weight further off, harmlessly.
    pub fn holds(&self) -> bool {
        let (recorded, replayed) = (self.non_finite_recorded, self.non_finite_replayed);
        self.compared - self.matching <= self.compared / 1000 && recorded.abs_diff(replayed) <= recorded / 1000
    }
}

/// The first values of a piece of a weight.
pub struct Sample {
    pub before: Tensor,
    pub replayed: Tensor,
    pub pytorch: Vec<f32>,
    pub precision: Precision,
    /// An update whose terms cancel keeps the rounding error of one of this size.
    pub usual_update: f32,
}

/// Adds the samples, with one wait for the device.
pub fn compare(sum: &mut Agreement, samples: Vec<Sample>) -> Result<()> {
    let tensors: Vec<_> = samples.iter().flat_map(|sample| [sample.before.clone(), sample.replayed.clone()]).collect();
    let values = if tensors.is_empty() { Vec::new() } else { Tensor::join(&tensors, 0)?.to_vec()? };
    let mut rest = &values[..];
    for sample in &samples {
        let (own, later) = rest.split_at(2 * sample.pytorch.len());
        add(sum, sample, own.split_at(sample.pytorch.len()));
        rest = later;
    }
    Ok(())
}

fn add(sum: &mut Agreement, sample: &Sample, (before, replayed): (&[f32], &[f32])) {
    let (spacing, least) = match sample.precision {
        Precision::F16 => (half::f16::EPSILON.to_f32(), half::f16::MIN_POSITIVE_SUBNORMAL.to_f32()),
        Precision::BF16 => (half::bf16::EPSILON.to_f32(), f32::MIN_POSITIVE),
        Precision::F32 => (f32::EPSILON, f32::MIN_POSITIVE),
    };
    for ((&before, &replayed), &wanted) in before.iter().zip(replayed).zip(&sample.pytorch) {
        let is_identical = replayed == wanted || replayed.is_nan() && wanted.is_nan();
        let slack = spacing
            * (wanted.abs().max(before.abs()) + ROUNDINGS_OF_UPDATE * (wanted - before).abs().max(sample.usual_update))
            + least;
        sum.compared += 1;
        sum.identical += u64::from(is_identical);
        sum.matching += u64::from(is_identical || wanted.is_finite() && (replayed - wanted).abs() <= slack);
    }
}
