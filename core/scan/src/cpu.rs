//! Scans a file's pieces on all cores.

use ckpt_audit_formats::{Checkpoint, Fault};
use rayon::prelude::*;

use crate::piece::{Pieces, Scanned};
use crate::plan::{Piece, Plan};
use crate::tally::Tally;
use crate::{Kernel, WINDOW};

const PAGE: usize = 4096;

pub(crate) fn run(
    checkpoint: &Checkpoint,
    plan: &Plan,
    kernel: Kernel,
    progress: &(dyn Fn(u64) + Sync),
) -> Vec<Result<Scanned, Fault>> {
    let run_job = |job: &Vec<Piece>| {
        let mut worker = Worker::new(checkpoint, plan, kernel, job);
        job.iter().map(|piece| worker.scan(piece, progress)).collect::<Vec<_>>()
    };
    let results: Vec<_> = plan.jobs.par_iter().with_max_len(1).map(run_job).collect();
    results.into_iter().flatten().collect()
}

struct Worker<'a> {
    pieces: Pieces<'a>,
    plan: &'a Plan,
    kernel: Kernel,
    buffer: Vec<u8>,
    gathered: Vec<u8>,
}

impl<'a> Worker<'a> {
    fn new(checkpoint: &'a Checkpoint, plan: &'a Plan, kernel: Kernel, job: &[Piece]) -> Self {
        let longest = job.iter().map(|piece| piece.bytes.end - piece.bytes.start).max().unwrap_or(0);
        let buffer = vec![0; longest.min(WINDOW as u64) as usize + PAGE];
        Self { pieces: Pieces::new(checkpoint, job), plan, kernel, buffer, gathered: Vec::new() }
    }

    fn scan(&mut self, piece: &Piece, progress: &(dyn Fn(u64) + Sync)) -> Result<Scanned, Fault> {
        let mut windows = self.pieces.open(piece)?;
        let mut parts = vec![Tally::default(); piece.footprints.len()];
        let aligned = self.buffer.as_ptr().addr().wrapping_neg() % PAGE;
        while let Some(len) = windows.next_len() {
            let window = &mut self.buffer[aligned..][..len];
            let start = windows.read(window)?;
            for (&footprint, tally) in piece.footprints.iter().zip(&mut parts) {
                let footprint = &self.plan.footprints[footprint];
                footprint.visit(start, window, &mut self.gathered, &mut |run| {
                    self.kernel.tally(footprint.dtype, run, tally)
                });
            }
            progress(len as u64);
        }
        Ok(Scanned { checksum: windows.checksum, parts })
    }
}
