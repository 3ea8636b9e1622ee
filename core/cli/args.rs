use std::borrow::Cow;
use std::ffi::OsString;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ckpt_audit_engine::{
    Assignment, Cluster, Device, Engine, Gate, Language, Launcher, PluginSources, PolicyFile, Request, RowChoice,
    Share, Sharing, credentials,
};
use ckpt_audit_sdk::Severity;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum, ValueHint};
use clap_complete::Shell;

const EXIT_CODES: &str = "\
Exit codes:
  0  everything was read, and nothing reaches --fail-on
  1  findings; a damaged checkpoint is one. Replay: the run is not finite, or the --fix is not confirmed
  2  the job could not be done";

/// Finds out why a fine-tune's loss is NaN, or is about to be, from its checkpoint, config and data.
#[derive(Debug, Parser)]
#[command(name = "audit", version, arg_required_else_help = true, disable_help_subcommand = true, after_help = EXIT_CODES)]
#[command(
    override_usage = "audit [OPTIONS] <PATH>...\n       audit [OPTIONS] --config <FILE>\n       audit [OPTIONS] <COMMAND>"
)]
pub struct Args {
    /// Checkpoint files, folders of them, URLs, or ids of cached models [default: the model and data that --config names]
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub large: Large,
}

/// The options of a check alone.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Large runs")]
pub struct Large {
    /// Check a run's saves newest first, and stop at the first healthy one
    #[arg(long, conflicts_with = "parts")]
    pub latest: bool,
    /// Scan only this share of the bytes, counted from 0, and write it to --parts
    #[arg(long, value_name = "I/N", requires = "parts")]
    pub part: Option<Share>,
    /// Where the parts are. Without --part, join them and run the plugins
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub parts: Option<PathBuf>,
    /// Scan in parts on a running cluster, and join them
    #[arg(long, value_parser = ["ray", "slurm"], conflicts_with = "parts")]
    cluster: Option<String>,
    /// How many parts --cluster scans [default: one for each node, or 8 outside a Slurm job]
    #[arg(long, value_name = "N", requires = "cluster")]
    workers: Option<NonZeroU64>,
}

impl Large {
    pub fn sharing(&self, python: Option<&Path>) -> Sharing {
        let on = |launcher| {
            Sharing::Cluster(Cluster { launcher, workers: self.workers, python: python.map(Path::to_owned) })
        };
        match self.cluster.as_deref() {
            Some("ray") => on(Launcher::Ray),
            Some(_) => on(Launcher::Slurm),
            None => self.parts.clone().map_or(Sharing::Alone, Sharing::Parts),
        }
    }
}

impl Args {
    /// The process's arguments. Exits with help, or with a usage error.
    pub fn read() -> Self {
        Self::parse_either_way().and_then(Self::settle).unwrap_or_else(|error| {
            // A usage error quotes what was typed.
            if let Cow::Owned(redacted) = credentials::redact(&error.to_string()) {
                eprint!("{redacted}");
                std::process::exit(error.exit_code());
            }
            error.exit()
        })
    }

    /// Many a run's folder is called `run`. With no command after `--`, that is what the word means.
    fn parse_either_way() -> Result<Self, clap::Error> {
        let is_command = std::env::args_os().any(|word| word == "--" || word == "--help" || word == "-h");
        let mut command = Self::command();
        if !is_command && Path::new("run").exists() {
            command = command.mut_subcommand("run", |run| run.name("run --").hide(true));
        }
        Self::from_arg_matches(&command.try_get_matches()?)
    }

    /// Refuses arguments that do not fit together.
    fn settle(self) -> Result<Self, clap::Error> {
        let runs_rules = matches!(self.command, None | Some(Command::Replay { .. } | Command::Run { .. }));
        let mistake = match (&self.command, self.paths.is_empty()) {
            (None, true) if self.options.config.is_empty() && self.options.log.is_none() => {
                "give a checkpoint file or folder, or a --config that names one"
            }
            (Some(_), false) => "the command comes before its paths",
            (Some(_), _) if self.large.latest || self.large.parts.is_some() || self.large.cluster.is_some() => {
                "--latest, --parts and --cluster are for `audit PATH`"
            }
            _ if runs_rules => return Ok(self),
            _ if !matches!(self.options.format, Format::Table | Format::Json) => {
                "junit, sarif and html are for `audit PATH`, `audit run` and `audit replay`; use --format table or json"
            }
            _ if self.options.log.is_some() => "this command runs no rule, so --log would not be read",
            _ if !self.options.require.is_empty() => "this command runs no rule, so --require could not be met",
            _ => return Ok(self),
        };
        Err(Self::command().error(ErrorKind::ArgumentConflict, mistake))
    }

