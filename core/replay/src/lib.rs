//! Real training steps on candle, rounded as PyTorch rounds them.
//!
//! Everything is computed in float32, and rounded to the recipe's dtype wherever PyTorch would store a result. So a
//! float16 failure shows here as it does there, and each value is seen before it overflows.
//!
//! From the top down: `search` and `verdict` judge runs; `session` plans one; `trainer` takes its steps, with
//! `losses` and `optimizers`; `network` drives one of the `models`, which are made of `ops` on a `tape`; and
//! `kernel` does the elementwise arithmetic on any device. `recorded` redoes only the optimizer's step, from
//! gradients that PyTorch made.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod batch;
mod device;
mod error;
mod kernel;
mod losses;
mod memory;
mod models;
mod network;
mod ops;
mod optimizers;
mod parameters;
mod precision;
mod quantize;
pub mod recorded;
mod report;
mod search;
mod session;
mod settings;
mod subject;
mod tape;
#[cfg(test)]
mod tests;
mod trainer;
mod verdict;
mod watch;

use std::num::NonZeroUsize;

pub use candle_core::Device;
pub use device::open_cuda;
pub use error::{Error, Result};
pub use memory::available_memory;
pub use quantize::Quantization;
pub use report::{Agreement, Assignments, Fault, Fix, Magnitude, Number, Phase, Run, Search, Step, Verdict};
pub use subject::{Adapter, Marks, Progress, Row, SavedState, Sequence, Source, Stored, Subject, Trial, Weight};

/// A model, and where and for how long to train it. Every run starts again from the saved weights.
pub struct Replay<'a> {
    /// The model.
    pub subject: &'a Subject,
    /// Where its values are read from.
    pub source: &'a dyn Source,
    /// Where to compute.
    pub device: &'a Device,
    /// How many optimizer steps a run takes.
    pub steps: NonZeroUsize,
    /// The bytes that the device has free. A run that would need more is refused before it starts.
    pub memory: Option<u64>,
    /// Called as the work goes on.
    pub progress: &'a dyn Fn(Progress),
}

impl Replay<'_> {
    /// Trains as the user does.
    pub fn baseline(&self, trial: Trial) -> Result<Run> {
        let settings = settings::Settings::new(trial.recipe, trial.rows)?;
        Ok(self.run("baseline", trial, &settings, session::Purpose::Baseline)?.run)
    }

    /// Judges `fixed`, which is `baseline` with `change` made. `run` is what the baseline gave.
    pub fn judge(&self, baseline: Trial, run: &Run, fixed: Trial, change: Assignments) -> Result<Fix> {
        verdict::Judge::new(self, baseline, run, false)?.judge(fixed, change)
    }
}
