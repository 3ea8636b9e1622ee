//! Chooses a matrix kernel, and lays the operands out for it. The choice depends on sizes and precisions alone.

use super::arguments::{Matrix, ProductArguments, SlicesArguments, Takes};
use super::memory::{address, bytes};
use super::{Cuda, Grid, Module};
use crate::later::Answer;
use crate::{Precision, Result, Tensor};

/// The sides of a tile, and the narrow kernel's columns.
const TILE: usize = 128;
const NARROW: usize = 32;
const TILED_THREADS: usize = 256;
const TENSOR_CORE_THREADS: usize = 128;
/// Four stages of two operands, each 128 lines of 32 values and their padding.
const SHARED_BYTES: u32 = 4 * 2 * 128 * 40 * 2;
/// Tensor cores are fed this many values at a time, from addresses that are multiples of their size.
const CHUNK: usize = 8;
/// A product of at most half as many tiles is cut along its depth, so that it fills a large GPU.
const ENOUGH_BLOCKS: usize = 384;
/// A slice's depth is a multiple of this.
const LEAST_SLICE: usize = 256;

pub struct ProductKernels {
    tiled: Takes<ProductArguments>,
    narrow: Takes<ProductArguments>,
    add_slices: Takes<SlicesArguments>,
    /// By the precision, and by whether the left and the right are transposed. Empty without tensor cores.
    tensor_cores: Vec<Takes<ProductArguments>>,
}

impl ProductKernels {
    pub fn new(tiled: &Module, tensor_cores: Option<&Module>) -> Result<Self> {
        let mut kernels = Self {
            tiled: Takes::new(tiled.kernel("product_tiled")?),
            narrow: Takes::new(tiled.kernel("product_narrow")?),
            add_slices: Takes::new(tiled.kernel("add_slices")?),
            tensor_cores: Vec::new(),
        };
        for (module, precision) in tensor_cores.into_iter().flat_map(|it| [(it, Precision::F16), (it, Precision::BF16)])
        {
            for order in ["nn", "nt", "tn", "tt"] {
                let kernel = module.kernel(&format!("product_{}_{order}", precision.name()))?;
                kernels.tensor_cores.push(Takes::new(kernel.with_shared(SHARED_BYTES)?));
            }
        }
        Ok(kernels)
    }
}

/// Takes `[batch, outer, inner]`.
fn matrix(tensor: &Tensor) -> Matrix {
    let [batch, outer, inner] = std::array::from_fn(|at| bytes(tensor, tensor.layout.strides[at]));
    Matrix { address: address(tensor), batch, outer, inner, precision: tensor.precision() as u32 }
}

/// The matrices as tensor cores can read them, copied if they have to be, and whether they lie transposed.
fn aligned(matrices: &Tensor) -> Result<(Tensor, bool)> {
    let is_transposed = matrices.layout.strides[2] != 1 && matrices.layout.strides[1] == 1;
    let lines = if is_transposed { matrices.t() } else { matrices.clone() };
    let ([batches, count, length], layout) = (lines.sizes(), &lines.layout);
    let starts = [layout.offset, layout.strides[0], layout.strides[1]];
    if layout.strides[2] == 1 && starts.iter().all(|start| start.is_multiple_of(CHUNK)) {
        return Ok((matrices.clone(), is_transposed));
    }
    let padded = lines.device().blank(&[batches, count, length.next_multiple_of(CHUNK)], lines.precision())?;
    let copy = padded.narrow(2, 0..length);
    lines.copy_to(&copy)?;
    Ok((if is_transposed { copy.t() } else { copy }, is_transposed))
}

impl Cuda {
    pub(super) fn launch_product(&self, left: &Tensor, right: &Tensor, to: &Tensor, measures: bool) -> Result<Answer> {
        let (kernels, precision, [_, rows, columns]) = (&self.products, left.precision(), to.sizes());
        if precision != Precision::F32 && right.precision() == precision && !kernels.tensor_cores.is_empty() {
            let ((left, left_is_transposed), (right, right_is_transposed)) = (aligned(left)?, aligned(right)?);
            let place = 4 * precision as usize + 2 * usize::from(left_is_transposed) + usize::from(right_is_transposed);
            let kernel = (&kernels.tensor_cores[place], TILE, TENSOR_CORE_THREADS);
            return self.in_tiles(kernel, [&left, &right, to], false, measures);
        }
        let kernel = match rows.min(columns) <= NARROW {
            true => (&kernels.narrow, NARROW, TILED_THREADS),
            false => (&kernels.tiled, TILE, TILED_THREADS),
        };
        self.in_tiles(kernel, [left, right, to], rows <= NARROW && rows < columns, measures)
    }

    /// With `transposes`, the kernel works out the transposed product, whose columns are the result's rows.
    fn in_tiles(
        &self,
        (kernel, tile_columns, threads): (&Takes<ProductArguments>, usize, usize),
        [left, right, to]: [&Tensor; 3],
        transposes: bool,
        measures: bool,
    ) -> Result<Answer> {
        let (left, right) = if transposes { (right.t(), left.clone()) } else { (left.clone(), right.t()) };
        let ([batches, rows, depth], [_, columns, _]) = (left.sizes(), right.sizes());
        let tiles = batches * rows.div_ceil(TILE) * columns.div_ceil(tile_columns);
        let slice_depth = depth.div_ceil((ENOUGH_BLOCKS / tiles).max(1)).next_multiple_of(LEAST_SLICE);
        let slices = depth.div_ceil(slice_depth);
        let parts = (slices > 1).then(|| to.device().blank(&[&[slices], to.shape()].concat(), Precision::F32));
        let parts = parts.transpose()?;
        let result = parts.as_ref().map_or_else(|| to.clone(), |parts| parts.get(0));

        let (answer, figures) = self.entry(measures)?;
        let arguments = ProductArguments {
            left: matrix(&left),
            right: matrix(&right),
            result: matrix(&if transposes { result.t() } else { result.clone() }),
            batches: batches as u64,
            rows: rows as u64,
            columns: columns as u64,
            depth: depth as u64,
            slice_depth: slice_depth as u64,
            slice_stride: bytes(&result, result.count()),
            figures: if parts.is_some() { 0 } else { figures },
        };
        self.launch(kernel, Grid { blocks: tiles * slices, threads }, arguments)?;
        if let Some(parts) = &parts {
            let (slices, count, precision) = (slices as u64, to.count() as u64, to.precision() as u32);
            let arguments =
                SlicesArguments { parts: address(parts), slices, count, result: address(to), figures, precision };
            let grid = Grid { blocks: to.count().div_ceil(TILED_THREADS), threads: TILED_THREADS };
            self.launch(&self.products.add_slices, grid, arguments)?;
        }
        Ok(answer)
    }
}
