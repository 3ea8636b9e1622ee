//! How far one tensor lies from another of its shape.

use ckpt_audit_formats::{for_each_value, widen, without_repeats};
use ckpt_audit_sdk::{Dtype, Role, Tensor};

use crate::Progress;
use crate::supplier::{self, StoredTensors};

/// Elements a read.
const CHUNK: u64 = 1 << 16;
/// Independent sums, so that the compiler can use vector instructions.
const LANES: usize = 8;

#[derive(Clone)]
pub(super) struct Distance {
    pub changed: u64,
    /// `None` for packed bits, which are no numbers.
    pub moved: Option<Moved>,
}

/// Over the elements that are finite on both sides.
#[derive(Clone, Default)]
pub(super) struct Moved {
    changed: u64,
    squared_change: f64,
    squared_before: f64,
    pub largest: f64,
    pub has_finite_pair: bool,
    /// Before and after.
    pub non_finite: [u64; 2],
}

pub(super) fn measure(
    tensors: [&Tensor; 2],
    stored: &[StoredTensors; 2],
    progress: &dyn Progress,
) -> Result<Distance, String> {
    let dtypes = tensors.map(|tensor| tensor.dtype);
    let is_packed = tensors.iter().any(|tensor| tensor.role == Role::PackedBits);
    // Two 64-bit integers can differ and be one float64.
    let counts_bits = is_packed
        || dtypes[0] == dtypes[1]
            && matches!(dtypes[0], Dtype::I64 | Dtype::U64 | Dtype::Complex32 | Dtype::Complex64 | Dtype::Complex128);
    let whole = [0, 1].map(|side| stored[side].get(tensors[side].index));
    let (distinct, repeats) = without_repeats(whole.map(|(_, tensor)| tensor));
    let (mut readers, mut bytes) = ([None, None], [Vec::new(), Vec::new()]);
    let (mut singles, mut doubles) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
    let (mut moved, mut changed_bits) = (Moved::default(), 0);
    for first in (0..distinct[0].numel()).step_by(CHUNK as usize) {
        let count = CHUNK.min(distinct[0].numel() - first) as usize;
        for side in [0, 1] {
            bytes[side].resize(count * dtypes[side].size(), 0);
            readers[side] =
                Some(supplier::read(whole[side].0, &distinct[side], first, &mut bytes[side], readers[side].take())?);
            progress.advance(bytes[side].len() as u64 * repeats);
        }
        if counts_bits {
            let [before, after] = bytes.each_ref().map(|bytes| bytes.chunks_exact(dtypes[0].size()));
            changed_bits += before.zip(after).filter(|(before, after)| before != after).count() as u64;
        }
        if is_packed {
            continue;
        } else if dtypes.into_iter().all(fits_float32) {
            for side in [0, 1] {
                singles[side].resize(count, 0f32);
                widen(dtypes[side], &bytes[side], &mut singles[side]);
            }
            moved.add(&singles[0], &singles[1]);
        } else {
            for (side, values) in doubles.iter_mut().enumerate() {
                values.clear();
                for_each_value(real_part(dtypes[side]), &bytes[side], |value| values.push(value));
            }
            moved.add(&doubles[0], &doubles[1]);
        }
    }
    Ok(Distance {
        changed: repeats * if counts_bits { changed_bits } else { moved.changed },
        moved: (!is_packed).then(|| moved.repeated(repeats)),
    })
}

fn fits_float32(dtype: Dtype) -> bool {
    dtype == Dtype::F32 || dtype.size() <= 2
}

/// A complex number is compared as its two parts, since its magnitude would hide a turn.
fn real_part(dtype: Dtype) -> Dtype {
    match dtype {
        Dtype::Complex32 => Dtype::F16,
        Dtype::Complex64 => Dtype::F32,
        Dtype::Complex128 => Dtype::F64,
        real => real,
    }
}

impl Moved {
    pub fn distance(&self) -> f64 {
        self.squared_change.sqrt().min(f64::MAX)
    }

    pub fn relative(&self) -> Option<f64> {
        Some((self.squared_change / self.squared_before).sqrt()).filter(|relative| relative.is_finite())
    }

    fn repeated(self, times: u64) -> Self {
        Self {
            changed: self.changed * times,
            squared_change: self.squared_change * times as f64,
            squared_before: self.squared_before * times as f64,
            non_finite: self.non_finite.map(|count| count * times),
            ..self
        }
    }

    /// Sums are float64: the square of a second moment's change is below float32's range.
    fn add<T: Copy + Into<f64>>(&mut self, before: &[T], after: &[T]) {
        let ((old_lanes, old_rest), (new_lanes, new_rest)) = (before.as_chunks::<LANES>(), after.as_chunks::<LANES>());
        let [mut change, mut norm, mut largest, mut changed] = [[0f64; LANES]; 4];
        for (old, new) in old_lanes.iter().zip(new_lanes) {
            for lane in 0..LANES {
                let (old, step) = (old[lane].into(), (new[lane].into() - old[lane].into()).abs());
                change[lane] += step * step;
                norm[lane] += old * old;
                largest[lane] = if step > largest[lane] { step } else { largest[lane] };
                changed[lane] += if step > 0.0 { 1.0 } else { 0.0 };
            }
        }
        let [change, norm, changed] = [change, norm, changed].map(|lanes| lanes.iter().sum::<f64>());
        if !change.is_finite() {
            return self.add_each(before, after);
        }
        self.has_finite_pair |= !old_lanes.is_empty();
        self.squared_change += change;
        self.squared_before += norm;
        self.changed += changed as u64;
        self.largest = largest.into_iter().fold(self.largest, f64::max);
        self.add_each(old_rest, new_rest);
    }

    fn add_each<T: Copy + Into<f64>>(&mut self, before: &[T], after: &[T]) {
        for (old, new) in before.iter().zip(after).map(|(&old, &new)| (old.into(), new.into())) {
            self.changed += u64::from(old != new && !(old.is_nan() && new.is_nan()));
            self.non_finite[0] += u64::from(!old.is_finite());
            self.non_finite[1] += u64::from(!new.is_finite());
            if old.is_finite() && new.is_finite() {
                self.has_finite_pair = true;
                self.squared_change += (new - old) * (new - old);
                self.squared_before += old * old;
                self.largest = self.largest.max((new - old).abs().min(f64::MAX));
            }
        }
    }
}
