//! Loads PTX, and launches its kernels.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, DriverError, result, sys};

use super::{Gpu, Stream};

/// It stays loaded for as long as the context lives.
pub struct Module {
    module: sys::CUmodule,
    context: Arc<CudaContext>,
}

pub struct Kernel {
    pub name: String,
    function: sys::CUfunction,
    shared_bytes: u32,
    context: Arc<CudaContext>,
}

// SAFETY: the driver lets any thread use a module or launch a function, and each holds its context.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
}

fn terminated(text: &str) -> Result<CString, DriverError> {
    CString::new(text).map_err(|_| DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE))
}

impl Module {
    /// The first time on a machine, the driver compiles it into its cache.
    pub fn load(gpu: &Gpu, ptx: &str) -> Result<Self, DriverError> {
        let text = terminated(ptx)?;
        gpu.context.bind_to_thread()?;
        // SAFETY: the text is terminated.
        let module = unsafe { result::module::load_data(text.as_ptr().cast()) }?;
        Ok(Self { module, context: gpu.context.clone() })
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel, DriverError> {
        self.context.bind_to_thread()?;
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(self.module, terminated(name)?) }?;
        Ok(Kernel { name: name.to_owned(), function, shared_bytes: 0, context: self.context.clone() })
    }
}

impl Kernel {
    /// Gives each of its blocks this much dynamic shared memory.
    pub(super) fn with_shared(self, shared_bytes: u32) -> Result<Self, DriverError> {
        let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        unsafe { result::function::set_function_attribute(self.function, attribute, shared_bytes as i32) }?;
        Ok(Self { shared_bytes, ..self })
    }

    /// # Safety
    ///
    /// `arguments` point to values of the kernel's parameters, and those keep it within memory that it may use until
    /// it has run.
    pub unsafe fn launch(&self, stream: &Stream, grid: Grid, arguments: &mut [*mut c_void]) -> Result<(), DriverError> {
        let [blocks, threads] = [grid.blocks, grid.threads].map(|size| (u32::try_from(size).unwrap_or(0), 1, 1));
        self.context.bind_to_thread()?;
        // SAFETY: the caller's promise. A size that does not fit became 0, which the driver refuses.
        unsafe {
            result::launch_kernel(self.function, blocks, threads, self.shared_bytes, stream.cu_stream(), arguments)
        }
    }
}
