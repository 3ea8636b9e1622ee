//! Finds the inputs, runs the scan and the plugins, and returns a report. Nothing here prints.

#![deny(unsafe_code)]

mod base;
mod captured;
mod catalogue;
mod check;
mod device;
mod diff;
mod discover;
mod examine;
pub mod figures;
mod history;
mod hub;
mod inspect;
mod load;
mod locate;
mod merged;
mod parts;
mod plugins;
mod policy;
mod python;
mod replay;
mod report;
mod row;
mod row_codec;
mod run;
mod scaffold;
mod seen;
mod self_test;
mod single;
mod subject;
mod supplier;
mod timeline;

pub use catalogue::{Catalogue, OptionEntry, PluginEntry, RuleEntry};
pub use check::check;
pub use ckpt_audit_compute::free_host_memory;
pub use ckpt_audit_compute::threads::settle_count as settle_thread_count;
pub use ckpt_audit_formats::{credentials, shell};
pub use ckpt_audit_recipe::Assignment;
pub use device::Device;
pub use diff::{Diff, Difference, Status, Version, diff};
pub use inspect::{Inspection, TensorRow, inspect};
pub use parts::{Cluster, Launcher, Part, Share, Sharing, scan_part};
pub use plugins::{PluginSources, Plugins, serve_plugin};
pub use policy::{Gate, PolicyFile};
pub use replay::{Engine, ReplayOptions, Replayed, RowChoice, Untried, next_fix, replay};
pub use report::{Allowed, Audited, Finding, Json, RecipeEntry, Report, SCHEMA, Skipped};
pub use row::{RowView, SequenceView, TokenView, show_row};
pub use run::{Ran, RunOptions, Watched, check_options, run};
pub use scaffold::{Language, NewPlugin, new_plugin};
pub use seen::{DataSeen, Lengths, Parameters};
pub use self_test::{SelfTest, self_test};
pub use timeline::{Health, Save, Timeline};

/// The parts of a [`Replayed`].
pub mod replayed {
    pub use crate::replay::{CapturedStep, Comparison, Parted};
    pub use ckpt_audit_replay::{Agreement, Fault, Fix, Magnitude, Phase, RowFigures, Run, Step, Verdict};
}

use std::path::PathBuf;

/// What to audit, and what else is known of the run.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// With none, a check takes the model and the data that the configs name.
    pub paths: Vec<PathBuf>,
    pub data: Option<PathBuf>,
    pub log: Option<PathBuf>,
    pub configs: Vec<PathBuf>,
    pub base: Option<PathBuf>,
    pub settings: Vec<Assignment>,
    pub device: Device,
    pub gate: Gate,
    pub sharing: Sharing,
    /// Whether to check a run's saves newest first, and stop at one that is healthy.
    pub latest: bool,
    /// Whether the report is to have [`figures`].
    pub figures: bool,
}

/// Told of long work, from any thread.
pub trait Progress: Sync {
    /// Begins a task of `total` bytes.
    fn start(&self, task: &str, total: u64);
    fn advance(&self, bytes: u64);
    /// Says how far a task has got that is counted in parts, such as layers, and not in bytes.
    fn stage(&self, _task: &str, _done: u64, _total: u64) {}
}
