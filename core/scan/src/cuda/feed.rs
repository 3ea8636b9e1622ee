//! Puts a tensor's values on the device, chunk by chunk, for a plugin's own kernels.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use ckpt_audit_compute::cuda::{DriverError, Gpu, Staging, Stream};

const CHUNK_BYTES: usize = 4 << 20;

/// Gets a chunk's first element, its count and its device address, and says whether to go on.
type Visit<'a> = &'a mut dyn FnMut(u64, u64, u64) -> bool;

/// One stream, on which the copies and the plugin's kernels take turns.
pub struct Feed {
    gpu: Gpu,
    stream: Arc<Stream>,
    /// Each read takes two, and a read within a read takes two more.
    spare: RefCell<Vec<Staging>>,
}

impl Feed {
    pub fn new(gpu: &Gpu) -> Result<Self, String> {
        let stream = gpu.stream().map_err(|error| gpu.failed("make a stream for plugins", error))?;
        Ok(Self { gpu: gpu.clone(), stream, spare: RefCell::default() })
    }

    /// The `CUstream`, with its context made current on this thread.
    pub fn stream(&self) -> *mut c_void {
        // A context that cannot be made current fails the first read, which says why.
        let context = self.stream.context();
        context.record_err(context.bind_to_thread());
        self.stream.cu_stream().cast()
    }

    /// Sends elements of `size` bytes, which `fill` supplies from the one given on. Returns once the stream is idle.
    pub fn send_stored(
        &self,
        (elements, size): (Range<u64>, usize),
        fill: impl Fn(u64, &mut [u8]) -> Result<(), String>,
        visit: Visit,
    ) -> Result<(), String> {
        let fill = |first, count, staging: &mut Staging| Ok(fill(first, &mut staging.host()?[..count * size]));
        self.send(elements, size, fill, visit)
    }

    /// The same for float32.
    pub fn send_floats(
        &self,
        elements: Range<u64>,
        fill: impl Fn(u64, &mut [f32]) -> Result<(), String>,
        visit: Visit,
    ) -> Result<(), String> {
        let fill = |first, count, staging: &mut Staging| Ok(fill(first, &mut staging.host_floats()?[..count]));
        self.send(elements, size_of::<f32>(), fill, visit)
    }

    fn send(
        &self,
        elements: Range<u64>,
        size: usize,
        fill: impl Fn(u64, usize, &mut Staging) -> Result<Result<(), String>, DriverError>,
        visit: Visit,
    ) -> Result<(), String> {
        let failed = |error| self.gpu.failed("copy a tensor for a plugin, or run the plugin's kernel on it", error);
        let take = || self.spare.borrow_mut().pop().map_or_else(|| Staging::new(self.stream.clone(), CHUNK_BYTES), Ok);
        let mut buffers = [take().map_err(failed)?, take().map_err(failed)?];
        for first in elements.clone().step_by(CHUNK_BYTES / size) {
            let count = (elements.end - first).min((CHUNK_BYTES / size) as u64);
            buffers.swap(0, 1);
            let staging = &mut buffers[0];
            fill(first, count as usize, staging).map_err(failed)??;
            // The host's side is free once the copy is done. The stream's order keeps the device's side safe.
            staging.upload(count as usize * size).and_then(|()| staging.fence().map(drop)).map_err(failed)?;
            if !visit(first, count, staging.address()) {
                break;
            }
        }
        self.stream.synchronize().map_err(failed)?;
        self.spare.borrow_mut().extend(buffers);
        Ok(())
    }
}
