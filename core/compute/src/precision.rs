//! The dtypes that PyTorch trains in, and how each rounds a float32.

use ckpt_audit_sdk::Dtype;

const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = 0xff << 23;

/// `values.cuh` numbers them alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    F16,
    BF16,
    F32,
}

impl Precision {
    /// float64 counts as float32, the widest type that replay computes in.
    pub fn of(dtype: Dtype) -> Option<Self> {
        match dtype {
            Dtype::F16 => Some(Self::F16),
            Dtype::BF16 => Some(Self::BF16),
            Dtype::F32 | Dtype::F64 => Some(Self::F32),
            _ => None,
        }
    }

    pub fn dtype(self) -> Dtype {
        match self {
            Self::F16 => Dtype::F16,
            Self::BF16 => Dtype::BF16,
            Self::F32 => Dtype::F32,
        }
    }

    pub fn name(self) -> &'static str {
        self.dtype().name()
    }

    pub fn largest(self) -> f32 {
        match self {
            Self::F16 => half::f16::MAX.to_f32(),
            Self::BF16 => half::bf16::MAX.to_f32(),
            Self::F32 => f32::MAX,
        }
    }

    /// PyTorch's type promotion.
    pub fn promote(self, other: Self) -> Self {
        if self == other { self } else { Self::F32 }
    }

    /// Whether every value of `other` is one of this.
    pub fn holds(self, other: Self) -> bool {
        self.promote(other) == self
    }

    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F16 => round_to_f16(value),
            Self::BF16 => round_to_bf16(value),
            Self::F32 => value,
        }
    }
}

/// Written without branches or conversions, so that a loop of it vectorises.
#[inline(always)]
pub fn round_to_f16(value: f32) -> f32 {
    const SMALLEST_NORMAL: u32 = (127 - 14) << 23;
    let size = value.abs();
    // Adding 2^13 times the value's power of two pushes out the 13 bits that float16 lacks.
    let shifter = f32::from_bits((value.to_bits() & EXPONENT).max(SMALLEST_NORMAL)) * 8192.0;
    let rounded = if size >= 65520.0 { f32::INFINITY } else { (size + shifter) - shifter };
    f32::from_bits(rounded.to_bits() | (value.to_bits() & SIGN))
}

#[inline(always)]
pub fn round_to_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) & 0xffff_0000;
    if value.is_nan() { value } else { f32::from_bits(rounded) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_agrees_with_a_real_conversion_on_and_around_every_tie() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for bits in (0..=u32::MAX).step_by(1 << 12).flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]) {
            let value = f32::from_bits(bits);
            assert!(same(round_to_f16(value), half::f16::from_f32(value).to_f32()), "float16 of {value:e}");
            assert!(same(round_to_bf16(value), half::bf16::from_f32(value).to_f32()), "bfloat16 of {value:e}");
        }
    }
}
