//! The host's side of `tally.cu`.

use std::ffi::c_void;

use ckpt_audit_sdk::Dtype;
use cudarc::driver::{DriverError, result, sys};

use super::Gpu;
use super::staging::Staging;
use crate::tally::Tally;
use crate::widen::byte_value;

const PTX: &str = concat!(include_str!("tally.ptx"), "\0");
/// The kernel is compiled for this many threads a block.
const THREADS: u32 = 128;
const TILES_A_BLOCK: u32 = THREADS / 32;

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
        Tally { finite, nan, pos_inf, neg_inf, zeros, min, max, unit, sum, squares }
    }
}

pub(super) struct TallyKernel {
    /// Its module is unloaded with the context, which `byte_values` keeps alive.
    function: sys::CUfunction,
    byte_values: Staging,
}

// SAFETY: the driver lets any thread launch a function, and only the address of `byte_values` is read.
unsafe impl Send for TallyKernel {}
// SAFETY: as above.
unsafe impl Sync for TallyKernel {}

impl TallyKernel {
    pub fn load(gpu: &Gpu) -> Result<Self, DriverError> {
        let dtypes = Dtype::ALL.iter().map(|&dtype| dtype as usize + 1).max().unwrap_or(0);
        let len = dtypes * 256 * size_of::<f32>();
        let mut byte_values = Staging::new(gpu.context.new_stream()?, len)?;
        let table = byte_values.host_floats()?;
        for &dtype in Dtype::ALL {
            (0..=u8::MAX).zip(&mut table[dtype as usize * 256..]).for_each(|(byte, value)| {
                *value = byte_value(dtype, byte) as f32;
            });
        }
        byte_values.upload(len)?;
        // Other streams will read it, and this wait leaves the context current.
        byte_values.stream().synchronize()?;
        // SAFETY: the text is terminated, and the module is the one just loaded.
        let function = unsafe {
            let module = result::module::load_data(PTX.as_ptr().cast())?;
            result::module::get_function(module, c"tally_tiles".to_owned())?
        };
        Ok(Self { function, byte_values })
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
        let grid = (count.div_ceil(TILES_A_BLOCK), 1, 1);
        let mut arguments: [*mut c_void; 5] = [
            (&raw mut data).cast(),
            (&raw mut list).cast(),
            (&raw mut count).cast(),
            (&raw mut byte_values).cast(),
            (&raw mut out).cast(),
        ];
        let stream = staging.stream().cu_stream();
        // SAFETY: the arguments are the kernel's, the assertions keep it inside `staging`, and the upload made the
        // context current.
        unsafe { result::launch_kernel(self.function, grid, (THREADS, 1, 1), 0, stream, &mut arguments) }?;
        staging.download(tallies)?;
        staging.fence()
    }
}
