//! The scan on a GPU (`kernel`, `batch` and `pipeline`), and the chunks that plugins ask for (`feed`).

mod batch;
mod feed;
#[allow(unsafe_code)]
mod kernel;
mod pipeline;
mod self_test;

pub use feed::Feed;
pub(crate) use pipeline::Pipeline;
