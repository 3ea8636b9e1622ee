//! The GPU back end, on the driver's API alone. The driver is found at run time, and the kernels are embedded as PTX.
//!
//! `gpu` opens a device, `staging` moves bytes to and from it and `kernel` runs code on it. The scan shares those. The
//! rest is the back end: `memory`, `uploads` and `ledger` hold its data, and `map`, `rows` and `product` its launches.

#[allow(unsafe_code)]
mod arguments;
mod backend;
#[allow(unsafe_code)]
mod gpu;
#[allow(unsafe_code)]
mod kernel;
mod ledger;
mod map;
#[allow(unsafe_code)]
mod memory;
mod product;
mod rows;
#[allow(unsafe_code)]
mod staging;
mod uploads;

pub(crate) use backend::Cuda;
pub use cudarc::driver::{CudaStream as Stream, DriverError};
pub use gpu::{Gpu, Unusable};
pub use kernel::{Grid, Kernel, Module};
pub use staging::Staging;
