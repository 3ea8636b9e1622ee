//! Device memory that is allocated and freed in a stream's order, so that neither waits for the device.

use std::sync::Arc;

use cudarc::driver::{DriverError, result};

use super::{Staging, Stream};
use crate::Tensor;

pub struct Memory {
    stream: Arc<Stream>,
    pub address: u64,
    len: usize,
}

impl Memory {
    /// It starts on 256 bytes.
    pub fn new(stream: &Arc<Stream>, len: usize) -> Result<Self, DriverError> {
        stream.context().bind_to_thread()?;
        // SAFETY: the stream is alive, and the host never reads this memory directly.
        let address = unsafe {
            match stream.context().has_async_alloc() {
                true => result::malloc_async(stream.cu_stream(), len),
                false => result::malloc_sync(len),
            }
        }?;
        Ok(Self { stream: stream.clone(), address, len })
    }

    pub fn of(tensor: &Tensor) -> &Self {
        tensor.buffer.downcast_ref().expect("the operands are on one device")
    }

    pub fn zero(&self) -> Result<(), DriverError> {
        // SAFETY: these are its own bytes.
        unsafe { result::memset_d8_async(self.address, 0, self.len, self.stream.cu_stream()) }
    }

    /// Queues a copy of the first `len` bytes of the staging's device side.
    pub fn copy_from(&self, at: usize, staging: &Staging, len: usize) -> Result<(), DriverError> {
        assert!(at + len <= self.len && len <= staging.size());
        // SAFETY: the range lies in both.
        unsafe { result::memcpy_dtod_async(self.address + at as u64, staging.address(), len, self.stream.cu_stream()) }
    }

    /// Waits for the stream, and gives float32 values from the `first` on.
    pub fn floats(&self, first: usize, count: usize) -> Result<Vec<f32>, DriverError> {
        assert!((first + count) * size_of::<f32>() <= self.len);
        let (mut values, from) = (vec![0.0; count], self.address + (first * size_of::<f32>()) as u64);
        // SAFETY: the range is its own, and a copy to pageable memory returns only when it is done.
        unsafe { result::memcpy_dtoh_async(&mut values, from, self.stream.cu_stream()) }?;
        self.stream.synchronize().map(|()| values)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A device that cannot free will fail the next call too, which reports it.
        // SAFETY: the memory is ours, and goes only after all that was queued before.
        _ = self.stream.context().bind_to_thread().and_then(|()| unsafe {
            match self.stream.context().has_async_alloc() {
                true => result::free_async(self.address, self.stream.cu_stream()),
                false => self.stream.synchronize().and_then(|()| result::free_sync(self.address)),
            }
        });
    }
}

/// The address of a tensor's first value.
pub fn address(tensor: &Tensor) -> u64 {
    Memory::of(tensor).address + bytes(tensor, tensor.layout.offset)
}

/// The size of so many of a tensor's values.
pub fn bytes(tensor: &Tensor, values: usize) -> u64 {
    (values * tensor.precision().dtype().size()) as u64
}
