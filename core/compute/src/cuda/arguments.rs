//! The structs that the back end's kernels take, field for field as in `kernels/`. Strides are in bytes.

use super::{DriverError, Grid, Kernel, Stream};
use crate::formula::{MOST_KEPT, MOST_OPERANDS};

pub const MOST_CONSTANTS: usize = 64;
pub const WARP: usize = 32;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct View {
    pub address: u64,
    pub strides: [u64; 4],
    pub precision: u32,
}

#[repr(C)]
pub struct MapArguments {
    pub operands: [View; MOST_OPERANDS],
    pub results: [View; MOST_KEPT],
    pub sizes: [u64; 4],
    pub span: u64,
    pub figures: u64,
    pub partials: u64,
    pub constants: [u32; MOST_CONSTANTS],
}

#[repr(C)]
pub struct PartialsArguments {
    pub partials: u64,
    pub count: u64,
    pub figures: u64,
}

#[repr(C)]
pub struct RowsArguments {
    pub source: u64,
    pub result: u64,
    pub rows: u64,
    pub width: u64,
    pub starts: u64,
    pub listed: u64,
    pub source_precision: u32,
    pub result_precision: u32,
}

#[repr(C)]
pub struct Matrix {
    pub address: u64,
    pub batch: u64,
    pub outer: u64,
    pub inner: u64,
    pub precision: u32,
}

#[repr(C)]
pub struct ProductArguments {
    pub left: Matrix,
    pub right: Matrix,
    pub result: Matrix,
    pub batches: u64,
    pub rows: u64,
    pub columns: u64,
    pub depth: u64,
    pub slice_depth: u64,
    pub slice_stride: u64,
    pub figures: u64,
}

#[repr(C)]
pub struct SlicesArguments {
    pub parts: u64,
    pub slices: u64,
    pub count: u64,
    pub result: u64,
    pub figures: u64,
    pub precision: u32,
}

/// A kernel whose one parameter is an `A`.
pub struct Takes<A>(pub Kernel, std::marker::PhantomData<A>);

impl<A> Takes<A> {
    pub fn new(kernel: Kernel) -> Self {
        Self(kernel, std::marker::PhantomData)
    }

    pub fn launch(&self, stream: &Stream, grid: Grid, mut arguments: A) -> Result<(), DriverError> {
        // SAFETY: the struct is the kernel's. Its addresses and sizes come from views, which `Tensor` keeps inside
        // their memory, and that memory is freed in this stream's order.
        unsafe { self.0.launch(stream, grid, &mut [(&raw mut arguments).cast()]) }
    }
}
