//! Pinned host memory with a twin on the device, so that copies run while the host reads on.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, DriverError, result, sys};

/// Whether the device may still be using the host's side.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Idle,
    Queued,
    /// Only by what was queued before the event.
    Fenced,
}

pub struct Staging {
    stream: Arc<CudaStream>,
    fence: CudaEvent,
    state: Use,
    /// Both sides are `len` bytes, aligned to at least 256.
    host: *mut u8,
    device: sys::CUdeviceptr,
    len: usize,
}

// SAFETY: it owns both allocations, and makes the context current on whichever thread uses it.
unsafe impl Send for Staging {}
// SAFETY: the memory is reached only through `&mut self`.
unsafe impl Sync for Staging {}

impl Staging {
    pub fn new(stream: Arc<CudaStream>, len: usize) -> Result<Self, DriverError> {
        // A thread that waits for this sleeps, and leaves its core to those that read.
        let fence = stream.context().new_event(Some(sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC))?;
        // Not write-combined, as cudarc's own is: the checksum reads these bytes back.
        // SAFETY: making the event made the context current. The memory is zeroed before anything reads it.
        let host = unsafe { result::malloc_host(len, 0) }?.cast::<u8>();
        // SAFETY: it has `len` bytes.
        unsafe { host.write_bytes(0, len) };
        let mut staging = Self { stream, fence, state: Use::Idle, host, device: 0, len };
        // SAFETY: the host never reads this memory directly.
        staging.device = unsafe { result::malloc_sync(len) }?;
        Ok(staging)
    }

    pub fn stream(&self) -> &CudaStream {
        &self.stream
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.device
    }

    /// The host's side, once the device is done with it.
    pub fn host(&mut self) -> Result<&mut [u8], DriverError> {
        match self.state {
            Use::Idle => {}
            Use::Queued => self.stream.synchronize()?,
            Use::Fenced => self.fence.synchronize()?,
        }
        self.state = Use::Idle;
        // SAFETY: the memory is initialised, no copy is under way, and none can be queued while this is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.host, self.len) })
    }

    /// The same as float32.
    pub fn host_floats(&mut self) -> Result<&mut [f32], DriverError> {
        self.host().map(bytemuck::cast_slice_mut)
    }

    /// Queues a copy of the first `len` bytes to the device.
    pub fn upload(&mut self, len: usize) -> Result<(), DriverError> {
        self.queue(&(0..len))?;
        // SAFETY: the range lies in both sides, and `host` waits for the copy.
        unsafe { sys::cuMemcpyHtoDAsync_v2(self.device, self.host.cast(), len, self.stream.cu_stream()) }.result()
    }

    /// Queues a copy of these bytes from the device.
    pub fn download(&mut self, bytes: Range<usize>) -> Result<(), DriverError> {
        self.queue(&bytes)?;
        let (to, from) = (self.host.wrapping_add(bytes.start), self.device + bytes.start as u64);
        // SAFETY: as above.
        unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes.len(), self.stream.cu_stream()) }.result()
    }

    /// Makes `host` wait only for what has been queued so far, which the event stands for.
    pub fn fence(&mut self) -> Result<&CudaEvent, DriverError> {
        self.fence.record(&self.stream)?;
        self.state = Use::Fenced;
        Ok(&self.fence)
    }

    fn queue(&mut self, bytes: &Range<usize>) -> Result<(), DriverError> {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len);
        self.state = Use::Queued;
        self.stream.context().bind_to_thread()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // If the wait fails, a copy may be under way, and the memory is left to go with the context.
        if self.stream.synchronize().is_ok() {
            // SAFETY: both are ours, and the only stream that used them is idle.
            unsafe {
                _ = result::free_host(self.host.cast());
                if self.device != 0 {
                    _ = result::free_sync(self.device);
                }
            }
        }
    }
}
