//! Sixteen values, in plain loops that the compiler turns into whichever vector instructions the caller enables.

use std::ops::{Add, Div, Mul, Sub};

use crate::Real;
use crate::precision::{Precision, round_to_bf16, round_to_f16};

pub const LANES: usize = 16;

#[derive(Clone, Copy)]
pub struct Lanes(pub [f32; LANES]);

/// A macro, since a closure that is not inlined would lose the caller's instruction set.
macro_rules! each_lane {
    (|$lane:ident| $value:expr) => {{
        let mut values = [0.0; LANES];
        let mut $lane = 0;
        while $lane < LANES {
            values[$lane] = $value;
            $lane += 1;
        }
        Lanes(values)
    }};
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each_lane!(|lane| self.0[lane].$method(other.0[lane]))
            }
        }

        impl $trait<f32> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.constant(other))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Lanes {
    /// The greater of these magnitudes and those of `values`. As integers they keep their order, and NaN is highest.
    #[inline(always)]
    pub fn widen_peak(self, values: Self) -> Self {
        each_lane!(|lane| f32::from_bits(self.0[lane].to_bits().max(values.0[lane].abs().to_bits())))
    }
}

impl Real for Lanes {
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn abs(self) -> Self {
        each_lane!(|lane| self.0[lane].abs())
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        each_lane!(|lane| self.0[lane].sqrt())
    }

    #[inline(always)]
    fn exp(self) -> Self {
        each_lane!(|lane| exp(self.0[lane]))
    }

    #[inline(always)]
    fn round(self, precision: Precision) -> Self {
        match precision {
            Precision::F16 => each_lane!(|lane| round_to_f16(self.0[lane])),
            Precision::BF16 => each_lane!(|lane| round_to_bf16(self.0[lane])),
            Precision::F32 => self,
        }
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self {
        each_lane!(|lane| if self.0[lane] == other.0[lane] { 1.0 } else { 0.0 })
    }

    #[inline(always)]
    fn exceeds(self, other: Self) -> Self {
        each_lane!(|lane| if self.0[lane] > other.0[lane] { 1.0 } else { 0.0 })
    }

    #[inline(always)]
    fn pick(self, yes: Self, no: Self) -> Self {
        each_lane!(|lane| if self.0[lane] != 0.0 { yes.0[lane] } else { no.0[lane] })
    }
}

/// `2^n * e^r` with `|r| <= ln(2) / 2`. The C library's `exp` is a call, which no loop can vectorise.
/// `map.cuh` has the same steps.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const SHIFTER: f32 = 1.5 * (1 << 23) as f32;
    // ln(2) in two parts, the first short enough that its product with n is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    // Below this the result is 0. It is chosen, not computed, since arithmetic that underflows is slow.
    let vanishes = x < -104.0;
    let x = if vanishes { 0.0 } else { x.clamp(-104.0, 89.0) };
    let shifted = x * std::f32::consts::LOG2_E + SHIFTER;
    let n = shifted - SHIFTER;
    let r = x - n * LN_2.0 - n * LN_2.1;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + (r + r * r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    // 2^n in two factors, as it may lie outside the normal range.
    let n = (shifted.to_bits() as i32).wrapping_sub(SHIFTER.to_bits() as i32);
    let value = series * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1));
    if vanishes { 0.0 } else { value }
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_accurate_to_float32_and_keeps_the_special_values() {
        for x in (-87_000..88_000).map(|at| at as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < f64::from(f32::EPSILON), "exp({x})");
        }
        assert_eq!([f32::NEG_INFINITY, -200.0, 0.0].map(exp), [0.0, 0.0, 1.0]);
        assert_eq!([88.8, f32::INFINITY].map(exp), [f32::INFINITY; 2]);
        assert!(exp(f32::NAN).is_nan());
    }
}
