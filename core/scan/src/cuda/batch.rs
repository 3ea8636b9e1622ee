//! Two buffers that take turns: one is filled with runs of any number of tensors while the device works on the other.

use ckpt_audit_compute::cuda::{DriverError, Gpu, Staging};
use ckpt_audit_sdk::Dtype;

use super::kernel::{TallyKernel, Tile};
use crate::tally::Tally;

/// Large enough that copying it takes several times as long as the calls that queue it.
const DATA_BYTES: usize = 4 << 20;
/// A multiple of 16, so that the tiles of one run share its alignment.
pub(super) const TILE_BYTES: usize = 32 << 10;
pub(super) const MOST_TILES: usize = 2048;
const TALLIES_AT: usize = DATA_BYTES + MOST_TILES * Tile::SIZE;
const STAGING_BYTES: usize = TALLIES_AT + MOST_TILES * Tile::TALLY_SIZE;

/// Runs of elements, each with the place in the caller's totals that it counts towards.
#[derive(Default)]
pub(super) struct Tiles {
    tiles: Vec<Tile>,
    totals: Vec<usize>,
}

impl Tiles {
    pub fn add(&mut self, offset: usize, len: usize, dtype: Dtype, total: usize) {
        for start in (0..len).step_by(TILE_BYTES) {
            self.tiles.push(Tile { offset: offset + start, len: (len - start).min(TILE_BYTES), dtype });
            self.totals.push(total);
        }
    }
}

struct Batch {
    staging: Staging,
    used: usize,
    tiles: Tiles,
}

/// A part of the batch that is being filled.
pub(super) struct Room<'a> {
    pub offset: usize,
    pub bytes: &'a mut [u8],
    pub tiles: &'a mut Tiles,
}

/// The first batch is being filled, and the second is on the device or empty.
pub(super) struct Batches([Batch; 2]);

impl Batches {
    pub fn new(gpu: &Gpu) -> Result<Self, DriverError> {
        // A stream each, so that the copy of one does not wait for the kernel of the other.
        let staging = || Staging::new(gpu.stream()?, STAGING_BYTES);
        Ok(Self([staging()?, staging()?].map(|staging| Batch { staging, used: 0, tiles: Tiles::default() })))
    }

    /// Room for `len` bytes, aligned to 16, and for `tiles` more tiles. Making it may add earlier work to `totals`.
    pub fn room(
        &mut self,
        (len, tiles): (usize, usize),
        kernel: &TallyKernel,
        totals: &mut [Tally],
    ) -> Result<Room<'_>, DriverError> {
        if self.0[0].used + len > DATA_BYTES || self.0[0].tiles.tiles.len() + tiles > MOST_TILES {
            self.turn(kernel, totals)?;
        }
        let Batch { staging, used, tiles } = &mut self.0[0];
        let offset = *used;
        *used = (offset + len).next_multiple_of(16);
        Ok(Room { offset, bytes: &mut staging.host()?[offset..][..len], tiles })
    }

    /// Adds to `totals` all that is left.
    pub fn finish(&mut self, kernel: &TallyKernel, totals: &mut [Tally]) -> Result<(), DriverError> {
        self.turn(kernel, totals)?;
        self.turn(kernel, totals)
    }

    /// Sends off the batch that was being filled, and empties the other. Tiles are merged in the order they came in.
    fn turn(&mut self, kernel: &TallyKernel, totals: &mut [Tally]) -> Result<(), DriverError> {
        let [filled, earlier] = &mut self.0;
        if !filled.tiles.tiles.is_empty() {
            kernel.queue(&mut filled.staging, (&filled.tiles.tiles, filled.used), TALLIES_AT)?;
        }
        let written = earlier.staging.host()?[TALLIES_AT..].as_chunks().0;
        for ((tile, total), written) in earlier.tiles.tiles.drain(..).zip(earlier.tiles.totals.drain(..)).zip(written) {
            totals[total].merge(&tile.tally(written));
        }
        earlier.used = 0;
        self.0.swap(0, 1);
        Ok(())
    }
}
