//! Elementwise arithmetic, written once and run two ways.
//!
//! A [`Formula`] is generic over [`Real`]. On any device it runs as a chain of candle operations (`portable`). On the
//! CPU, where each of those would be a pass over memory on one thread, the same formula runs fused (`fused`).

mod fused;
mod lanes;
mod later;
mod portable;
mod trace;

use std::ops::{Add, Div, Mul, Sub};

use candle_core::{D, DType, Device, Result, Tensor};
#[cfg(test)]
pub use later::ROUND_TRIPS;
pub use later::{Later, Peak};

use crate::precision::Precision;

/// Many float32 values at once.
pub trait Real:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Add<f32, Output = Self>
    + Mul<f32, Output = Self>
{
    /// `value` in every place.
    fn constant(self, value: f32) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn exp(self) -> Self;
    /// The nearest value that `precision` can store.
    fn round(self, precision: Precision) -> Self;
    /// 1 where equal, else 0.
    fn equals(self, other: Self) -> Self;
    /// 1 where greater, else 0.
    fn exceeds(self, other: Self) -> Self;

    #[inline(always)]
    fn one_minus(self) -> Self {
        self.constant(1.0) - self
    }

    #[inline(always)]
    fn is_zero(self) -> Self {
        self.equals(self.constant(0.0))
    }

    #[inline(always)]
    fn is_non_zero(self) -> Self {
        self.is_zero().one_minus()
    }

    #[inline(always)]
    fn is_non_finite(self) -> Self {
        (self * 0.0).is_non_zero()
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        self.constant(1.0) / ((self * -1.0).exp() + 1.0)
    }

    #[inline(always)]
    fn tanh(self) -> Self {
        (self * 2.0).sigmoid() * 2.0 + -1.0
    }
}

/// `O` results from `I` operands.
///
/// The first operand gives the shape, seen as rows of its last dimension. Another may have one value a row, and may
/// have fewer rows, which then repeat.
pub trait Formula<const I: usize, const O: usize>: Sync + Sized {
    fn apply<R: Real>(&self, operands: [R; I]) -> [R; O];

    /// The first `S` results as tensors, and the sum of each later one in its place.
    fn map_and_sum<const S: usize>(&self, operands: [&Tensor; I]) -> Result<([Tensor; S], Later<O>)> {
        if is_fused(operands[0].device()) {
            fused::map(self, operands).map(|(results, sums)| (results, sums.into()))
        } else {
            portable::map(self, operands)
        }
    }

    fn map(&self, operands: [&Tensor; I]) -> Result<[Tensor; O]> {
        Ok(self.map_and_sum(operands)?.0)
    }

    fn sum(&self, operands: [&Tensor; I]) -> Result<Later<O>> {
        Ok(self.map_and_sum::<0>(operands)?.1)
    }

    /// Writes the first `S` results over the first `S` operands, which must not share storage with any other
    /// tensor, and sums the rest.
    fn update<const S: usize>(&self, operands: [&Tensor; I]) -> Result<Later<O>> {
        if is_fused(operands[0].device()) {
            fused::update::<I, O, S>(self, operands).map(Later::from)
        } else {
            portable::update::<I, O, S>(self, operands)
        }
    }
}

