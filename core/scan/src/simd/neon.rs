use std::arch::aarch64::*;
use std::mem::transmute;

use ckpt_audit_sdk::Dtype;

use super::{block, lanes};
use crate::tally::Tally;

#[target_feature(enable = "neon")]
pub(super) unsafe fn neon(dtype: Dtype, elements: &[u8]) -> Tally {
    block::<float32x4_t>(dtype, elements)
}

lanes! {
    float32x4_t, 4;
    fn splat(value: f32) -> Self { vdupq_n_f32(value) }
    fn load(from: *const u8) -> Self { vreinterpretq_f32_u8(vld1q_u8(from)) }
    fn widen_unsigned(self, bounds: [Self; 2]) -> [Self; 2] {
        let [words, least, greatest] = transmute::<[Self; 3], [uint16x8_t; 3]>([self, bounds[0], bounds[1]]);
        transmute([vminq_u16(least, words), vmaxq_u16(greatest, words)])
    }
    fn widen_signed(self, bounds: [Self; 2]) -> [Self; 2] {
        let [words, least, greatest] = transmute::<[Self; 3], [int16x8_t; 3]>([self, bounds[0], bounds[1]]);
        transmute([vminq_s16(least, words), vmaxq_s16(greatest, words)])
    }
    fn load_f16(from: *const u8) -> [Self; 2] {
        [vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))), vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from.add(8))))]
    }
    fn load_bf16(from: *const u8) -> [Self; 2] {
        let pairs = vreinterpretq_u32_u8(vld1q_u8(from));
        let upper = vandq_u32(pairs, vdupq_n_u32(0xffff_0000));
        [vreinterpretq_f32_u32(vshlq_n_u32::<16>(pairs)), vreinterpretq_f32_u32(upper)]
    }
    fn add(self, other: Self) -> Self { vaddq_f32(self, other) }
    fn add_square(self, other: Self) -> Self { vfmaq_f32(self, other, other) }
    fn min(self, other: Self) -> Self { vminq_f32(self, other) }
    fn max(self, other: Self) -> Self { vmaxq_f32(self, other) }
    fn count_equal(self, a: Self, b: Self) -> Self {
        vreinterpretq_f32_u32(vsubq_u32(vreinterpretq_u32_f32(self), vceqq_f32(a, b)))
    }
    fn finite_or(self, fallback: Self) -> Self { vbslq_f32(vcaltq_f32(self, vdupq_n_f32(f32::INFINITY)), self, fallback) }
    fn total(self) -> f32 { vaddvq_f32(self) }
    fn least(self) -> f32 { vminvq_f32(self) }
    fn greatest(self) -> f32 { vmaxvq_f32(self) }
    fn counted(self) -> u32 { vaddvq_u32(vreinterpretq_u32_f32(self)) }
}
