//! Cuts a file into jobs of about one size.

use std::ops::Range;

use ckpt_audit_formats::{Blob, Checkpoint};
use indexmap::IndexSet;

use crate::footprint::Footprint;

/// A multiple of the window, and so of every element's size.
const JOB_BYTES: u64 = 8 << 20;
/// What one more read costs, in bytes' worth of time.
const PIECE_OVERHEAD: u64 = 8 << 10;

/// A range of one blob, with the footprints that reach into it.
pub(crate) struct Piece {
    pub blob: usize,
    /// Among its blob's.
    pub number: u64,
    pub bytes: Range<u64>,
    pub footprints: Vec<usize>,
}

pub(crate) struct Plan {
    /// Tied and transposed tensors share one.
    pub footprints: IndexSet<Footprint>,
    pub footprint_of_tensor: Vec<Option<usize>>,
    /// A blob's pieces are in order.
    pub jobs: Vec<Vec<Piece>>,
}

impl Plan {
    /// Its jobs are of the pieces that begin in a `share` of the file's blobs, laid end to end.
    pub fn new(checkpoint: &Checkpoint, share: Range<u64>) -> Self {
        let (mut pieces, mut before) = (Vec::new(), 0);
        // For each blob: the numbers of its pieces here, and where in `pieces` they begin.
        let mut taken = Vec::with_capacity(checkpoint.blobs.len());
        for (blob, stored) in checkpoint.blobs.iter().enumerate() {
            let len = piece_len(stored);
            let [first, end] =
                [share.start, share.end].map(|at| at.saturating_sub(before).min(stored.len).div_ceil(len));
            taken.push((first..end, pieces.len()));
            let bytes = |number: u64| number * len..(number + 1).saturating_mul(len).min(stored.len);
            pieces.extend((first..end).map(|number| Piece {
                blob,
                number,
                bytes: bytes(number),
                footprints: Vec::new(),
            }));
            before += stored.len;
        }

        let mut footprints = IndexSet::with_capacity(checkpoint.tensors.len());
        let mut place = |footprint: Footprint| {
            let (spanned, (here, first)) = (Self::pieces_of(&footprint, checkpoint), &taken[footprint.view.blob]);
            let (index, is_new) = footprints.insert_full(footprint);
            for number in (spanned.start.max(here.start)..spanned.end.min(here.end)).filter(|_| is_new) {
                pieces[first + (number - here.start) as usize].footprints.push(index);
            }
            index
        };
        let footprint_of_tensor =
            checkpoint.tensors.iter().map(|tensor| Footprint::of(tensor).map(&mut place)).collect();

        let mut jobs: Vec<Vec<Piece>> = Vec::new();
        let mut load = JOB_BYTES;
        for piece in pieces {
            if load >= JOB_BYTES {
                jobs.push(Vec::new());
                load = 0;
            }
            load += piece.bytes.end - piece.bytes.start + PIECE_OVERHEAD;
            let last = jobs.len() - 1;
            jobs[last].push(piece);
        }
        Self { footprints, footprint_of_tensor, jobs }
    }

    /// The numbers of the pieces that a footprint reaches into.
    pub fn pieces_of(footprint: &Footprint, checkpoint: &Checkpoint) -> Range<u64> {
        let (bytes, len) = (footprint.bytes(), piece_len(&checkpoint.blobs[footprint.view.blob]));
        if bytes.is_empty() { 0..0 } else { bytes.start / len..bytes.end.div_ceil(len) }
    }
}

fn piece_len(blob: &Blob) -> u64 {
    if blob.is_seekable() { JOB_BYTES } else { u64::MAX }
}
