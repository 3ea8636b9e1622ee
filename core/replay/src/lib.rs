//! Real training steps, rounded as PyTorch rounds them.
//!
//! Everything is computed in float32, and rounded to the recipe's dtype wherever PyTorch would store a result. So a
//! float16 failure shows here as it does there, and each value is seen before it overflows.
//!
//! From the top down: `judge` gives verdicts and searches for a fix, over three kinds of job. `pytorch` has Python take
//! the steps. `recorded` redoes only the optimizer's step, from gradients that PyTorch made. `native` trains a model:
//! `session` plans one run; `trainer` takes its steps, with `losses` and `optimizers`; and `network` drives one of the
//! `models`, which are made of `ops` on a `tape`. The last two run in one of the `places`.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod batch;
mod by_row;
mod error;
mod formulas;
mod judge;
mod losses;
mod memory;
mod models;
mod native;
mod network;
mod ops;
mod optimizers;
mod parameters;
mod places;
pub mod pytorch;
mod quantize;
pub mod recorded;
mod report;
mod resident;
mod residual;
mod session;
mod settings;
pub mod sketch;
mod subject;
mod tape;
#[cfg(test)]
mod tests;
mod trainer;
mod watch;

pub use error::{Error, Result};
pub use formulas::library;
pub use judge::{WARMUP, put_best_last};
pub use native::Replay;
pub use optimizers::RMSPROP_ALPHA;
pub use places::Places;
pub use quantize::Quantization;
pub use report::{
    Agreement, Assignments, Caveats, Divergence, Fault, Fix, Magnitude, Number, Phase, RowFigures, Run, Search, Step,
    Verdict,
};
pub use subject::{
    Adapter, Course, Marks, Progress, Row, SavedState, Scaler, Sequence, Source, Stored, Subject, Weight,
};
