//! Scans a file's pieces on a GPU. Each of several threads reads into pinned memory of its own, so that reading,
//! copying and computing all overlap.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use ckpt_audit_compute::cuda::{DriverError, Gpu};
use ckpt_audit_formats::{Checkpoint, Fault};
use crc32fast::Hasher;

use super::batch::{Batches, MOST_TILES, Room, TILE_BYTES};
use super::kernel::{TallyKernel, Tile};
use super::self_test;
use crate::footprint::Footprint;
use crate::piece::{Pieces, Scanned, Windows};
use crate::plan::{Piece, Plan};
use crate::tally::Tally;
use crate::{WINDOW, portable};

/// Enough to fill a PCIe 5 link from the page cache. It bounds the memory, on the host and on the device.
const MOST_READERS: usize = 16;

pub(crate) struct Pipeline {
    gpu: Gpu,
    kernel: TallyKernel,
    /// Each reader's, made when first needed. Files take turns at the lock.
    batches: Mutex<Vec<Option<Batches>>>,
}

impl Pipeline {
    pub fn new(gpu: Gpu) -> Result<Self, String> {
        let kernel = TallyKernel::load(&gpu).map_err(|error| gpu.failed("load the scan's kernel", error))?;
        let failed = |error| gpu.failed("take the scan's self-test", error);
        let mut first = Batches::new(&gpu).map_err(failed)?;
        if let Some(difference) = self_test::difference(&kernel, &mut first).map_err(failed)? {
            return Err(format!("{gpu} failed its self-test: {difference}; {}", Gpu::OR_CPU));
        }
        let others = (1..rayon::current_num_threads().min(MOST_READERS)).map(|_| None);
        Ok(Self { gpu, kernel, batches: Mutex::new([Some(first)].into_iter().chain(others).collect()) })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn run(
        &self,
        checkpoint: &Checkpoint,
        plan: &Plan,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Vec<Result<Scanned, Fault>>, String> {
        let next_job = AtomicUsize::new(0);
        let read = |kept: &mut Option<Batches>| {
            // After an error the batches are dropped, as they hold work that nobody will collect.
            let mut batches = kept.take().map_or_else(|| Batches::new(&self.gpu), Ok)?;
            let mut reader = Reader::new(checkpoint, plan, &self.kernel, &mut batches);
            let jobs = std::iter::repeat_with(|| next_job.fetch_add(1, Ordering::Relaxed));
            let results = reader.scan(jobs.take_while(|&job| job < plan.jobs.len()), progress)?;
            *kept = Some(batches);
            Ok(results)
        };
        let read = &|kept: &mut Option<Batches>| {
            read(kept).inspect_err(|_: &DriverError| next_job.store(plan.jobs.len(), Ordering::Relaxed))
        };

        // Not rayon's threads: one that waited for them with the lock held could be handed another file.
        let mut batches = self.batches.lock().unwrap_or_else(PoisonError::into_inner);
        let results: Result<Vec<_>, _> = std::thread::scope(|scope| {
            let mut readers = batches.iter_mut().take(plan.jobs.len());
            let own = readers.next();
            let others: Vec<_> = readers.map(|kept| scope.spawn(move || read(kept))).collect();
            let joined =
                others.into_iter().map(|other| other.join().unwrap_or_else(|it| std::panic::resume_unwind(it)));
            own.map(read).into_iter().chain(joined).collect()
        });
        let failed = |error| self.gpu.failed(&format!("scan {}", checkpoint.path.display()), error);
        let mut results: Vec<_> = results.map_err(failed)?.into_iter().flatten().collect();
        // The sort is stable, so a job's pieces stay in order.
        results.sort_by_key(|(job, _)| *job);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}

/// Why a piece was not read to its end.
enum Stop {
    File(Fault),
    Device(DriverError),
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::File(fault)
    }
}

impl From<DriverError> for Stop {
    fn from(error: DriverError) -> Self {
        Self::Device(error)
    }
}

/// A piece's result, with its job.
type Numbered = (usize, Result<Scanned, Fault>);

struct Reader<'a> {
    checkpoint: &'a Checkpoint,
    plan: &'a Plan,
    kernel: &'a TallyKernel,
    batches: &'a mut Batches,
    /// One for each footprint of each piece so far. They are complete only once the batches are finished.
    totals: Vec<Tally>,
    window: Vec<u8>,
    gathered: Vec<u8>,
}

impl<'a> Reader<'a> {
    fn new(checkpoint: &'a Checkpoint, plan: &'a Plan, kernel: &'a TallyKernel, batches: &'a mut Batches) -> Self {
        Self { checkpoint, plan, kernel, batches, totals: Vec::new(), window: Vec::new(), gathered: Vec::new() }
    }

