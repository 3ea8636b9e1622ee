//! Every statistic of every tensor, and the zip checksums, from one read of each byte.
//!
//! The work is cut into pieces by the files' layout alone, and their results are merged in one order. The statistics
//! therefore do not depend on the number of threads or of machines.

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
mod subtotals;
mod sums;
mod tally;

pub use cuda::Feed;
pub use scanner::Scanner;
pub use simd::Kernel;
pub use sums::Sums;

use std::borrow::BorrowMut;
use std::ops::Range;

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_sdk::Stats;
use ckpt_audit_store as store;
use rayon::prelude::*;

use plan::Plan;

/// Small enough to stay in a core's cache between the read, the checksum and the statistics.
const WINDOW: usize = 256 << 10;

/// How many bytes [`scan`] will read from a file.
pub fn workload(checkpoint: &Checkpoint) -> u64 {
    checkpoint.blobs.iter().map(|blob| blob.len).sum()
}

/// Gives each file's statistics in the order of its tensors, and adds to its observations what went wrong.
/// `progress` is told how many more bytes are done. An error means that the device failed.
pub fn scan(
    checkpoints: &mut [impl BorrowMut<Checkpoint> + Send],
    scanner: &Scanner,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Vec<Vec<Option<Stats>>>, String> {
    let scan_file = |file: &mut Checkpoint| {
        let plan = Plan::new(file, 0..u64::MAX);
        Ok(read(file, &plan, scanner, progress)?.finish_with(&plan, file))
    };
    let bytes = checkpoints.iter().map(|file| workload(file.borrow())).sum();
    store::with_readers_of(bytes, || checkpoints.par_iter_mut().map(|file| scan_file(file.borrow_mut())).collect())
}

/// Reads the pieces that begin in a `share` of the files' [`workload`]s, laid end to end. A file with none gives `None`.
pub fn scan_share(
    checkpoints: &[&Checkpoint],
    share: Range<u64>,
    scanner: &Scanner,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<Vec<Option<Sums>>, String> {
    let starts = checkpoints.iter().scan(0, |next, file| Some(std::mem::replace(next, *next + workload(file))));
    let scan_file = |(file, start): (&&Checkpoint, u64)| {
        let plan = Plan::new(file, share.start.saturating_sub(start)..share.end.saturating_sub(start));
        (!plan.jobs.is_empty()).then(|| read(file, &plan, scanner, progress)).transpose()
    };
    store::with_readers_of(share.end - share.start, || {
        checkpoints.par_iter().zip(Vec::from_iter(starts)).map(scan_file).collect()
    })
}

fn read(file: &Checkpoint, plan: &Plan, scanner: &Scanner, progress: &(dyn Fn(u64) + Sync)) -> Result<Sums, String> {
    let mut sums = Sums::default();
    plan.jobs.iter().flatten().zip(scanner.run(file, plan, progress)?).for_each(|(piece, it)| sums.add(piece, it));
    match (!plan.jobs.is_empty()).then(|| file.reopen()?.ask_if_changed()) {
        Some(Err(changed)) => Ok(Sums::void(changed.into())),
        _ => Ok(sums),
    }
}
