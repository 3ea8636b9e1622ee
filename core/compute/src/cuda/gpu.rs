//! Finds the driver, opens a device, and puts the driver's errors into words.

use std::fmt;
use std::sync::Arc;

use ckpt_audit_sdk::text::count;
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

/// The name under which every NVIDIA driver for Linux installs it.
const DRIVER: &str = "libcuda.so.1";
/// The driver that reads the embedded PTX, as `cuDriverGetVersion` counts.
const OLDEST_DRIVER: i32 = 12_000;
/// The compute capability that the embedded PTX is for.
const OLDEST_DEVICE: (i32, i32) = (6, 0);

/// A device's primary context, which is the one that the CUDA runtime, and so a plugin, also uses.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(super) context: Arc<CudaContext>,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.context.ordinal())
    }
}

/// Why a GPU cannot be opened.
#[derive(Debug, thiserror::Error)]
#[error("cuda:{ordinal} cannot be used: {why}")]
pub struct Unusable {
    ordinal: usize,
    why: String,
    /// Whether the machine shows no GPU at all, which is no news to its owner.
    pub is_absent: bool,
}

impl Gpu {
    /// What to add to any message about a GPU's failure.
    pub const OR_CPU: &str = "--device cpu needs no GPU";

    pub fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    pub fn open(ordinal: usize) -> Result<Self, Unusable> {
        let unusable = |is_absent, why| Unusable { ordinal, why, is_absent };
        load_driver().map_err(|why| unusable(true, why))?;
        let devices = CudaContext::device_count()
            .map_err(|error| unusable(error.0 == CUresult::CUDA_ERROR_NO_DEVICE, describe(error)))?;
        Ok(Self { context: open_context(ordinal, devices).map_err(|why| unusable(devices == 0, why))? })
    }

    pub fn stream(&self) -> Result<Arc<CudaStream>, DriverError> {
        self.context.new_stream()
    }

    /// Lets the device's allocator keep what is freed. It otherwise returns that to the system at each wait for the
    /// device, and mapping it again takes longer than the arithmetic.
    pub(super) fn keep_freed_memory(&self) -> Result<(), DriverError> {
        if !self.context.has_async_alloc() {
            return Ok(());
        }
        let (threshold, mut all) = (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        self.context.bind_to_thread()?;
        // SAFETY: the device is this context's, and the attribute's value is a `u64`.
        unsafe {
            let pool = result::device::get_mem_pool(self.context.cu_device())?;
            result::mem_pool::set_attribute(pool, threshold, (&raw mut all).cast())
        }
    }

    /// The message for an error met while trying to do `task`.
    pub fn failed(&self, task: &str, error: DriverError) -> String {
        format!("{self} could not {task}: {}; {}", describe(error), Self::OR_CPU)
    }
}

/// cudarc panics where there is no driver, so it is looked for first.
fn load_driver() -> Result<(), String> {
    // SAFETY: the driver's initialisers have no preconditions, and it is never unloaded.
    let library = unsafe { libloading::Library::new(DRIVER) }.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        format!("the NVIDIA driver was not found ({cause}). Install it or, in a container, pass the GPU in")
    })?;
    std::mem::forget(library);
    Ok(())
}

fn open_context(ordinal: usize, devices: i32) -> Result<Arc<CudaContext>, String> {
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(describe)?;
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!("the driver is for CUDA {major}.{minor}. Update it to 525 or later, for CUDA 12"));
    }
    if ordinal >= devices as usize {
        return Err(format!(
            "the driver shows {}, counted from 0{}",
            count(devices as usize, "GPU"),
            visible_devices()
        ));
    }
    let context = CudaContext::new(ordinal).map_err(describe)?;
    let capability @ (major, minor) = context.compute_capability().map_err(describe)?;
    if capability < OLDEST_DEVICE {
        let (name, (oldest, _)) = (context.name().map_err(describe)?, OLDEST_DEVICE);
        return Err(format!("the {name} has compute capability {major}.{minor}, and {oldest}.0 is needed"));
    }
    Ok(context)
}

pub(super) fn describe(error: DriverError) -> String {
    let words = match error.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "it is out of memory. Free some, or choose another with --device cuda:N",
        CUresult::CUDA_ERROR_NO_DEVICE => &format!("the driver shows no GPU{}", visible_devices()),
        CUresult::CUDA_ERROR_STUB_LIBRARY => "the libcuda that was found is a toolkit's stub. Check LD_LIBRARY_PATH",
        _ => &error.error_string().map_or("the driver failed".into(), |words| words.to_string_lossy()),
    };
    format!("{words} ({:?})", error.0)
}

fn visible_devices() -> String {
    let shown = std::env::var("CUDA_VISIBLE_DEVICES");
    shown.map_or(String::new(), |shown| format!(", with CUDA_VISIBLE_DEVICES={shown:?}"))
}
