#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is out of memory")]
    OutOfMemory,
    /// The device failed, or computes wrongly.
    #[error("{0}")]
    Device(String),
    /// What a reader of [`Values`](crate::Values) reported.
    #[error("{0}")]
    Read(String),
}

pub type Result<T> = std::result::Result<T, Error>;
