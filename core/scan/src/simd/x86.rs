use std::arch::x86_64::*;
use std::mem::transmute;

use ckpt_audit_sdk::Dtype;

use super::{block, lanes};
use crate::tally::Tally;

/// The upper of the two bfloat16 values in a 32-bit lane is a float32 as it stands.
const UPPER_HALF: i32 = 0xffff_0000_u32 as i32;

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) unsafe fn avx2(dtype: Dtype, elements: &[u8]) -> Tally {
    block::<__m256>(dtype, elements)
}

#[target_feature(enable = "avx512f,avx512bw")]
pub(super) unsafe fn avx512(dtype: Dtype, elements: &[u8]) -> Tally {
    block::<__m512>(dtype, elements)
}

lanes! {
    __m256, 8;
    fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
    fn load(from: *const u8) -> Self { _mm256_loadu_ps(from.cast()) }
    fn widen_unsigned(self, bounds: [Self; 2]) -> [Self; 2] {
        let [words, least, greatest] = transmute::<[Self; 3], [__m256i; 3]>([self, bounds[0], bounds[1]]);
        transmute([_mm256_min_epu16(least, words), _mm256_max_epu16(greatest, words)])
    }
    fn widen_signed(self, bounds: [Self; 2]) -> [Self; 2] {
        let [words, least, greatest] = transmute::<[Self; 3], [__m256i; 3]>([self, bounds[0], bounds[1]]);
        transmute([_mm256_min_epi16(least, words), _mm256_max_epi16(greatest, words)])
    }
    fn load_f16(from: *const u8) -> [Self; 2] {
        [_mm256_cvtph_ps(_mm_loadu_si128(from.cast())), _mm256_cvtph_ps(_mm_loadu_si128(from.add(16).cast()))]
    }
    fn load_bf16(from: *const u8) -> [Self; 2] {
        let pairs = _mm256_loadu_si256(from.cast());
        let upper = _mm256_and_si256(pairs, _mm256_set1_epi32(UPPER_HALF));
        [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), _mm256_castsi256_ps(upper)]
    }
    fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
    fn add_square(self, other: Self) -> Self { _mm256_fmadd_ps(other, other, self) }
    fn min(self, other: Self) -> Self { _mm256_min_ps(self, other) }
    fn max(self, other: Self) -> Self { _mm256_max_ps(self, other) }
    fn count_equal(self, a: Self, b: Self) -> Self {
        let minus_one = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_EQ_OQ>(a, b));
        _mm256_castsi256_ps(_mm256_sub_epi32(_mm256_castps_si256(self), minus_one))
    }
    fn finite_or(self, fallback: Self) -> Self {
        let magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0), self);
        _mm256_blendv_ps(fallback, self, _mm256_cmp_ps::<_CMP_LT_OQ>(magnitude, _mm256_set1_ps(f32::INFINITY)))
    }
    fn total(self) -> f32 {
        let [a, b, c, d, e, f, g, h] = transmute::<Self, [f32; 8]>(self);
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }
    fn least(self) -> f32 { transmute::<Self, [f32; 8]>(self).into_iter().fold(f32::INFINITY, f32::min) }
    fn greatest(self) -> f32 { transmute::<Self, [f32; 8]>(self).into_iter().fold(f32::NEG_INFINITY, f32::max) }
    fn counted(self) -> u32 { transmute::<Self, [u32; 8]>(self).into_iter().sum() }
}

lanes! {
    __m512, 16;
    fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
    fn load(from: *const u8) -> Self { _mm512_loadu_ps(from.cast()) }
    fn widen_unsigned(self, bounds: [Self; 2]) -> [Self; 2] {
        let [words, least, greatest] = transmute::<[Self; 3], [__m512i; 3]>([self, bounds[0], bounds[1]]);
        transmute([_mm512_min_epu16(least, words), _mm512_max_epu16(greatest, words)])
    }
    fn widen_signed(self, bounds: [Self; 2]) -> [Self; 2] {
        let [words, least, greatest] = transmute::<[Self; 3], [__m512i; 3]>([self, bounds[0], bounds[1]]);
        transmute([_mm512_min_epi16(least, words), _mm512_max_epi16(greatest, words)])
    }
    fn load_f16(from: *const u8) -> [Self; 2] {
        [_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())), _mm512_cvtph_ps(_mm256_loadu_si256(from.add(32).cast()))]
    }
    fn load_bf16(from: *const u8) -> [Self; 2] {
        let pairs = _mm512_loadu_si512(from.cast());
        let upper = _mm512_and_si512(pairs, _mm512_set1_epi32(UPPER_HALF));
        [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs)), _mm512_castsi512_ps(upper)]
    }
    fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
    fn add_square(self, other: Self) -> Self { _mm512_fmadd_ps(other, other, self) }
    fn min(self, other: Self) -> Self { _mm512_min_ps(self, other) }
    fn max(self, other: Self) -> Self { _mm512_max_ps(self, other) }
    fn count_equal(self, a: Self, b: Self) -> Self {
        let (counts, equal) = (_mm512_castps_si512(self), _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b));
        _mm512_castsi512_ps(_mm512_mask_add_epi32(counts, equal, counts, _mm512_set1_epi32(1)))
    }
    fn finite_or(self, fallback: Self) -> Self {
        let is_finite = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(_mm512_abs_ps(self), _mm512_set1_ps(f32::INFINITY));
        _mm512_mask_blend_ps(is_finite, fallback, self)
    }
    fn total(self) -> f32 { _mm512_reduce_add_ps(self) }
    fn least(self) -> f32 { _mm512_reduce_min_ps(self) }
    fn greatest(self) -> f32 { _mm512_reduce_max_ps(self) }
    fn counted(self) -> u32 { _mm512_reduce_add_epi32(_mm512_castps_si512(self)) as u32 }
}
