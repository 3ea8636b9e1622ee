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
    /// The run would not fit in memory.
    #[error("{0}")]
    Memory(String),
    /// What [`Source::read`](crate::Source::read) reported.
    #[error("{0}")]
    Read(String),
    /// candle refused an operation.
    #[error("the device could not run the step: {0}")]
    Device(String),
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        // candle boxes the errors of the driver and of cuBLAS, and their types exist only in a CUDA build.
        let text = describe(&error);
        if !["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|code| text.contains(code)) {
            return Self::Device(text);
        }
        let advice = "free some of it, lower --set batch_size or --set max_length, or choose shorter --rows";
        Self::Memory(format!("the GPU ran out of memory during the run; {advice}"))
    }
}

/// Without the backtrace that candle adds under `RUST_BACKTRACE`.
pub(crate) fn describe(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;
