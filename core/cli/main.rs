//! The `audit` command: arguments and rendering, nothing else.

#![forbid(unsafe_code)]

mod args;
mod progress;
mod render;
mod scaffold;

use std::io::{self, Write};
use std::process::ExitCode;

use ckpt_audit_engine::{self as engine, Plugins, ReplayOptions};
use clap::Parser;

use args::{Args, Command, Format, PluginsCommand};
use progress::Bar;
use render::{catalogue, findings, json, printable, replay, tensors, tokens};

/// Replay makes and drops large tensors all the time. The C library returns each to the kernel, and faulting the
/// pages in again takes as long as the arithmetic.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What a command has to say.
struct Outcome {
    output: String,
    /// What kept it from doing all of its job.
    errors: Vec<String>,
    has_findings: bool,
}

fn main() -> ExitCode {
    let args = Args::parse().settle();
    let supervised = engine::supervise(&args.options.plugin_sources(), || print(run(args)));
    ExitCode::from(supervised.unwrap_or_else(|crash| print(Err(crash))))
}

/// Gives the exit code.
fn print(outcome: Result<Outcome, String>) -> u8 {
    let Outcome { output, mut errors, has_findings } =
        outcome.unwrap_or_else(|error| Outcome::new(String::new(), vec![error]));
    match io::stdout().write_all(output.as_bytes()).and_then(|()| io::stdout().flush()) {
        // A reader such as `head` may leave early, and the exit code still stands.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            errors.push(format!("cannot write the report: {error}"))
        }
        _ => {}
    }
    for error in &errors {
        _ = writeln!(io::stderr(), "audit: {}", printable(error));
    }
    if errors.is_empty() { has_findings.into() } else { 2 }
}

impl Outcome {
    fn new(output: String, errors: Vec<String>) -> Self {
        Self { output, errors, has_findings: false }
    }
}

fn run(args: Args) -> Result<Outcome, String> {
    let options = &args.options;
    let plugins = || Plugins::load(&options.plugin_sources());
    let as_json = options.format == Format::Json;
    match args.command {
        None => {
            let report = engine::check(&options.request(args.paths), &plugins()?, &Bar::new())?;
            let has_findings = report.findings.iter().any(|finding| finding.severity >= options.fail_on.severity());
            let output = if as_json { json(&report) } else { findings::report(&report) };
            Ok(Outcome { output, errors: report.errors, has_findings })
        }
        Some(Command::Inspect { paths, row }) if options.data.is_some() => {
            let row = engine::show_row(&options.request(paths), row.unwrap_or(1))?;
            Ok(Outcome::new(if as_json { json(&row) } else { tokens::table(&row) }, Vec::new()))
        }
        Some(Command::Inspect { paths, .. }) => {
            let inspection = engine::inspect(&options.request(paths), &Bar::new())?;
            let output = if as_json { json(&inspection) } else { tensors::table(&inspection) };
            Ok(Outcome::new(output, inspection.errors))
        }
        Some(Command::Replay { path, steps, rows, fix }) => {
            let asked = ReplayOptions { steps, rows, fix };
            let replayed = engine::replay(&options.request(vec![path]), &asked, &plugins()?, &Bar::new())?;
            let output = if as_json { json(&replayed) } else { replay::report(&replayed) };
            Ok(Outcome { output, has_findings: !replayed.has_passed(&asked), errors: replayed.report.errors })
        }
        Some(Command::Explain { rule }) => {
            let rules = catalogue::find(&plugins()?, &rule)?;
            Ok(Outcome::new(if as_json { json(&rules) } else { rules.explain() }, Vec::new()))
        }
        Some(Command::Plugins { command: Some(PluginsCommand::New { name }) }) => {
            let written = engine::new_plugin(&name)?;
            Ok(Outcome::new(if as_json { json(&written) } else { scaffold::next_steps(&written) }, Vec::new()))
        }
        Some(Command::Plugins { command: None }) => {
            let listing = catalogue::list(&plugins()?);
            Ok(Outcome::new(if as_json { json(&listing) } else { listing.table() }, Vec::new()))
        }
    }
}
