//! Tensors that lie in parts in several rank files. They are never gathered: each part is scanned in its own file, and
//! the statistics are merged.

use std::ops::Range;

use ckpt_audit_sdk::Stats;

use crate::{Checkpoint, StoredTensor};

/// A box of a tensor's elements, or a run of them in row-major order.
#[derive(Clone, Debug)]
pub struct Part {
    /// Its place in [`Checkpoint::rank_files`].
    pub file: usize,
    /// Its place among that file's tensors, which gives its shape.
    pub fragment: usize,
    /// Its first element: a coordinate for each dimension, or one index into the flattened tensor.
    pub(crate) origin: Vec<u64>,
}

impl Checkpoint {
    pub(crate) fn fragment(&self, part: &Part) -> &StoredTensor {
        &self.rank_files[part.file].tensors[part.fragment]
    }

    /// Whether a tensor is made of parts, none of which is lost.
    pub(crate) fn has_all_parts(&self, tensor: &StoredTensor) -> bool {
        let held = tensor.parts.iter().map(|part| self.fragment(part)).filter(|fragment| fragment.view.is_some());
        !self.rank_files.is_empty() && held.fold(0, |sum, held| held.numel().saturating_add(sum)) == tensor.numel()
    }

    /// The statistics of each tensor, from those of each rank file's fragments.
    pub fn join_stats(&self, of_fragments: &[Vec<Option<Stats>>]) -> Vec<Option<Stats>> {
        let join = |tensor: &StoredTensor| {
            let parts: Option<Vec<_>> = tensor.parts.iter().map(|p| of_fragments[p.file][p.fragment]).collect();
            parts.filter(|_| tensor.is_numeric() && self.has_all_parts(tensor)).map(|parts| merge(&parts))
        };
        self.tensors.iter().map(join).collect()
    }
}

fn merge(parts: &[Stats]) -> Stats {
    let mut whole = Stats::default();
    let sum = |pick: fn(&Stats) -> u64| parts.iter().map(pick).sum();
    (whole.finite, whole.nan, whole.zeros) = (sum(|p| p.finite), sum(|p| p.nan), sum(|p| p.zeros));
    (whole.pos_inf, whole.neg_inf) = (sum(|p| p.pos_inf), sum(|p| p.neg_inf));
    if whole.finite == 0 {
        [whole.min, whole.max, whole.mean, whole.rms] = [f64::NAN; 4];
        return whole;
    }
    (whole.min, whole.max) = (f64::INFINITY, f64::NEG_INFINITY);
    for part in parts.iter().filter(|part| part.finite > 0) {
        let share = part.finite as f64 / whole.finite as f64;
        (whole.min, whole.max) = (whole.min.min(part.min), whole.max.max(part.max));
        whole.mean += part.mean * share;
        // Squares of float64 values could overflow.
        whole.rms = whole.rms.hypot(part.rms * share.sqrt());
    }
    whole
}

/// How the elements of a part, in their own row-major order, lie among those of its tensor.
pub(crate) struct Placement<'a> {
    frame: &'a [u64],
    origin: &'a [u64],
    sizes: &'a [u64],
}

impl<'a> Placement<'a> {
    /// `flat` is the tensor's number of elements. Neither the tensor nor the fragment is empty.
    pub fn new(shape: &'a [u64], flat: &'a [u64; 1], part: &'a Part, fragment: &'a StoredTensor) -> Self {
        let frame = if part.origin.len() == shape.len() { shape } else { flat };
        Self { frame, origin: &part.origin, sizes: &fragment.shape }
    }

    /// The part's elements that lie in a range of the tensor's. They are adjacent, as both orders are row-major.
    pub fn within(&self, wanted: Range<u64>) -> Range<u64> {
        self.count_before(wanted.start)..self.count_before(wanted.end)
    }

    fn count_before(&self, mut index: u64) -> u64 {
        let (mut outer, mut inner) = (self.frame.iter().product::<u64>(), self.sizes.iter().product::<u64>());
        if index >= outer {
            return inner;
        }
        let mut count = 0;
        for ((whole, &origin), &size) in self.frame.iter().zip(self.origin).zip(self.sizes) {
            (outer, inner) = (outer / whole, inner / size);
            let coordinate = index / outer;
            count += coordinate.saturating_sub(origin).min(size) * inner;
            if !(origin..origin + size).contains(&coordinate) {
                break;
            }
            index %= outer;
        }
        count
    }

    /// The index in the tensor of one of the part's elements.
    pub fn index_of(&self, mut element: u64) -> u64 {
        let (mut index, mut stride) = (0, 1);
        for ((whole, origin), size) in self.frame.iter().zip(self.origin).zip(self.sizes).rev() {
            index += (origin + element % size) * stride;
            (element, stride) = (element / size, stride * whole);
        }
        index
    }

    /// The length of the runs in which the part's elements are adjacent in the tensor too.
    pub fn run(&self) -> u64 {
        let cut = self.frame.iter().zip(self.sizes).rposition(|(whole, size)| whole != size);
        self.sizes[cut.unwrap_or(0)..].iter().product()
    }
}
