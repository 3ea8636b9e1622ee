//! Numbers that may still be on the device. Reading one waits for all the work queued before it, so callers gather
//! many and read them together.

use candle_core::{DType, Result, Tensor};

#[derive(Clone)]
pub struct Later<const N: usize> {
    known: [f64; N],
    /// Tensors of one element, each to be added to the number at its place.
    queued: Vec<(usize, Tensor)>,
}

#[cfg(test)]
thread_local! {
    /// How often this thread has waited for the device.
    pub static ROUND_TRIPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

impl<const N: usize> From<[f64; N]> for Later<N> {
    fn from(known: [f64; N]) -> Self {
        Self { known, queued: Vec::new() }
    }
}

impl<const N: usize> Later<N> {
    /// Whether reading it costs nothing.
    pub fn is_known(&self) -> bool {
        self.queued.is_empty()
    }

    #[cfg(test)]
    pub fn get(self) -> Result<[f64; N]> {
        Ok(Self::get_all([self])?[0])
    }

    /// The numbers after the first `skipped`, followed by zeros.
    pub fn after<const M: usize>(self, skipped: usize) -> Later<M> {
        let kept = self.queued.into_iter().filter(|(place, _)| (skipped..skipped + M).contains(place));
        Later {
            known: std::array::from_fn(|place| self.known.get(skipped + place).copied().unwrap_or(0.0)),
            queued: kept.map(|(place, tensor)| (place - skipped, tensor)).collect(),
        }
    }

    /// Reads them all with one copy from the device.
    pub fn get_all(all: impl IntoIterator<Item = Self>) -> Result<Vec<[f64; N]>> {
        let (mut numbers, mut places, mut tensors) = (Vec::new(), Vec::new(), Vec::new());
        for Self { known, queued } in all {
            for (place, tensor) in queued {
                places.push((numbers.len(), place));
                tensors.push(tensor);
            }
            numbers.push(known);
        }
        if !tensors.is_empty() {
            #[cfg(test)]
            ROUND_TRIPS.set(ROUND_TRIPS.get() + 1);
            for ((index, place), value) in places.into_iter().zip(Tensor::cat(&tensors, 0)?.to_vec1::<f64>()?) {
                numbers[index][place] += value;
            }
        }
        Ok(numbers)
    }

    /// Adds the sum of a vector, taken in float64.
    pub(super) fn add_sum(&mut self, place: usize, vector: &Tensor) -> Result<()> {
        let wide = vector.to_dtype(DType::F64)?;
        self.queued.push((place, if wide.elem_count() == 1 { wide } else { wide.sum_keepdim(0)? }));
        Ok(())
    }
}

/// A tensor's greatest magnitude, and a number that is NaN only if the tensor has one.
#[derive(Clone)]
pub struct Peak(pub(super) Later<2>);

impl Peak {
    pub fn is_known(&self) -> bool {
        self.0.is_known()
    }

    /// Each greatest magnitude, or NaN if any value of its tensor is.
    pub fn get_all(all: impl IntoIterator<Item = Self>) -> Result<Vec<f32>> {
        let all = Later::get_all(all.into_iter().map(|peak| peak.0))?;
        Ok(all.into_iter().map(|[greatest, total]| if total.is_nan() { f32::NAN } else { greatest as f32 }).collect())
    }
}
