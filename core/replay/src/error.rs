/// Why a replay could not be run. The variant says which input is at fault, so that the caller can name its file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model's `config.json`.
    #[error("{0}")]
    Config(String),
    /// The model's tensors.
    #[error("{0}")]
    Weights(String),
    /// The adapter's tensors or its config.
    #[error("{0}")]
    Adapter(String),
    /// The training rows.
    #[error("{0}")]
    Data(String),
    /// A value of the recipe.
    #[error("{0}")]
    Setting(String),
    /// Python could not make the run.
    #[error("{0}")]
    Refused(String),
    /// The run would not fit in memory.
    #[error("{0}")]
    Memory(String),
    /// It was estimated to fit, and did not.
    #[error(
        "memory ran out during the run; free some, lower --set batch_size or --set max_length, or choose shorter --rows"
    )]
    Exhausted,
    /// What a [`Source`](crate::Source) reported.
    #[error("{0}")]
    Read(String),
    /// The device failed.
    #[error("{0}")]
    Device(String),
}

impl From<ckpt_audit_compute::Error> for Error {
    fn from(error: ckpt_audit_compute::Error) -> Self {
        match error {
            ckpt_audit_compute::Error::OutOfMemory => Self::Exhausted,
            ckpt_audit_compute::Error::Device(why) => Self::Device(why),
            ckpt_audit_compute::Error::Read(why) => Self::Read(why),
        }
    }
}

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;
