//! Which elements of a blob a tensor covers. Statistics ignore their order, so a view is scanned in the order of
//! its storage, as the windows go by.

use std::ops::Range;

use ckpt_audit_formats::{StoredTensor, View};
use ckpt_audit_sdk::Dtype;

use crate::WINDOW;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Footprint {
    pub dtype: Dtype,
    /// Its strides descend, none is 0, and no two dimensions could be one.
    pub view: View,
    shape: Vec<u64>,
    /// How often the tensor holds each element: more than once if expanded, and never if empty.
    pub repeats: u64,
}

impl Footprint {
    pub fn of(tensor: &StoredTensor) -> Option<Self> {
        let stored = tensor.view.as_ref().filter(|_| tensor.is_numeric())?;
        let mut dims: Vec<_> = stored.strides.iter().copied().zip(tensor.shape.iter().copied()).collect();
        dims.sort_unstable();
        let mut repeats = u64::from(tensor.numel() > 0);
        let mut merged: Vec<(u64, u64)> = Vec::new();
        for (stride, size) in dims.into_iter().filter(|&(_, size)| size > 1 && tensor.numel() > 0) {
            match merged.last_mut() {
                _ if stride == 0 => repeats *= size,
                Some((inner_stride, inner_size)) if *inner_stride * *inner_size == stride => *inner_size *= size,
                _ => merged.push((stride, size)),
            }
        }
        if merged.is_empty() {
            merged.push((1, repeats.min(1)));
        }
        let (strides, shape) = merged.into_iter().rev().unzip();
        let offset = if repeats == 0 { 0 } else { stored.offset };
        Some(Self { dtype: tensor.dtype, view: View { offset, strides, ..*stored }, shape, repeats })
    }

    /// From its first byte to its last.
    pub fn bytes(&self) -> Range<u64> {
        let size = self.dtype.size() as u64;
        self.view.offset * size..(self.view.offset + self.view.span(&self.shape).unwrap_or(0)) * size
    }

    /// Whether `visit` gives at most one run a window, and that a part of the window itself.
    pub fn is_one_run(&self) -> bool {
        self.view.strides == [1] && !self.view.big_endian
    }

    /// Gives `sink` the elements that lie in `window`, which begins `start` bytes into the blob.
    pub fn visit(&self, start: u64, window: &[u8], gathered: &mut Vec<u8>, sink: &mut dyn FnMut(&[u8])) {
        let size = self.dtype.size();
        let elements = start / size as u64..(start + window.len() as u64) / size as u64;
        let mut flush = |gathered: &mut Vec<u8>| {
            self.view.to_little_endian(self.dtype, gathered);
            sink(gathered);
            gathered.clear();
        };
        let slice = |run: Range<u64>| {
            &window[(run.start - elements.start) as usize * size..(run.end - elements.start) as usize * size]
        };
        if self.is_one_run() {
            return self.runs(0, self.view.offset, &elements, &mut |run| sink(slice(run)));
        }
        self.runs(0, self.view.offset, &elements, &mut |run| {
            match *slice(run) {
                // The scales among GGUF's codes come one at a time, and a call to copy each would take longest.
                [low, high] => gathered.extend_from_slice(&[low, high]),
                ref run => gathered.extend_from_slice(run),
            }
            if gathered.len() >= WINDOW {
                flush(gathered);
            }
        });
        flush(gathered);
    }

    /// Calls `each` with the runs of adjacent elements inside `wanted`, for the dimensions from `dim` on.
    fn runs(&self, dim: usize, base: u64, wanted: &Range<u64>, each: &mut impl FnMut(Range<u64>)) {
        let (size, stride) = (self.shape[dim], self.view.strides[dim]);
        let reach: u64 =
            self.shape.iter().zip(&self.view.strides).skip(dim + 1).map(|(n, stride)| (n - 1) * stride).sum();
        let first = wanted.start.saturating_sub(base + reach).div_ceil(stride);
        let end = wanted.end.saturating_sub(base).div_ceil(stride).min(size);
        let places = (first..end).map(|index| base + index * stride);
        match (dim + 1 == self.shape.len(), stride) {
            (true, 1) if first < end => each(base + first..base + end),
            (true, _) => places.for_each(|place| each(place..place + 1)),
            (false, _) => places.for_each(|place| self.runs(dim + 1, place, wanted, each)),
        }
    }
}
