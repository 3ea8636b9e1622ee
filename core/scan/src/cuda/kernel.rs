//! The host's side of `tally.cu`.

use std::ffi::c_void;

use ckpt_audit_compute::cuda::{DriverError, Gpu, Grid, Kernel, Module, Staging};
use ckpt_audit_formats::byte_value;
use ckpt_audit_sdk::Dtype;

use crate::tally::Tally;

const PTX: &str = include_str!("tally.ptx");
/// The kernel is compiled for this many threads a block.
const THREADS: usize = 128;
const TILES_A_BLOCK: usize = THREADS / 32;

/// A run of elements that one warp takes.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    /// In bytes from the start of the buffer.
    pub offset: usize,
    pub len: usize,
    pub dtype: Dtype,
}

impl Tile {
    /// The sizes of the kernel's `Tile` and `TileTally`.
    pub const SIZE: usize = 12;
    pub const TALLY_SIZE: usize = 56;

    /// Whether the kernel knows this dtype: every float, and all else that is one byte wide.
    pub fn takes(dtype: Dtype) -> bool {
        dtype.is_float() || dtype.size() == 1
    }

    fn count(self) -> usize {
        self.len / self.dtype.size()
    }

    fn encode(self) -> [[u8; 4]; 3] {
        [self.offset as u32, self.count() as u32, self.dtype as u32].map(u32::to_le_bytes)
    }

    /// Reads what the kernel wrote for this tile.
    pub fn tally(self, written: &[u8; Self::TALLY_SIZE]) -> Tally {
        let [nan, pos_inf, neg_inf, zeros] =
            std::array::from_fn(|at| u64::from(u32::from_le_bytes(written.as_chunks().0[at])));
        let [min, max, unit, sum, squares] =
            std::array::from_fn(|at| f64::from_le_bytes(written.as_chunks().0[2 + at]));
        let finite = (self.count() as u64).saturating_sub(nan + pos_inf + neg_inf);
        Tally { finite, nan, pos_inf, neg_inf, zeros, scattered: 0, min, max, unit, sum, squares }
    }
}

pub(super) struct TallyKernel {
    kernel: Kernel,
    byte_values: Staging,
}

impl TallyKernel {
    pub fn load(gpu: &Gpu) -> Result<Self, DriverError> {
        let dtypes = Dtype::ALL.iter().map(|&dtype| dtype as usize + 1).max().unwrap_or(0);
        let len = dtypes * 256 * size_of::<f32>();
        let mut byte_values = Staging::new(gpu.stream()?, len)?;
        let table = byte_values.host_floats()?;
        for &dtype in Dtype::ALL {
            (0..=u8::MAX).zip(&mut table[dtype as usize * 256..]).for_each(|(byte, value)| {
                *value = byte_value(dtype, byte) as f32;
            });
        }
        byte_values.upload(len)?;
        // Other streams will read it.
        byte_values.stream().synchronize()?;
        Ok(Self { kernel: Module::load(gpu, PTX)?.kernel("tally_tiles")?, byte_values })
    }

    /// Queues the work on `tiles`, which lie in the first `used` bytes of `staging`: the copy of those bytes and of the
    /// list, the kernel, and the copy back of a tally for each tile, to `tallies_at`.
    pub fn queue(
        &self,
        staging: &mut Staging,
        (tiles, used): (&[Tile], usize),
        tallies_at: usize,
    ) -> Result<(), DriverError> {
        let list = used.next_multiple_of(4)..used.next_multiple_of(4) + tiles.len() * Tile::SIZE;
        let tallies = tallies_at..tallies_at + tiles.len() * Tile::TALLY_SIZE;
        let host = staging.host()?;
        assert!(list.end <= tallies.start && tallies.start.is_multiple_of(8) && tallies.end <= host.len());
        for (tile, place) in tiles.iter().zip(host[list.clone()].chunks_mut(Tile::SIZE)) {
            assert!(Tile::takes(tile.dtype) && tile.offset.is_multiple_of(tile.dtype.size()));
            assert!(tile.offset + tile.len <= used);
            place.copy_from_slice(tile.encode().as_flattened());
        }
        staging.upload(list.end)?;

        let [mut data, mut list, mut out] = [0, list.start, tallies_at].map(|at| staging.address() + at as u64);
        let (mut count, mut byte_values) = (tiles.len() as u32, self.byte_values.address());
        let grid = Grid { blocks: tiles.len().div_ceil(TILES_A_BLOCK), threads: THREADS };
        let mut arguments: [*mut c_void; 5] = [
            (&raw mut data).cast(),
            (&raw mut list).cast(),
            (&raw mut count).cast(),
            (&raw mut byte_values).cast(),
            (&raw mut out).cast(),
        ];
        // SAFETY: the arguments are the kernel's, and the assertions keep it inside `staging`.
        unsafe { self.kernel.launch(staging.stream(), grid, &mut arguments) }?;
        staging.download(tallies)?;
        staging.fence().map(drop)
    }
}
