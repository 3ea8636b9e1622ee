//! Elements of one byte. These are plain loops: they are inlined into each kernel, and vectorized there.

use std::mem::MaybeUninit;

use ckpt_audit_sdk::Dtype;

use super::BLOCK_ELEMENTS;
use crate::tally::Tally;

/// Writes float8 elements as float16, and gives the factor that restores their values. `None` if one has no such form.
#[inline(always)]
pub(super) fn as_halves(dtype: Dtype, elements: &[u8], halves: &mut [MaybeUninit<[u8; 2]>]) -> Option<f64> {
    // How far to shift the bits after the sign, the factor, and the bits that spell NaN where float16 would not.
    let (shift, factor, mask, nan) = match dtype {
        Dtype::F8E4M3Fn => (7, 256.0, 0x7f, 0x7f),
        Dtype::F8E4M3Fnuz => (7, 128.0, 0xff, 0x80),
        Dtype::F8E5M2 => (8, 1.0, 0, 1),
        _ if elements.iter().fold(0, |most, byte| (byte & 0x7f).max(most)) >= 0x7c => return None,
        _ => (8, 0.5, 0xff, 0x80),
    };
    // Extending the sign brings it to the top, and leaves one copy of it to clear.
    let kept: u16 = if shift == 7 { 0xbfff } else { 0xffff };
    for (half, &byte) in halves.iter_mut().zip(elements) {
        half.write(((i16::from(byte as i8) as u16).wrapping_mul(1 << shift) & kept).to_le_bytes());
    }
    (elements.iter().fold(u8::MAX, |least, byte| ((byte & mask) ^ nan).min(least)) != 0).then_some(factor)
}

/// At most a block of uint8, or of int8 if `SIGNED`.
#[inline(always)]
pub(super) fn integers<const SIGNED: bool>(elements: &[u8]) -> Tally {
    const { assert!(BLOCK_ELEMENTS < 1 << 15, "the sum of squares must fit") };
    let value = |byte: u8| if SIGNED { i32::from(byte as i8) } else { i32::from(byte) };
    let bias = if SIGNED { 0x80 } else { 0 };
    let (least, greatest) = elements.iter().fold((u8::MAX, 0), |(a, b), byte| (a.min(byte ^ bias), b.max(byte ^ bias)));
    let zeros = |run: &[u8; 64]| u64::from(run.iter().fold(0u8, |count, &byte| count + u8::from(byte == 0)));
    let sum = elements.iter().map(|byte| u32::from(byte ^ bias)).sum::<u32>();
    Tally {
        finite: elements.len() as u64,
        zeros: elements.as_chunks().0.iter().map(zeros).sum(),
        min: value(least ^ bias).into(),
        max: value(greatest ^ bias).into(),
        sum: f64::from(sum) - f64::from(bias) * elements.len() as f64,
        squares: elements.iter().map(|&byte| value(byte) * value(byte)).sum::<i32>().into(),
        ..Tally::default()
    }
}
