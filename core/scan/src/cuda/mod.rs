//! The CUDA back end. The driver is found at run time, and the kernel is embedded as PTX.
//!
//! `gpu` opens a device, and `staging` moves bytes to and from it. On those stand the scan (`kernel`, `batch` and
//! `pipeline`) and the chunks that plugins ask for (`feed`).

mod batch;
mod feed;
#[allow(unsafe_code)]
mod gpu;
#[allow(unsafe_code)]
mod kernel;
mod pipeline;
#[allow(unsafe_code)]
mod staging;

pub use feed::Feed;
pub use gpu::Gpu;
pub(crate) use pipeline::Pipeline;
