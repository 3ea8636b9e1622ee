//! The value of an element of any dtype.

use ckpt_audit_sdk::Dtype;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Converts little-endian elements of `dtype` to float32. A complex element becomes its magnitude.
pub fn widen(dtype: Dtype, elements: &[u8], out: &mut [f32]) {
    match dtype {
        Dtype::F32 => out.iter_mut().zip(elements.as_chunks().0).for_each(|(out, &e)| *out = f32::from_le_bytes(e)),
        Dtype::BF16 => {
            let pairs = out.iter_mut().zip(elements.as_chunks().0);
            pairs.for_each(|(out, &e)| *out = f32::from_bits(u32::from(u16::from_le_bytes(e)) << 16));
        }
        Dtype::F16 => {
            let mut halves = [f16::ZERO; 1024];
            for (out, elements) in out.chunks_mut(halves.len()).zip(elements.as_chunks().0.chunks(halves.len())) {
                halves.iter_mut().zip(elements).for_each(|(half, &e)| *half = f16::from_le_bytes(e));
                halves[..out.len()].convert_to_f32_slice(out);
            }
        }
        _ => {
            let mut slots = out.iter_mut();
            for_each_value(dtype, elements, |value| slots.next().into_iter().for_each(|slot| *slot = value as f32));
        }
    }
}

/// Gives `each` the value of every little-endian element. A complex element becomes its magnitude.
#[inline(always)]
pub fn for_each_value(dtype: Dtype, elements: &[u8], mut each: impl FnMut(f64)) {
    macro_rules! real {
        ($type:ty, $widen:expr) => {
            elements.as_chunks().0.iter().for_each(|&e| each($widen(<$type>::from_le_bytes(e))))
        };
    }
    macro_rules! complex {
        ($type:ty) => {
            for &[real, imaginary] in elements.as_chunks().0.as_chunks().0 {
                each(magnitude(<$type>::from_le_bytes(real).into(), <$type>::from_le_bytes(imaginary).into()));
            }
        };
    }
    match dtype {
        Dtype::U16 | Dtype::Bits16 => real!(u16, f64::from),
        Dtype::I16 => real!(i16, f64::from),
        Dtype::U32 => real!(u32, f64::from),
        Dtype::I32 | Dtype::QInt32 => real!(i32, f64::from),
        Dtype::U64 => real!(u64, |value| value as f64),
        Dtype::I64 => real!(i64, |value| value as f64),
        Dtype::F16 => real!(f16, f16::to_f64_const),
        Dtype::BF16 => real!(bf16, |value: bf16| f64::from(value.to_f32())),
        Dtype::F32 => real!(f32, f64::from),
        Dtype::F64 => real!(f64, f64::from),
        Dtype::Complex32 => complex!(f16),
        Dtype::Complex64 => complex!(f32),
        Dtype::Complex128 => complex!(f64),
        _ => elements.iter().for_each(|&byte| each(byte_value(dtype, byte))),
    }
}

/// NaN if either part is, where `hypot` would let an infinite part win.
fn magnitude(real: f64, imaginary: f64) -> f64 {
    match real.hypot(imaginary) {
        _ if real.is_nan() || imaginary.is_nan() => f64::NAN,
        length if real.is_finite() && imaginary.is_finite() => length.min(f64::MAX),
        length => length,
    }
}

/// The value of an element that is one byte wide.
pub fn byte_value(dtype: Dtype, byte: u8) -> f64 {
    match dtype {
        Dtype::Bool => f64::from(byte != 0),
        Dtype::I8 | Dtype::QInt8 => f64::from(byte as i8),
        Dtype::F8E5M2 => f16::from_bits(u16::from(byte) << 8).to_f64(),
        Dtype::F8E4M3Fn if byte & 0x7f == 0x7f => f64::NAN,
        Dtype::F8E4M3Fn => float8(byte, 3, 7),
        Dtype::F8E4M3Fnuz | Dtype::F8E5M2Fnuz if byte == 0x80 => f64::NAN,
        Dtype::F8E4M3Fnuz => float8(byte, 3, 8),
        Dtype::F8E5M2Fnuz => float8(byte, 2, 16),
        Dtype::F8E8M0Fnu if byte == 0xff => f64::NAN,
        Dtype::F8E8M0Fnu => 2f64.powi(i32::from(byte) - 127),
        _ => f64::from(byte),
    }
}

fn float8(byte: u8, fraction_bits: i32, bias: i32) -> f64 {
    let exponent = i32::from(byte & 0x7f) >> fraction_bits;
    let significand = i32::from(byte) & ((1 << fraction_bits) - 1) | i32::from(exponent > 0) << fraction_bits;
    let magnitude = f64::from(significand) * 2f64.powi(exponent.max(1) - bias - fraction_bits);
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}
