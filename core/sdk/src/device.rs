use std::ffi::c_void;

/// Elements of a tensor in the memory of the CUDA device.
///
/// Their copy is queued on `stream` and may not be done. They are valid for work that is queued on that stream before
/// the callback returns.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceChunk {
    /// The index of the first element, in row-major order.
    pub first: u64,
    /// How many elements there are.
    pub count: u64,
    /// Their `CUdeviceptr`.
    pub address: u64,
    /// The `CUstream` to queue work on.
    pub stream: *mut c_void,
}
