//! Counts values by their power of two.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use ckpt_audit_formats::{widen, without_repeats};
use ckpt_audit_sdk::Tensor;
use rayon::prelude::*;

use crate::Progress;
use crate::subject::Subject;
use crate::supplier::{self, StoredTensors};

/// Elements a read.
const CHUNK: u64 = 1 << 16;
const BIAS: i32 = 127;
/// The least magnitude that float16 rounds to infinity.
const FLOAT16_OVERFLOW: f32 = 65520.0;
/// The greatest magnitude that float16 rounds to 0.
const FLOAT16_UNDERFLOW: f32 = 1.0 / (1 << 25) as f32;

#[derive(Clone, Debug)]
pub struct Histogram {
    /// Finite values other than 0, by float32's exponent field.
    by_exponent: [u64; 255],
    pub zeros: u64,
    pub non_finite: u64,
    /// The finite values that float16 would make infinite.
    pub overflow_float16: u64,
    /// The values other than 0 that float16 would make 0.
    pub underflow_float16: u64,
}

impl Histogram {
    const EMPTY: Self =
        Self { by_exponent: [0; 255], zeros: 0, non_finite: 0, overflow_float16: 0, underflow_float16: 0 };

    pub(super) fn of(tensors: &[&Tensor], subject: &Subject, progress: &dyn Progress) -> Result<Self, String> {
        let stored = StoredTensors::new(subject.files());
        let mut names = HashMap::new();
        tensors.iter().for_each(|&tensor| names.entry(stored.identity(tensor.index)).or_insert((tensor, 0)).1 += 1);
        let count = |(tensor, names): (&Tensor, u64)| {
            let (file, whole) = stored.get(tensor.index);
            let ([distinct], repeats) = without_repeats([whole]);
            let (mut once, mut reader, mut bytes, mut values) = (Self::EMPTY, None, Vec::new(), Vec::new());
            for first in (0..distinct.numel()).step_by(CHUNK as usize) {
                values.resize(CHUNK.min(distinct.numel() - first) as usize, 0.0);
                bytes.resize(values.len() * tensor.dtype.size(), 0);
                reader = Some(supplier::read(file, &distinct, first, &mut bytes, reader)?);
                widen(tensor.dtype, &bytes, &mut values);
                once.add(&values);
                progress.advance(bytes.len() as u64 * repeats * names);
            }
            let mut histogram = Self::EMPTY.merged(&once, repeats);
            // The scan's count holds for float64 too, whose largest values have just become infinite.
            let non_finite = tensor.stats.map_or(histogram.non_finite, |stats| stats.non_finite());
            let too_large = std::mem::replace(&mut histogram.non_finite, non_finite).saturating_sub(non_finite);
            histogram.by_exponent[254] += too_large;
            histogram.overflow_float16 += too_large;
            Ok(Self::EMPTY.merged(&histogram, names))
        };
        let each_once = Vec::from_iter(names.into_values()).into_par_iter().with_max_len(1);
        each_once.map(count).try_reduce(|| Self::EMPTY, |a, b| Ok(a.merged(&b, 1)))
    }

    /// How many values have a magnitude from 2 to the first of these powers up to twice the last.
    pub fn count(&self, powers: RangeInclusive<i32>) -> u64 {
        (-BIAS..).zip(self.by_exponent).filter(|(power, _)| powers.contains(power)).map(|(_, count)| count).sum()
    }

    pub fn total(&self) -> u64 {
        self.by_exponent.iter().sum::<u64>() + self.zeros + self.non_finite
    }

    fn add(&mut self, values: &[f32]) {
        // Neighbours tend to share an exponent, and one table would make each count wait for the last.
        let mut tables = [[0u32; 256]; 4];
        for (at, value) in values.iter().enumerate() {
            tables[at % 4][usize::from((value.to_bits() >> 23) as u8)] += 1;
        }
        let of = |exponent: usize| tables.iter().map(|table| u64::from(table[exponent])).sum::<u64>();
        self.by_exponent.iter_mut().enumerate().for_each(|(exponent, count)| *count += of(exponent));
        self.non_finite += of(255);

        let [mut zeros, mut tiny, mut huge] = [0u32; 3];
        for magnitude in values.iter().map(|value| value.abs()) {
            zeros += u32::from(magnitude == 0.0);
            tiny += u32::from(magnitude <= FLOAT16_UNDERFLOW);
            huge += u32::from((FLOAT16_OVERFLOW..f32::INFINITY).contains(&magnitude));
        }
        self.by_exponent[0] -= u64::from(zeros);
        self.zeros += u64::from(zeros);
        self.underflow_float16 += u64::from(tiny - zeros);
        self.overflow_float16 += u64::from(huge);
    }

    fn merged(mut self, other: &Self, times: u64) -> Self {
        self.by_exponent.iter_mut().zip(other.by_exponent).for_each(|(count, more)| *count += more * times);
        self.zeros += other.zeros * times;
        self.non_finite += other.non_finite * times;
        self.overflow_float16 += other.overflow_float16 * times;
        self.underflow_float16 += other.underflow_float16 * times;
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_are_where_float16_rounds() {
        let mut histogram = Histogram::EMPTY;
        histogram.add(&[0.0, -0.0, 2.9e-8, -3.1e-8, 1.0, -1.9, 65519.0, -65520.0, f32::INFINITY, f32::NAN]);
        let Histogram { zeros, non_finite, underflow_float16, overflow_float16, .. } = histogram;
        assert_eq!([zeros, non_finite, underflow_float16, overflow_float16], [2, 2, 1, 1]);
        assert_eq!([histogram.count(0..=0), histogram.count(15..=15), histogram.total()], [2, 2, 10]);
    }
}
