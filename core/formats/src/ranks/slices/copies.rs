//! Compares two ranks' copies of a tensor.

use crate::{Checkpoint, ElementReader, StoredTensor, for_each_value};

const CHUNK: u64 = 1 << 18;
const SAMPLE: u64 = 4096;

#[derive(Default)]
pub struct Difference {
    pub elements: u64,
    /// The greatest distance between two of them, which is infinite where only one is finite.
    pub largest: f64,
    /// The greatest finite magnitude around them.
    pub scale: f64,
}

/// `None` if they are of other kinds, or cannot be read. With `is_any_enough` it stops at the first chunk that differs.
pub fn difference(holder: &Checkpoint, pair: [&StoredTensor; 2], is_any_enough: bool) -> Option<Difference> {
    let mut found = Difference::default();
    if (pair[0].dtype, &pair[0].shape) != (pair[1].dtype, &pair[1].shape) {
        return None;
    }
    if seal(holder, pair[0]).is_some_and(|first| Some(first) == seal(holder, pair[1])) {
        return Some(found);
    }
    for first in (0..pair[0].numel()).step_by(CHUNK as usize) {
        let [ours, theirs] = pair.map(|tensor| bytes(holder, tensor, first, CHUNK));
        let (ours, theirs) = (ours?, theirs?);
        if ours == theirs {
            continue;
        }
        for (a, b) in values(pair[0], &ours).into_iter().zip(values(pair[1], &theirs)) {
            found.scale = found.scale.max(if a.is_finite() { a.abs() } else { 0.0 });
            if a != b && !(a.is_nan() && b.is_nan()) {
                found.elements += 1;
                found.largest = found.largest.max(if (a - b).is_nan() { f64::INFINITY } else { (a - b).abs() });
            }
        }
        if is_any_enough && found.elements > 0 {
            break;
        }
    }
    Some(found)
}

/// Whether two matrices are one that may have drifted. Different slices of one have nothing in common.
pub fn are_akin(holder: &Checkpoint, pair: [&StoredTensor; 2]) -> bool {
    let [Some(ours), Some(theirs)] = pair.map(|it| bytes(holder, it, 0, SAMPLE).map(|bytes| values(it, &bytes))) else {
        return false;
    };
    let near = |(a, b): &(&f64, &f64)| (*a - *b).abs() < 0.25 * a.abs();
    let learned = ours.iter().filter(|value| **value != 0.0).count();
    pair[0].shape == pair[1].shape && ours.iter().zip(&theirs).filter(near).count() * 2 > learned
}

/// Where each part lies in a storage, with that storage's CRC. The scan verifies those, so equal seals mean equal values.
fn seal<'a>(holder: &'a Checkpoint, tensor: &'a StoredTensor) -> Option<Vec<impl PartialEq + 'a>> {
    let of_part = |part: &'a crate::Part| {
        let fragment = holder.fragment(part);
        let view = fragment.view.as_ref()?;
        let blob = &holder.rank_files[part.file].blobs[view.blob];
        Some((&part.origin, &fragment.shape, view.offset, &view.strides, blob.len, blob.crc?))
    };
    tensor.parts.iter().map(of_part).collect()
}

fn bytes(holder: &Checkpoint, tensor: &StoredTensor, first: u64, most: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; (tensor.numel() - first).min(most) as usize * tensor.dtype.size()];
    ElementReader::new(holder, tensor).and_then(|mut reader| reader.read(first, &mut bytes)).ok().map(|()| bytes)
}

fn values(tensor: &StoredTensor, bytes: &[u8]) -> Vec<f64> {
    let mut values = Vec::new();
    for_each_value(tensor.dtype, bytes, |value| values.push(value));
    values
}
