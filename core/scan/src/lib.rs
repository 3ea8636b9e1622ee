//! Every statistic of every tensor, and the zip checksums, from one read of each byte.
//!
//! The work is cut into jobs by the files' layout alone, and their results are merged in order. The statistics
//! therefore do not depend on the number of threads.

#![deny(unsafe_code)]

mod footprint;
mod plan;
mod portable;
#[allow(unsafe_code)]
mod simd;
mod tally;
mod widen;

pub use simd::Kernel;
pub use widen::widen;

use ckpt_audit_formats::{BlobReader, Checkpoint, Fault, OpenFile};
use ckpt_audit_sdk::{Observation, Observed, Stats};
use crc32fast::Hasher;
use rayon::prelude::*;

use plan::{Piece, Plan};
use tally::Tally;

/// Small enough to stay in a core's cache between the read, the checksum and the statistics.
const WINDOW: usize = 256 << 10;
const PAGE: usize = 4096;

/// How many bytes [`scan`] will read from a file.
pub fn workload(checkpoint: &Checkpoint) -> u64 {
    checkpoint.blobs.iter().map(|blob| blob.len).sum()
}

/// Gives each file's statistics in the order of its tensors, and adds to its observations what went wrong.
/// `progress` is told how many more bytes are done.
pub fn scan(
    checkpoints: &mut [Checkpoint],
    kernel: Kernel,
    progress: &(dyn Fn(u64) + Sync),
) -> Vec<Vec<Option<Stats>>> {
    checkpoints.par_iter_mut().map(|checkpoint| scan_file(checkpoint, kernel, progress)).collect()
}

fn scan_file(checkpoint: &mut Checkpoint, kernel: Kernel, progress: &(dyn Fn(u64) + Sync)) -> Vec<Option<Stats>> {
    let plan = Plan::new(checkpoint);
    let run_job = |job: &Vec<Piece>| {
        let mut worker = Worker::new(checkpoint, &plan, kernel, job);
        job.iter().map(|piece| worker.scan(piece, progress)).collect::<Vec<_>>()
    };
    let results: Vec<_> = plan.jobs.par_iter().with_max_len(1).map(run_job).collect();

    let mut tallies = vec![Some(Tally::default()); plan.footprints.len()];
    let mut checksums: Vec<_> = checkpoint.blobs.iter().map(|blob| blob.crc.map(|_| Hasher::new())).collect();
    let mut first_fault = None;
    for (piece, result) in plan.jobs.iter().flatten().zip(results.into_iter().flatten()) {
        match result {
            Ok(Scanned { checksum, parts }) => {
                if let (Some(whole), Some(part)) = (&mut checksums[piece.blob], checksum) {
                    if piece.bytes.start == 0 { *whole = part } else { whole.combine(&part) }
                }
                for (&footprint, part) in piece.footprints.iter().zip(&parts) {
                    tallies[footprint].iter_mut().for_each(|whole| whole.merge(part));
                }
            }
            Err(fault) => {
                checksums[piece.blob] = None;
                piece.footprints.iter().for_each(|&footprint| tallies[footprint] = None);
                first_fault.get_or_insert(fault);
            }
        }
    }

    // Values read from a file that was being rewritten describe neither its old nor its new contents.
    if let Some(Err(changed)) = (!plan.jobs.is_empty()).then(|| checkpoint.reopen()) {
        checkpoint.observe(Fault::from(changed));
        return vec![None; checkpoint.tensors.len()];
    }
    checkpoint.observations.extend(first_fault.map(Into::into));
    observe_checksums(checkpoint, checksums);
    let stats_of = |footprint: usize| Some(tallies[footprint]?.finish(plan.footprints[footprint].repeats));
    plan.footprint_of_tensor.iter().map(|footprint| footprint.and_then(stats_of)).collect()
}

fn observe_checksums(checkpoint: &mut Checkpoint, checksums: Vec<Option<Hasher>>) {
    let mut failures: Vec<Option<Observation>> = vec![None; checkpoint.blobs.len()];
    for ((blob, checksum), failure) in checkpoint.blobs.iter().zip(checksums).zip(&mut failures) {
        if let Some((stored, computed)) = blob.crc.zip(checksum.map(Hasher::finalize)).filter(|(a, b)| a != b) {
            let seen = failure.insert(Observation::default());
            (seen.kind, seen.subject) = (Observed::BadChecksum, blob.name.clone());
            seen.detail = format!("the CRC of {} is {computed:08x}, but {stored:08x} was saved", blob.name);
        }
    }
    for (index, tensor) in checkpoint.tensors.iter().enumerate() {
        if let Some(seen) = tensor.view.as_ref().and_then(|view| failures[view.blob].as_mut()) {
            seen.tensors.push(index);
        }
    }
    checkpoint.observations.extend(failures.into_iter().flatten());
}

struct Scanned {
    checksum: Option<Hasher>,
    /// One for each of the piece's footprints.
    parts: Vec<Tally>,
}

struct Worker<'a> {
    checkpoint: &'a Checkpoint,
    plan: &'a Plan,
    kernel: Kernel,
    file: Option<OpenFile>,
    buffer: Vec<u8>,
    gathered: Vec<u8>,
}

impl<'a> Worker<'a> {
    fn new(checkpoint: &'a Checkpoint, plan: &'a Plan, kernel: Kernel, job: &[Piece]) -> Self {
        let longest = job.iter().map(|piece| piece.bytes.end - piece.bytes.start).max().unwrap_or(0);
        let buffer = vec![0; longest.min(WINDOW as u64) as usize + PAGE];
        Self { checkpoint, plan, kernel, file: None, buffer, gathered: Vec::new() }
    }

    fn scan(&mut self, piece: &Piece, progress: &(dyn Fn(u64) + Sync)) -> Result<Scanned, Fault> {
        let file = match &mut self.file {
            Some(file) => file,
            unopened => unopened.insert(self.checkpoint.reopen()?),
        };
        let blob = &self.checkpoint.blobs[piece.blob];
        let mut reader = BlobReader::new(file, blob);
        let mut checksum = blob.crc.map(|_| Hasher::new());
        let mut parts = vec![Tally::default(); piece.footprints.len()];
        let aligned = self.buffer.as_ptr().addr().wrapping_neg() % PAGE;
        for start in piece.bytes.clone().step_by(WINDOW) {
            let window = &mut self.buffer[aligned..][..(piece.bytes.end - start).min(WINDOW as u64) as usize];
            reader.read_at(start, window)?;
            checksum.iter_mut().for_each(|checksum| checksum.update(window));
            for (&footprint, tally) in piece.footprints.iter().zip(&mut parts) {
                let footprint = &self.plan.footprints[footprint];
                footprint.visit(start, window, &mut self.gathered, &mut |run| {
                    self.kernel.tally(footprint.dtype, run, tally)
                });
            }
            progress(window.len() as u64);
        }
        Ok(Scanned { checksum, parts })
    }
}
