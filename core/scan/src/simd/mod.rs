//! Statistics of 8-, 16- and 32-bit floats in vectors of float32, chosen at run time.
//!
//! The kernel is written once, over [`Lanes`]. It first assumes that a block is finite, which its own sums then
//! confirm or refute. A block with NaN or infinity is done again with masks, and one whose squares would leave
//! float32's range goes to the portable code.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function's whole body rests on its one stated condition")]

mod bytes;
mod halves;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::mem::MaybeUninit;

use ckpt_audit_sdk::Dtype;
use half::{bf16, f16};

use crate::portable;
use crate::tally::Tally;
use halves::Bounds;

/// Few enough that a lane's float32 sum keeps five digits at worst.
const BLOCK_ELEMENTS: usize = 8192;
/// Vectors in flight, to hide the latency of each addition.
const UNROLL: usize = 4;
/// Every step of every kernel divides this.
const STEP_ELEMENTS: usize = 64;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    name: &'static str,
    /// Sound to call, because a kernel is only made once its features are detected.
    block: Option<unsafe fn(Dtype, &[u8]) -> Tally>,
}

impl Kernel {
    /// The fastest first, and the portable one last.
    pub fn available() -> Vec<Self> {
        let mut kernels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
                kernels.push(Self { name: "avx512", block: Some(x86::avx512) });
            }
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
                kernels.push(Self { name: "avx2", block: Some(x86::avx2) });
            }
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            kernels.push(Self { name: "neon", block: Some(neon::neon) });
        }
        kernels.push(Self { name: "portable", block: None });
        kernels
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn tally(self, dtype: Dtype, elements: &[u8], total: &mut Tally) {
        let (mut rest, zeros) = (elements, total.zeros);
        let is_float =
            matches!(dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32) || dtype.is_float8() && dtype != Dtype::F8E8M0Fnu;
        if let Some(block) = self.block.filter(|_| is_float || matches!(dtype, Dtype::U8 | Dtype::I8)) {
            let whole;
            (whole, rest) = elements.split_at(elements.len() - elements.len() % (STEP_ELEMENTS * dtype.size()));
            for elements in whole.chunks(BLOCK_ELEMENTS * dtype.size()) {
                // SAFETY: `available` detected the features that this function needs.
                total.merge(&unsafe { block(dtype, elements) });
            }
        }
        if !rest.is_empty() {
            total.merge(&portable::tally(dtype, rest));
        }
        // Codes are full of zeros. Knowing that these make no hole saves a rule from reading them again.
        let is_blank = |bytes: &[u8; 16]| *bytes == [0; 16];
        if total.zeros > zeros && !elements.as_chunks().0.iter().chain(elements.last_chunk()).any(is_blank) {
            total.scattered += total.zeros - zeros;
        }
    }
}

/// A vector of float32. Every method needs the instruction set; loads need their bytes to be readable, at any
/// alignment. A vector that counts holds integers in its lanes' bits.
trait Lanes: Copy {
    const COUNT: usize;

    unsafe fn splat(value: f32) -> Self;
    /// These two read twice `COUNT` elements, in any order.
    unsafe fn load_f16(from: *const u8) -> [Self; 2];
    unsafe fn load_bf16(from: *const u8) -> [Self; 2];
    /// Any bits. The next two take them as 16-bit integers, and widen a least and a greatest to hold them.
    unsafe fn load(from: *const u8) -> Self;
    unsafe fn widen_unsigned(self, bounds: [Self; 2]) -> [Self; 2];
    unsafe fn widen_signed(self, bounds: [Self; 2]) -> [Self; 2];
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn add_square(self, other: Self) -> Self;
    unsafe fn min(self, other: Self) -> Self;
    unsafe fn max(self, other: Self) -> Self;
    /// Adds one to each lane in which `a` equals `b`.
    unsafe fn count_equal(self, a: Self, b: Self) -> Self;
    /// Takes `fallback`'s lane wherever this one is NaN or infinite.
    unsafe fn finite_or(self, fallback: Self) -> Self;
    unsafe fn total(self) -> f32;
    unsafe fn least(self) -> f32;
    unsafe fn greatest(self) -> f32;
    unsafe fn counted(self) -> u32;
}

/// Needs `L`'s instruction set. `elements` is a whole number of steps.
#[inline(always)]
unsafe fn block<L: Lanes>(dtype: Dtype, elements: &[u8]) -> Tally {
    match dtype {
        Dtype::F16 => checked_block::<L, { Dtype::F16 as u8 }>(dtype, elements),
        Dtype::BF16 => checked_block::<L, { Dtype::BF16 as u8 }>(dtype, elements),
        Dtype::F32 => checked_block::<L, { Dtype::F32 as u8 }>(dtype, elements),
        Dtype::U8 => bytes::integers::<false>(elements),
        Dtype::I8 => bytes::integers::<true>(elements),
        _ => {
            // Clearing it would add a quarter to the time. `as_halves` writes all of it.
            let halves = &mut [MaybeUninit::uninit(); BLOCK_ELEMENTS][..elements.len()];
            let Some(factor) = bytes::as_halves(dtype, elements, halves) else {
                return portable::tally(dtype, elements);
            };
            let mut tally =
                checked_block::<L, { Dtype::F16 as u8 }>(Dtype::F16, halves.assume_init_ref().as_flattened());
            [&mut tally.min, &mut tally.max, &mut tally.sum].into_iter().for_each(|value| *value *= factor);
            Tally { squares: tally.squares * factor * factor, ..tally }
        }
    }
}

