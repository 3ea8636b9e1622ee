//! Every statistic of every tensor, and the zip checksums, from one read of each byte.
//!
//! The work is cut into jobs by the files' layout alone, and their results are merged in order. The statistics
//! therefore do not depend on the number of threads.

#![deny(unsafe_code)]

mod cpu;
mod cuda;
mod footprint;
mod piece;
mod plan;
mod portable;
mod scanner;
#[allow(unsafe_code)]
mod simd;
mod tally;

pub use cuda::Feed;
pub use scanner::Scanner;
pub use simd::Kernel;

use std::collections::BTreeMap;

use ckpt_audit_formats::{Checkpoint, Fault};
use ckpt_audit_sdk::{Observation, Observed, Stats};
use ckpt_audit_store as store;
use crc32fast::Hasher;
use rayon::prelude::*;

use piece::Scanned;
use plan::Plan;
use tally::Tally;

/// Small enough to stay in a core's cache between the read, the checksum and the statistics.
const WINDOW: usize = 256 << 10;

/// How many bytes [`scan`] will read from a file.
pub fn workload(checkpoint: &Checkpoint) -> u64 {
    checkpoint.blobs.iter().map(|blob| blob.len).sum()
}

/// Gives each file's statistics in the order of its tensors, and adds to its observations what went wrong.
/// `progress` is told how many more bytes are done. An error means that the device failed.
pub fn scan(
    checkpoints: &mut [Checkpoint],
    scanner: &Scanner,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Vec<Vec<Option<Stats>>>, String> {
    store::with_readers(|| checkpoints.par_iter_mut().map(|file| scan_file(file, scanner, progress)).collect())
}

fn scan_file(
    checkpoint: &mut Checkpoint,
    scanner: &Scanner,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Vec<Option<Stats>>, String> {
    let plan = Plan::new(checkpoint);
    let results = scanner.run(checkpoint, &plan, progress)?;

    let mut tallies = vec![Some(Tally::default()); plan.footprints.len()];
    let mut checksums: Vec<_> = checkpoint.blobs.iter().map(|blob| blob.crc.map(|_| Hasher::new())).collect();
    let mut first_fault = None;
    for (piece, result) in plan.jobs.iter().flatten().zip(results) {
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
    if let Some(Err(changed)) = (!plan.jobs.is_empty()).then(|| checkpoint.reopen()?.ask_if_changed()) {
        checkpoint.observe(Fault::from(changed));
        return Ok(vec![None; checkpoint.tensors.len()]);
    }
    checkpoint.observations.extend(first_fault.map(Into::into));
    observe_checksums(checkpoint, checksums);
    let stats_of = |footprint: usize| Some(tallies[footprint]?.finish(plan.footprints[footprint].repeats));
    Ok(plan.footprint_of_tensor.iter().map(|footprint| footprint.and_then(stats_of)).collect())
}

fn observe_checksums(checkpoint: &mut Checkpoint, checksums: Vec<Option<Hasher>>) {
    let mut failures = BTreeMap::new();
    for (index, (blob, checksum)) in checkpoint.blobs.iter().zip(checksums).enumerate() {
        if let Some((stored, computed)) = blob.crc.zip(checksum.map(Hasher::finalize)).filter(|(a, b)| a != b) {
            let seen: &mut Observation = failures.entry(index).or_default();
            (seen.kind, seen.subject) = (Observed::BadChecksum, blob.name.clone());
            seen.detail = format!("the CRC of {} is {computed:08x}, but {stored:08x} was saved", blob.name);
        }
    }
    for (index, tensor) in checkpoint.tensors.iter().enumerate() {
        if let Some(seen) = tensor.view.as_ref().and_then(|view| failures.get_mut(&view.blob)) {
            seen.tensors.push(index);
        }
    }
    checkpoint.observations.extend(failures.into_values());
}