    pub fn completions(shell: Shell) -> String {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "audit", &mut script);
        String::from_utf8_lossy(&script).into_owned()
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
        /// The rows of --data to train on: line numbers such as 7,40-43, or longest. With all, each is run by itself
        /// and ranked [default: those that a Trainer took next, or from the first]
        #[arg(long)]
        rows: Option<RowChoice>,
        /// A change of setting to judge. May repeat, to make one fix. With none, a failed run searches for one
        #[arg(long, value_name = "KEY=VALUE")]
        fix: Vec<Assignment>,
        /// What takes the steps
        #[arg(long, value_enum, default_value_t)]
        engine: EngineName,
        /// Let the PyTorch engine run the Python code that comes with the model
        #[arg(long)]
        trust_remote_code: bool,
        /// A temporary folder, to leave out of the report's paths
        #[arg(long, hide = true)]
        not_kept: Option<PathBuf>,
    },
    /// Watch an unchanged PyTorch training command: check it before its first update, and explain a step that breaks
    #[command(override_usage = "audit run [OPTIONS] -- <COMMAND>...")]
    Run {
        /// End the command after this many updates
        #[arg(long, value_name = "N")]
        steps: Option<NonZeroU64>,
        /// Keep the step that fails in this folder
        #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
        keep: Option<PathBuf>,
        /// What to do at a step that would ruin the weights
        #[arg(long, value_name = "ACTION", value_parser = ["stop", "skip", "warn"], default_value = "stop")]
        on_fault: String,
        /// The training command and its arguments
        #[arg(last = true, required = true, value_hint = ValueHint::CommandWithArguments)]
        command: Vec<OsString>,
    },
    /// Answer the Python package
    #[command(hide = true, name = "for-python")]
    Ask {
        question: Question,
        #[arg(long)]
        fix: Vec<Assignment>,
    },
    /// Be a plugin's process
    #[command(hide = true, name = "for-plugin")]
    Host { file: PathBuf, interpreter: Vec<OsString> },
    /// Show what was added, removed, retyped or left untouched between two checkpoints, and what moved most
    Diff {
        /// The earlier checkpoint
        #[arg(value_name = "A")]
        before: PathBuf,
        /// The later checkpoint, in any format
        #[arg(value_name = "B")]
        after: PathBuf,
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
    /// Check each of a GPU's kernels against the CPU
    SelfTest,
    /// Print a shell's completion script
    Completions { shell: Shell },
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Question {
    /// How many bytes of memory are free
    Room,
    /// Which change to try next on the step that stdin describes
    NextFix,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum EngineName {
    /// The native engine where it implements the run, and otherwise PyTorch
    #[default]
    Auto,
    /// audit's own, which needs no Python
    Native,
    /// PyTorch, with transformers, PEFT, TRL and bitsandbytes
    Torch,
    /// Both, compared module by module
    Both,
}

impl EngineName {
    pub fn engine(self) -> Engine {
        match self {
            Self::Auto => Engine::Auto,
            Self::Native => Engine::Native,
            Self::Torch => Engine::Torch,
            Self::Both => Engine::Both,
        }
    }
}

#[derive(Debug, Subcommand)]
pub enum PluginsCommand {
    /// Write a plugin, with a working rule and its tests, in a new folder
    New {
        /// The name of the plugin and of its folder, such as my-checks
        name: String,
        /// The language to write it in
        #[arg(long, value_enum, default_value_t)]
        lang: LanguageName,
    },
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum LanguageName {
    Python,
    C,
    #[default]
    Rust,
}

impl LanguageName {
    pub fn language(self) -> Language {
        match self {
            Self::Python => Language::Python,
            Self::C => Language::C,
            Self::Rust => Language::Rust,
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Training data: JSON, CSV, Parquet, Arrow, or a batch saved as .pt or safetensors
    #[arg(long, global = true, value_name = "FILE", help_heading = "About the run")]
    pub data: Option<PathBuf>,
    /// The run's log: trainer_state.json, TensorBoard events, CSV or JSON Lines [default: the one beside the saves]
    #[arg(long, global = true, value_name = "FILE", help_heading = "About the run")]
    log: Option<PathBuf>,
    /// A JSON, YAML, TOML or Python config, or a launch script; it is never run. May repeat
    #[arg(long, global = true, value_name = "FILE", help_heading = "About the run")]
    config: Vec<PathBuf>,
    /// The base model of an adapter
    #[arg(long, global = true, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "About the run")]
    base: Option<PathBuf>,
    /// A training setting, such as dtype=float16 or lr=3e-5. May repeat
    #[arg(long, global = true, value_name = "KEY=VALUE", help_heading = "About the run")]
    set: Vec<Assignment>,

    /// How to print the result; junit, sarif and html are for a check, a run or a replay
    #[arg(long, global = true, value_enum, default_value_t)]
    pub format: Format,
    /// Put the text of training rows in html, junit and sarif reports
    #[arg(long, global = true)]
    show_rows: bool,
    /// Where to compute: cpu, cuda[:N] or auto; for the PyTorch engine, any device that it has
    #[arg(long, global = true, default_value = "auto")]
    pub device: Device,

    /// The least severity that gives exit code 1 [default: the policy's, or error; for diff, none]
    #[arg(long, global = true, value_enum, value_name = "SEVERITY", help_heading = "Gate")]
    fail_on: Option<FailOn>,
    /// Exit 2 unless this rule or plugin could run. May repeat
    #[arg(long, global = true, value_name = "RULE_OR_PLUGIN", help_heading = "Gate")]
    require: Vec<String>,
    /// Which rules run, their severities and options, and known findings [default: ./audit.toml]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Gate")]
    policy: Option<PathBuf>,
    /// Do not read ./audit.toml
    #[arg(long, global = true, conflicts_with = "policy", help_heading = "Gate")]
    no_policy: bool,

    /// Load this plugin: a shared library or a Python file. May repeat
    #[arg(long, global = true, value_name = "FILE", help_heading = "Plugins")]
    plugin: Vec<PathBuf>,
    /// Load every libaudit_plugin_* and audit_plugin_*.py in this folder. May repeat
    #[arg(long, global = true, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Plugins")]
    plugin_dir: Vec<PathBuf>,
    /// Leave out the built-in plugins
    #[arg(long, global = true, help_heading = "Plugins")]
    no_builtin: bool,
    /// Stop a plugin that goes this long without progress; 0 for never
    #[arg(long, global = true, value_name = "SECONDS", default_value = "60", value_parser = seconds, help_heading = "Plugins")]
    plugin_timeout: Duration,
    /// The Python of plugins and of replay's PyTorch engine [default: the one beside audit, or python3]
    #[arg(long, global = true, value_name = "EXE", help_heading = "Plugins")]
    pub python: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok()).ok_or("give a number of seconds")
}

impl Options {
    pub fn request(&self, paths: Vec<PathBuf>) -> Result<Request, String> {
        Request {
            paths,
            data: self.data.clone(),
            log: self.log.clone(),
            configs: self.config.clone(),
            base: self.base.clone(),
            settings: self.set.clone(),
            device: self.device,
            gate: self.gate(),
            figures: self.format == Format::Html,
            ..Request::default()
        }
        .located()
    }

    /// Those that decide a check's findings, for the checks that a training process makes by itself.
    pub fn as_flags(&self) -> Vec<String> {
        let of_paths =
            |flag: &str, paths: &[PathBuf]| paths.iter().map(|it| format!("--{flag}={}", it.display())).collect();
        let when = |is_set: bool, flag: &str| is_set.then(|| flag.to_owned()).into_iter().collect();
        let flags: [Vec<String>; 13] = [
            of_paths("data", self.data.as_slice()),
            of_paths("config", &self.config),
            of_paths("base", self.base.as_slice()),
            of_paths("policy", self.policy.as_slice()),
            of_paths("plugin", &self.plugin),
            of_paths("plugin-dir", &self.plugin_dir),
            of_paths("python", self.python.as_slice()),
            vec![format!("--plugin-timeout={}", self.plugin_timeout.as_secs_f64())],
            self.set.iter().map(|it| format!("--set={}={}", it.key, it.value)).collect(),
            self.require.iter().map(|name| format!("--require={name}")).collect(),
            self.fail_on.iter().map(|it| format!("--fail-on={}", it.severity())).collect(),
            when(self.no_policy, "--no-policy"),
            when(self.no_builtin, "--no-builtin"),
        ];
        flags.concat()
    }

    /// A table or JSON stays with whoever has the data, and the other formats are made to be passed on.
    pub fn shows_rows(&self) -> bool {
        self.show_rows || matches!(self.format, Format::Table | Format::Json)
    }

    fn gate(&self) -> Gate {
        let unnamed = if self.no_policy { PolicyFile::None } else { PolicyFile::Usual };
        Gate {
            file: self.policy.clone().map_or(unnamed, PolicyFile::Named),
            require: self.require.clone(),
            fail_on: self.fail_on.map(FailOn::severity),
        }
    }

    pub fn plugin_sources(&self) -> PluginSources {
        PluginSources {
            files: self.plugin.clone(),
            folders: self.plugin_dir.clone(),
            no_builtin: self.no_builtin,
            timeout: Some(self.plugin_timeout).filter(|timeout| !timeout.is_zero()),
            python: self.python.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Junit,
    Sarif,
    Html,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FailOn {
    Error,
    Warning,
}

impl FailOn {
    fn severity(self) -> Severity {
        match self {
            Self::Error => Severity::Error,
            Self::Warning => Severity::Warning,
        }
    }
}