    fn scan(
        &mut self,
        jobs: impl Iterator<Item = usize>,
        progress: &dyn Fn(u64),
    ) -> Result<Vec<Numbered>, DriverError> {
        let mut read = Vec::new();
        for job in jobs {
            let mut pieces = Pieces::new(self.checkpoint, &self.plan.jobs[job]);
            for piece in &self.plan.jobs[job] {
                let totals = self.totals.len()..self.totals.len() + piece.footprints.len();
                self.totals.resize(totals.end, Tally::default());
                match self.read_piece(&mut pieces, piece, totals.clone(), progress) {
                    Ok(checksum) => read.push((job, Ok((checksum, totals)))),
                    Err(Stop::File(fault)) => read.push((job, Err(fault))),
                    Err(Stop::Device(error)) => return Err(error),
                }
            }
        }
        self.batches.finish(self.kernel, &mut self.totals)?;
        let scanned = |(checksum, totals): (_, Range<usize>)| Scanned { checksum, parts: self.totals[totals].to_vec() };
        Ok(read.into_iter().map(|(job, result)| (job, result.map(scanned))).collect())
    }

    fn read_piece(
        &mut self,
        pieces: &mut Pieces,
        piece: &Piece,
        totals: Range<usize>,
        progress: &dyn Fn(u64),
    ) -> Result<Option<Hasher>, Stop> {
        let plan = self.plan;
        let footprints: Vec<_> =
            piece.footprints.iter().map(|&footprint| &plan.footprints[footprint]).zip(totals).collect();
        let most_tiles = footprints.len() * WINDOW.div_ceil(TILE_BYTES);
        let is_direct = (1..=MOST_TILES).contains(&most_tiles)
            && footprints.iter().all(|(footprint, _)| footprint.is_one_run() && Tile::takes(footprint.dtype));
        let mut windows = pieces.open(piece)?;
        while let Some(len) = windows.next_len() {
            match is_direct {
                true => self.read_direct(&mut windows, (len, most_tiles), &footprints),
                false => self.read_and_pick(&mut windows, len, &footprints),
            }?;
            progress(len as u64);
        }
        Ok(windows.checksum)
    }

    /// Reads a window straight into pinned memory, and points the kernel at the runs in it.
    fn read_direct(
        &mut self,
        windows: &mut Windows,
        size: (usize, usize),
        footprints: &[(&Footprint, usize)],
    ) -> Result<(), Stop> {
        let Room { offset, bytes, tiles } = self.batches.room(size, self.kernel, &mut self.totals)?;
        let start = windows.read(bytes)?;
        for &(footprint, total) in footprints {
            footprint.visit(start, bytes, &mut self.gathered, &mut |run| {
                tiles.add(offset + (run.as_ptr().addr() - bytes.as_ptr().addr()), run.len(), footprint.dtype, total);
            });
        }
        Ok(())
    }

    /// Reads a window to the side, and copies out what strided, byte-swapped or very many views take from it.
    fn read_and_pick(
        &mut self,
        windows: &mut Windows,
        len: usize,
        footprints: &[(&Footprint, usize)],
    ) -> Result<(), Stop> {
        let Self { kernel, batches, totals, window, gathered, .. } = self;
        window.resize(len, 0);
        let start = windows.read(window)?;
        let mut outcome = Ok(());
        for &(footprint, total) in footprints {
            let dtype = footprint.dtype;
            let mut send = |run: &[u8]| -> Result<(), DriverError> {
                if !Tile::takes(dtype) {
                    totals[total].merge(&portable::tally(dtype, run));
                    return Ok(());
                }
                for part in run.chunks(TILE_BYTES) {
                    let Room { offset, bytes, tiles } = batches.room((part.len(), 1), kernel, totals)?;
                    bytes.copy_from_slice(part);
                    tiles.add(offset, part.len(), dtype, total);
                }
                Ok(())
            };
            footprint.visit(start, window, gathered, &mut |run| outcome = outcome.and_then(|()| send(run)));
        }
        Ok(outcome?)
    }
}
