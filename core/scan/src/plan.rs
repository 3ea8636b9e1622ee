//! Cuts a file into jobs of about one size.

use std::ops::Range;

use ckpt_audit_formats::Checkpoint;
use indexmap::IndexSet;

use crate::footprint::Footprint;

/// A multiple of the window, and so of every element's size.
const JOB_BYTES: u64 = 8 << 20;
/// What one more read costs, in bytes' worth of time.
const PIECE_OVERHEAD: u64 = 8 << 10;

/// A range of one blob, with the footprints that reach into it.
pub(crate) struct Piece {
    pub blob: usize,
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
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let piece_len = |blob: usize| if checkpoint.blobs[blob].is_seekable() { JOB_BYTES } else { u64::MAX };
        let mut pieces = Vec::with_capacity(checkpoint.blobs.len());
        let mut first_piece = Vec::new();
        for (blob, stored) in checkpoint.blobs.iter().enumerate() {
            first_piece.push(pieces.len());
            let starts = (0..stored.len.div_ceil(piece_len(blob))).map(|piece| piece * piece_len(blob));
            let ranges = starts.map(|start| start..start.saturating_add(piece_len(blob)).min(stored.len));
            pieces.extend(ranges.map(|bytes| Piece { blob, bytes, footprints: Vec::new() }));
        }

        let mut footprints = IndexSet::with_capacity(checkpoint.tensors.len());
        let mut place = |footprint: Footprint| {
            let (blob, bytes) = (footprint.view.blob, footprint.bytes());
            let (index, is_new) = footprints.insert_full(footprint);
            if is_new && !bytes.is_empty() {
                for piece in bytes.start / piece_len(blob)..bytes.end.div_ceil(piece_len(blob)) {
                    pieces[first_piece[blob] + piece as usize].footprints.push(index);
                }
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
}
