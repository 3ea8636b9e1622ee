//! Finds the inputs, runs the scan and the plugins, and returns a report. Nothing here prints.

#![deny(unsafe_code)]

mod base;
mod check;
mod crash;
mod discover;
mod inspect;
mod load;
mod plugins;
mod replay;
mod report;
mod row;
mod scaffold;
mod supplier;

pub use check::check;
pub use ckpt_audit_recipe::Assignment;
pub use crash::supervise;
pub use inspect::{Inspection, TensorRow, inspect};
pub use plugins::{Plugin, PluginSources, Plugins};
pub use replay::{ReplayOptions, Replayed, RowChoice, Untried, replay};
pub use report::{Audited, Finding, Json, RecipeEntry, Report, SCHEMA, Skipped};
pub use row::{RowView, SequenceView, TokenView, show_row};
pub use scaffold::{NewPlugin, new_plugin};

/// The parts of a [`Replayed`].
pub mod replayed {
    pub use ckpt_audit_replay::{Fault, Fix, Magnitude, Phase, Run, Step, Verdict};
}

use std::path::PathBuf;

use ckpt_audit_scan::Kernel;

/// What to audit, and what else is known of the run.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub paths: Vec<PathBuf>,
    pub data: Option<PathBuf>,
    pub configs: Vec<PathBuf>,
    pub base: Option<PathBuf>,
    pub settings: Vec<Assignment>,
}

/// Told of long work, from any thread.
pub trait Progress: Sync {
    /// Begins a task of `total` bytes.
    fn start(&self, task: &str, total: u64);
    fn advance(&self, bytes: u64);
    /// Says how far a task has got that is counted in parts, such as layers, and not in bytes.
    fn stage(&self, _task: &str, _done: u64, _total: u64) {}
}

/// The fastest kernel, or the one that `AUDIT_KERNEL` names.
fn kernel() -> Result<Kernel, String> {
    let available = Kernel::available();
    let Ok(wanted) = std::env::var("AUDIT_KERNEL") else { return Ok(available[0]) };
    available.iter().copied().find(|kernel| kernel.name() == wanted).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(|kernel| kernel.name()).collect();
        format!("AUDIT_KERNEL is {wanted:?}, but this processor has only {}", names.join(", "))
    })
}