/// Declares a [`Formula`]: `Name { constants } (operands) -> results { body }`.
macro_rules! formula {
    ($(#[$meta:meta])* $vis:vis $name:ident { $($field:ident: $type:ty),* $(,)? }
     ($($operand:ident),+) -> $results:literal $body:block) => {
        $(#[$meta])*
        #[derive(Clone, Copy)]
        $vis struct $name { $(pub $field: $type),* }

        impl $crate::kernel::Formula<{ [$(stringify!($operand)),+].len() }, $results> for $name {
            #[inline(always)]
            fn apply<R: $crate::kernel::Real>(
                &self,
                [$($operand),+]: [R; [$(stringify!($operand)),+].len()],
            ) -> [R; $results] {
                let Self { $($field),* } = *self;
                $body
            }
        }
    };
}
pub(crate) use formula;

formula! { pub Round { to: Precision } (x) -> 1 { [x.round(to)] } }
formula! { pub Sum { to: Precision } (a, b) -> 1 { [(a + b).round(to)] } }
formula! { pub Product {} (a, b) -> 1 { [a * b] } }
formula! { pub Scale { by: f32, to: Precision } (x) -> 1 { [(x * by).round(to)] } }
formula! { pub Square {} (x) -> 1 { [x * x] } }
formula! { ShiftedExp {} (x, largest) -> 1 { [(x - largest).exp()] } }

#[cfg(test)]
thread_local! {
    /// Lets a test run on the CPU what other devices run.
    pub static FORCE_PORTABLE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether this device is treated as the CPU.
pub fn is_fused(device: &Device) -> bool {
    #[cfg(test)]
    if FORCE_PORTABLE.get() {
        return false;
    }
    device.is_cpu()
}

pub fn round(tensor: &Tensor, to: Precision) -> Result<Tensor> {
    if to == Precision::F32 {
        return Ok(tensor.clone());
    }
    let [rounded] = Round { to }.map([tensor])?;
    Ok(rounded)
}

/// The greatest magnitude, or NaN if any value is.
pub fn peak(tensor: &Tensor) -> Result<f32> {
    Ok(peaks([tensor])?[0])
}

pub fn peaks<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<f32>> {
    Peak::get_all(tensors.into_iter().map(peak_later).collect::<Result<Vec<_>>>()?)
}

pub fn peak_later(tensor: &Tensor) -> Result<Peak> {
    if is_fused(tensor.device()) { Ok(Peak([fused::peak(tensor)?.into(); 2].into())) } else { portable::peak(tensor) }
}

/// The sum over the rows of a matrix. candle's own sum is slow along any dimension but the last.
pub fn column_sums(matrix: &Tensor) -> Result<Tensor> {
    Tensor::ones((1, matrix.dim(0)?), DType::F32, matrix.device())?.matmul(matrix)?.squeeze(0)
}

/// The parts of a softmax over the last dimension.
pub struct Exponentials {
    pub largest: Tensor,
    /// `exp(x - largest)`.
    pub values: Tensor,
    pub total: Tensor,
}

impl Exponentials {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        // candle's maximum drops NaN, but the subtraction brings it back.
        let largest = tensor.max_keepdim(D::Minus1)?;
        let [values] = ShiftedExp {}.map([tensor, &largest])?;
        Ok(Self { largest, total: values.sum_keepdim(D::Minus1)?, values })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    formula! { Mixed {} (x, row, column) -> 3 {
        let y = ((x * row).sigmoid() + column.abs().sqrt()).round(Precision::F16);
        [y, y.is_non_finite(), x.exceeds(column) + x.is_zero()]
    } }

    fn wave(rows: usize, width: usize) -> Tensor {
        let values = (0..rows * width).map(|at| (at as f32 * 0.37).sin() * 9.0).collect();
        Tensor::from_vec(values, (rows, width), &Device::Cpu).unwrap()
    }

    #[test]
    fn fused_and_portable_forms_agree_on_ragged_and_repeating_operands() {
        for (rows, width) in [(3, 1), (6, 5), (6, 16), (3000, 37), (3, 70_001)] {
            let operands = [&wave(rows, width), &wave(3, width), &wave(rows, 1)];
            let ([fast], fast_sums) = fused::map(&Mixed {}, operands).unwrap();
            let ([plain], plain_sums) = portable::map(&Mixed {}, operands).unwrap();
            let plain_sums = plain_sums.get().unwrap();
            // The two `exp` may differ in the last bit, and so by one float16 step after rounding.
            assert!(peak(&(&fast - plain).unwrap()).unwrap() <= 4.0 * 2f32.powi(-10), "{rows} x {width}");
            assert_eq!(fast_sums, plain_sums);
            assert_eq!(fused::update::<3, 3, 1>(&Mixed {}, operands).unwrap(), plain_sums);
            assert_eq!(operands[0].to_vec2::<f32>().unwrap(), fast.to_vec2::<f32>().unwrap());
        }
    }

    formula! { Swap {} (a, b) -> 3 { [b, a, a * b] } }

    #[test]
    fn the_portable_form_takes_scalars_empty_tensors_and_results_that_are_operands() {
        for shape in [&[][..], &[0], &[4, 0], &[7], &[50, 13]] {
            let [a, b] = [2f32, 3.0].map(|value| Tensor::full(value, shape, &Device::Cpu).unwrap());
            let sums = portable::update::<2, 3, 2>(&Swap {}, [&a, &b]).unwrap().get().unwrap();
            assert_eq!(sums[2], 6.0 * a.elem_count() as f64);
            let peaks = Peak::get_all([&a, &b].map(|tensor| portable::peak(tensor).unwrap())).unwrap();
            assert_eq!(peaks, if a.elem_count() == 0 { [0.0; 2] } else { [3.0, 2.0] }, "{shape:?}");
        }
    }

    #[test]
    fn the_peak_keeps_nan_and_infinity() {
        for (odd, expected) in [(-7.0, "7"), (f32::NEG_INFINITY, "inf"), (f32::NAN, "NaN")] {
            let tensor = Tensor::new(&[1.0, odd, -2.0], &Device::Cpu).unwrap();
            assert_eq!(fused::peak(&tensor).unwrap().to_string(), expected);
            assert_eq!(Peak::get_all([portable::peak(&tensor).unwrap()]).unwrap()[0].to_string(), expected);
        }
    }
}
