//! The back end's state: one stream on which everything computes, and the kernels.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use super::arguments::Takes;
use super::gpu::describe;
use super::ledger::Ledger;
use super::map::MapKernels;
use super::memory::Memory;
use super::product::ProductKernels;
use super::rows::RowsKernel;
use super::uploads::Uploads;
use super::{DriverError, Gpu, Grid, Module, Staging, Stream};
use crate::backend::{Backend, Buffer, Map};
use crate::formulas::{self, Same};
use crate::later::{Answer, answered};
use crate::{Error, Figures, Formula, Library, Precision, Result, Tensor, Values};

const SUMS: &str = include_str!("kernels/sums.ptx");
const TILED: &str = include_str!("kernels/tiled.ptx");
const TENSOR_CORES: &str = include_str!("kernels/tensor_cores.ptx");
/// Left free for the upload buffers, and for what the driver's allocator cannot reuse.
const RESERVE: u64 = 512 << 20;

pub(crate) struct Cuda {
    gpu: Gpu,
    stream: Arc<Stream>,
    pub(super) maps: MapKernels,
    pub(super) products: ProductKernels,
    pub(super) rows: RowsKernel,
    pub(super) uploads: RefCell<Uploads>,
    ledger: RefCell<Ledger>,
    /// The kernels that have been launched since this was last taken, so that a failed check can name them.
    pub launched: RefCell<BTreeSet<String>>,
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::OutOfMemory,
            _ => Self::Device(describe(error)),
        }
    }
}

impl Cuda {
    pub fn new(gpu: &Gpu, library: &Library) -> Result<Self> {
        gpu.keep_freed_memory()?;
        let general = formulas::library();
        let tensor_cores = (gpu.context.compute_capability()?.0 >= 8).then_some(TENSOR_CORES);
        // Side by side, since each takes seconds when the driver has to compile it.
        let [general_maps, own_maps, sums, tiled, tensor_cores] = std::thread::scope(|scope| {
            let all = [Some(general.ptx), Some(library.ptx), Some(SUMS), Some(TILED), tensor_cores];
            let loads = all.map(|ptx| scope.spawn(move || ptx.map(|ptx| Module::load(gpu, ptx)).transpose()));
            loads.map(|load| load.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let loaded = |module: std::result::Result<Option<Module>, _>| module.map(|it| it.expect("it has PTX"));
        let (sums, stream) = (loaded(sums)?, gpu.stream()?);
        Ok(Self {
            maps: MapKernels::new([(&general, &loaded(general_maps)?), (library, &loaded(own_maps)?)], &sums)?,
            products: ProductKernels::new(&loaded(tiled)?, tensor_cores?.as_ref())?,
            rows: Takes::new(sums.kernel("add_rows")?),
            uploads: Uploads::new(gpu, &stream)?.into(),
            ledger: Ledger::new(&stream)?.into(),
            launched: RefCell::default(),
            gpu: gpu.clone(),
            stream,
        })
    }

    pub(super) fn launch<A>(&self, kernel: &Takes<A>, grid: Grid, arguments: A) -> Result<()> {
        let mut launched = self.launched.borrow_mut();
        if !launched.contains(&kernel.0.name) {
            launched.insert(kernel.0.name.clone());
        }
        Ok(kernel.launch(&self.stream, grid, arguments)?)
    }

    pub(super) fn memory(&self, len: usize) -> Result<Memory> {
        Ok(Memory::new(&self.stream, len)?)
    }

    /// An entry of the ledger and its address, or 0 if no figure is wanted.
    pub(super) fn entry(&self, is_wanted: bool) -> Result<(Answer, u64)> {
        Ok(if is_wanted { self.ledger.borrow_mut().entry()? } else { (answered(Figures::default()), 0) })
    }
}

impl Backend for Cuda {
    fn name(&self) -> String {
        self.gpu.to_string()
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn free_memory(&self) -> Option<u64> {
        self.gpu.context.mem_get_info().ok().map(|(free, _)| (free as u64).saturating_sub(RESERVE))
    }

    fn size_of(&self, precision: Precision) -> usize {
        precision.dtype().size()
    }

    fn allocate(&self, count: usize, precision: Precision, zeroed: bool) -> Result<Buffer> {
        let memory = self.memory(count * self.size_of(precision))?;
        if zeroed {
            memory.zero()?;
        }
        Ok(Rc::new(memory))
    }

    fn upload(&self, values: &Values, target: &Tensor) -> Result<()> {
        let sent = values.stored.map_or(Precision::F32, |(precision, _)| precision);
        let (size, flat) = (self.size_of(sent), target.reshape(&[target.count()])?);
        let take = |start: usize, len: usize, staging: &Staging| {
            if sent == target.precision() {
                return Ok(Memory::of(target).copy_from(start, staging, len)?);
            }
            let piece = target.device().blank(&[len / size], sent)?;
            Memory::of(&piece).copy_from(0, staging, len)?;
            piece.copy_to(&flat.narrow(0, start / size..(start + len) / size))
        };
        let mut uploads = self.uploads.borrow_mut();
        match values.stored {
            Some((_, bytes)) => uploads.send(target.count() * size, |first, out| bytes(first / size, out), &take),
            None => uploads.send(target.count(), values.floats, &take),
        }
    }

    fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        let wide = if tensor.precision() == Precision::F32 { tensor.clone() } else { Same {}.of([tensor]).exact()? };
        Ok(Memory::of(&wide).floats(wide.layout.offset, wide.count())?)
    }

    fn wait(&self) -> Result<()> {
        Ok(self.ledger.borrow_mut().settle()?)
    }

    fn map(&self, job: &Map) -> Result<Answer> {
        self.launch_map(job)
    }

    fn add_rows(&self, source: &Tensor, starts: &[usize], listed: &[usize], result: &Tensor) -> Result<()> {
        self.launch_rows(source, starts, listed, result)
    }

    fn product(&self, left: &Tensor, right: &Tensor, to: Precision, measures: bool) -> Result<(Buffer, Answer)> {
        let ([batches, rows, _], [_, _, columns]) = (left.sizes(), right.sizes());
        let result = left.device().blank(&[batches, rows, columns], to)?;
        let answer = self.launch_product(left, right, &result, measures)?;
        Ok((result.buffer, answer))
    }
}