#[inline(always)]
unsafe fn checked_block<L: Lanes, const DTYPE: u8>(dtype: Dtype, elements: &[u8]) -> Tally {
    let mut tally = accumulate::<L, DTYPE, false>(elements);
    if !tally.squares.is_finite() {
        tally = accumulate::<L, DTYPE, true>(elements);
    }
    match tally.max_abs() {
        0.0 | 1e-15..1e15 => tally,
        _ => portable::tally(dtype, elements),
    }
}

/// Unless `MASKED`, it takes the extremes and zeros of 16-bit floats from their bits.
#[inline(always)]
unsafe fn accumulate<L: Lanes, const DTYPE: u8, const MASKED: bool>(elements: &[u8]) -> Tally {
    let size = if DTYPE == Dtype::F32 as u8 { 4 } else { 2 };
    let only_sums = size == 2 && !MASKED;
    let (zero, inf, neg_inf) = (L::splat(0.0), L::splat(f32::INFINITY), L::splat(f32::NEG_INFINITY));
    let (mut sums, mut squares) = ([zero; UNROLL], [zero; UNROLL]);
    let (mut min, mut max) = (inf, neg_inf);
    let (mut zeros, mut numbers, mut pos_infs, mut neg_infs) = ([zero; 2], zero, zero, zero);
    let mut bounds = Bounds::of(L::load(elements.as_ptr()));

    for step in elements.chunks_exact(UNROLL * L::COUNT * size) {
        let (mut low, mut high) = ([inf; UNROLL], [neg_inf; UNROLL]);
        for pair in 0..UNROLL / 2 {
            let from = step.as_ptr().add(pair * 2 * L::COUNT * size);
            let loaded = match DTYPE {
                _ if DTYPE == Dtype::F16 as u8 => L::load_f16(from),
                _ if DTYPE == Dtype::BF16 as u8 => L::load_bf16(from),
                _ => [L::load(from), L::load(from.add(L::COUNT * size))],
            };
            if only_sums {
                bounds.widen(L::load(from));
            }
            for (half, mut values) in loaded.into_iter().enumerate() {
                let at = pair * 2 + half;
                if !only_sums {
                    zeros[half] = zeros[half].count_equal(values, zero);
                }
                (low[at], high[at]) = (values, values);
                if MASKED {
                    numbers = numbers.count_equal(values, values);
                    pos_infs = pos_infs.count_equal(values, inf);
                    neg_infs = neg_infs.count_equal(values, neg_inf);
                    (low[at], high[at], values) =
                        (values.finite_or(inf), values.finite_or(neg_inf), values.finite_or(zero));
                }
                sums[at] = sums[at].add(values);
                squares[at] = squares[at].add_square(values);
            }
        }
        if !only_sums {
            min = min.min(low[0].min(low[1]).min(low[2].min(low[3])));
            max = max.max(high[0].max(high[1]).max(high[2].max(high[3])));
        }
    }

    let count = (elements.len() / size) as u64;
    let nan = if MASKED { count - u64::from(numbers.counted()) } else { 0 };
    let (pos_inf, neg_inf) = (u64::from(pos_infs.counted()), u64::from(neg_infs.counted()));
    let (min, max, zeros) = if only_sums {
        let (least, greatest, zeros) = bounds.finish(elements);
        let is_f16 = DTYPE == Dtype::F16 as u8;
        let value = |bits| if is_f16 { f16::from_bits(bits).to_f32_const() } else { bf16::from_bits(bits).to_f32() };
        (value(least), value(greatest), zeros.into())
    } else {
        (min.least(), max.greatest(), zeros[0].counted() + zeros[1].counted())
    };
    Tally {
        finite: count - nan - pos_inf - neg_inf,
        nan,
        pos_inf,
        neg_inf,
        zeros: zeros.into(),
        scattered: 0,
        min: min.into(),
        max: max.into(),
        unit: 1.0,
        sum: sums[0].add(sums[1]).add(sums[2].add(sums[3])).total().into(),
        squares: squares[0].add(squares[1]).add(squares[2].add(squares[3])).total().into(),
    }
}

/// Implements [`Lanes`] from one expression a method.
macro_rules! lanes {
    ($type:ty, $count:literal; $(fn $name:ident($($args:tt)*) -> $result:ty $body:block)*) => {
        impl super::Lanes for $type {
            const COUNT: usize = $count;
            $(#[inline(always)] unsafe fn $name($($args)*) -> $result $body)*
        }
    };
}
use lanes;
