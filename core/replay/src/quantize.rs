//! What bitsandbytes does to a linear layer's weight as the model is loaded.

use std::ops::Range;

use ckpt_audit_compute::Precision;

/// How many values of a 4-bit weight share a scale.
const BLOCK: usize = 64;

/// The quantiles of a normal distribution that nf4 stores, in order.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
/// The values of fp4 in order, in twelfths.
const FP4: [f32; 16] = [-12.0, -8.0, -6.0, -4.0, -3.0, -2.0, -0.0625, 0.0, 0.0, 0.0625, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0];

/// A quantization of bitsandbytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Quantization {
    Int8,
    Nf4,
    Fp4,
}

impl Quantization {
    pub(crate) const NAMES: &[(&str, Self)] = &[("int8", Self::Int8), ("nf4", Self::Nf4), ("fp4", Self::Fp4)];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    pub(crate) fn bits(self) -> usize {
        if self == Self::Int8 { 8 } else { 4 }
    }

    /// The elements that must be read to quantize these whole rows, of a matrix with `count` elements.
    pub(crate) fn around(self, rows: Range<usize>, count: usize) -> Range<usize> {
        if self == Self::Int8 { rows } else { rows.start / BLOCK * BLOCK..rows.end.next_multiple_of(BLOCK).min(count) }
    }

    /// How many values share a scale, in a matrix whose rows have this width.
    pub(crate) fn group(self, width: usize) -> usize {
        if self == Self::Int8 { width } else { BLOCK }
    }

    /// Replaces values that share a scale with what they are once quantized and dequantized.
    pub(crate) fn round(self, values: &mut [f32]) {
        let codes = match self {
            Self::Int8 => return round_to_int8(values),
            Self::Nf4 => NF4,
            Self::Fp4 => FP4.map(|twelfths| twelfths / 12.0),
        };
        let bounds: [f32; 15] = std::array::from_fn(|at| (codes[at] + codes[at + 1]) / 2.0);
        let scale = largest(values);
        let inverse = scale.max(1e-38).recip();
        for value in values {
            *value = codes[bounds.iter().filter(|&&bound| *value * inverse > bound).count()] * scale;
        }
    }
}

/// int8 goes through float16, whatever the model's dtype.
fn round_to_int8(row: &mut [f32]) {
    row.iter_mut().for_each(|value| *value = Precision::F16.round(*value));
    let scale = largest(row);
    if scale != 0.0 {
        row.iter_mut().for_each(|value| *value = (*value * (127.0 / scale)).round_ties_even() * (scale / 127.0));
    }
}

/// The greatest magnitude, or NaN if any value is, so that a bad weight does not become a good one.
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}
