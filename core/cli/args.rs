use std::num::NonZeroUsize;
use std::path::PathBuf;

use ckpt_audit_engine::{Assignment, Device, PluginSources, Request, RowChoice};
use ckpt_audit_sdk::Severity;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};

const EXIT_CODES: &str = "\
Exit codes:
  0  everything was read, and nothing reaches --fail-on
  1  findings; a damaged checkpoint is one. Replay: the run is not finite, or the --fix is not confirmed
  2  the job could not be done";

/// Finds out why a fine-tune's loss is NaN, or is about to be, from its checkpoint, config and data.
#[derive(Debug, Parser)]
#[command(name = "audit", version, arg_required_else_help = true, disable_help_subcommand = true, after_help = EXIT_CODES)]
#[command(override_usage = "audit [OPTIONS] <PATH>...\n       audit [OPTIONS] <COMMAND>")]
pub struct Args {
    /// Checkpoint files, or folders of them
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub options: Options,
}

impl Args {
    /// Exits with a usage error unless there are either paths or a command.
    pub fn settle(self) -> Self {
        match (&self.command, self.paths.is_empty()) {
            (None, true) => {
                Self::command().error(ErrorKind::MissingRequiredArgument, "give a checkpoint file or folder").exit()
            }
            (Some(_), false) => {
                Self::command().error(ErrorKind::ArgumentConflict, "the command comes before its paths").exit()
            }
            _ => self,
        }
    }
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List tensors with their statistics, or show a data row's tokens
    Inspect {
        /// Checkpoint files, or folders of them
        #[arg(value_name = "PATH", required_unless_present = "data")]
        paths: Vec<PathBuf>,
        /// The row of --data to show, by line number; PATH then gives the tokenizer [default: 1]
        #[arg(long, value_name = "N", requires = "data", value_parser = clap::value_parser!(u64).range(1..))]
        row: Option<u64>,
    },
    /// Run training steps, find where they break, and prove a fix
    Replay {
        /// A checkpoint, or the model that training starts from
        path: PathBuf,
        /// How many optimizer steps to run
        #[arg(long, value_name = "N", default_value = "1")]
        steps: NonZeroUsize,
        /// The rows of --data to train on: line numbers such as 7,40-43, or longest [default: from the first]
        #[arg(long)]
        rows: Option<RowChoice>,
        /// A change of setting to judge. May repeat, to make one fix. With none, a failed run searches for one
        #[arg(long, value_name = "KEY=VALUE")]
        fix: Vec<Assignment>,
    },
    /// Say what a rule checks, why it matters and what to do
    Explain {
        /// A rule, such as nan-scan/non-finite or non-finite, or a plugin for all of its rules
        rule: String,
    },
    /// List the plugins and their rules, or start one of your own
    Plugins {
        #[command(subcommand)]
        command: Option<PluginsCommand>,
    },
}

#[derive(Debug, Subcommand)]
pub enum PluginsCommand {
    /// Write a plugin's Rust crate, with a working rule and its tests, in a new folder
    New {
        /// The name of the plugin and of its folder, such as my-checks
        name: String,
    },
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Training data: JSON Lines, a JSON array, or a batch saved as .pt or safetensors
    #[arg(long, global = true, value_name = "FILE", help_heading = "About the run")]
    pub data: Option<PathBuf>,
    /// A JSON, YAML, TOML or Python config, or a launch script; it is never run. May repeat
    #[arg(long, global = true, value_name = "FILE", help_heading = "About the run")]
    config: Vec<PathBuf>,
    /// The base model of an adapter
    #[arg(long, global = true, value_name = "DIR", help_heading = "About the run")]
    base: Option<PathBuf>,
    /// A training setting, such as dtype=float16 or lr=3e-5. May repeat
    #[arg(long, global = true, value_name = "KEY=VALUE", help_heading = "About the run")]
    set: Vec<Assignment>,

    /// How to print the result
    #[arg(long, global = true, value_enum, default_value_t)]
    pub format: Format,
    /// The least severity that gives exit code 1
    #[arg(long, global = true, value_enum, default_value_t, value_name = "SEVERITY")]
    pub fail_on: FailOn,
    /// Where to compute: cpu, cuda[:N] or auto
    #[arg(long, global = true, default_value = "auto")]
    device: Device,

    /// Load this plugin. May repeat
    #[arg(long, global = true, value_name = "FILE", help_heading = "Plugins")]
    plugin: Vec<PathBuf>,
    /// Load every libaudit_plugin_* in this folder. May repeat
    #[arg(long, global = true, value_name = "DIR", help_heading = "Plugins")]
    plugin_dir: Vec<PathBuf>,
    /// Leave out the built-in plugins
    #[arg(long, global = true, help_heading = "Plugins")]
    no_builtin: bool,
}

impl Options {
    pub fn request(&self, paths: Vec<PathBuf>) -> Request {
        Request {
            paths,
            data: self.data.clone(),
            configs: self.config.clone(),
            base: self.base.clone(),
            settings: self.set.clone(),
            device: self.device,
        }
    }

    pub fn plugin_sources(&self) -> PluginSources {
        PluginSources { files: self.plugin.clone(), folders: self.plugin_dir.clone(), no_builtin: self.no_builtin }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum FailOn {
    #[default]
    Error,
    Warning,
}

impl FailOn {
    pub fn severity(self) -> Severity {
        match self {
            Self::Error => Severity::Error,
            Self::Warning => Severity::Warning,
        }
    }
}
