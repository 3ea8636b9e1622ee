//! Compares replayed weights with those that PyTorch's own step left.

use candle_core::Tensor;

use crate::precision::Precision;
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

/// Adds the first values of a piece, as many as `pytorch` has. An update whose terms cancel keeps the rounding error
/// of a `usual_update`.
pub fn compare(
    sum: &mut Agreement,
    before: &Tensor,
    after: &Tensor,
    pytorch: &[f32],
    (precision, usual_update): (Precision, f32),
) -> Result<()> {
    let (spacing, least) = match precision {
        Precision::F16 => (half::f16::EPSILON.to_f32(), half::f16::MIN_POSITIVE_SUBNORMAL.to_f32()),
        Precision::BF16 => (half::bf16::EPSILON.to_f32(), f32::MIN_POSITIVE),
        Precision::F32 => (f32::EPSILON, f32::MIN_POSITIVE),
    };
    let first = |tensor: &Tensor| tensor.flatten_all()?.narrow(0, 0, pytorch.len())?.to_vec1::<f32>();
    for ((before, replayed), &wanted) in first(before)?.into_iter().zip(first(after)?).zip(pytorch) {
        let is_identical = replayed == wanted || replayed.is_nan() && wanted.is_nan();
        let slack = spacing
            * (wanted.abs().max(before.abs()) + ROUNDINGS_OF_UPDATE * (wanted - before).abs().max(usual_update))
            + least;
        sum.compared += 1;
        sum.identical += u64::from(is_identical);
        sum.matching += u64::from(is_identical || wanted.is_finite() && (replayed - wanted).abs() <= slack);
    }
    Ok(())
}
