//! The `audit` command: arguments and rendering, nothing else.

#![forbid(unsafe_code)]

mod args;
mod memory;
mod progress;
mod render;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use ckpt_audit_engine::{self as engine, Catalogue, Plugins, ReplayOptions, Request, RunOptions};

use args::{Args, Command, Format, Options, PluginsCommand, Question};
use progress::Bar;
use render::{Results, catalogue, diff, json, printable, private, scaffold, self_test, tensors, tokens};

/// What a command has to say.
struct Outcome {
    output: String,
    /// What kept it from doing all of its job.
    errors: Vec<String>,
    has_findings: bool,
}

fn main() -> ExitCode {
    memory::fit_address_space();
    engine::settle_thread_count();
    ExitCode::from(print(run(Args::read())))
}

/// Does a job that needs the plugins, and then lets them end.
fn with_plugins(options: &Options, job: impl FnOnce(&Plugins) -> Result<Outcome, String>) -> Result<Outcome, String> {
    let plugins = Plugins::load(&options.plugin_sources())?;
    let mut outcome = job(&plugins).unwrap_or_else(|error| Outcome::new(String::new(), vec![error]));
    let mut failures = plugins.close();
    failures.retain(|failure| !outcome.errors.contains(failure));
    outcome.errors.extend(failures);
    Ok(outcome)
}

fn watch(asked: &RunOptions, options: &Options) -> Result<Outcome, String> {
    let request = options.request(Vec::new())?;
    let nothing = |()| Outcome::new(String::new(), Vec::new());
    let trial = with_plugins(options, |plugins| engine::check_options(&request, plugins).map(nothing))?;
    if !trial.errors.is_empty() {
        return Ok(trial);
    }
    let ran = engine::run(asked)?;
    with_plugins(options, |plugins| {
        let mut replayed = ran.report(&request, plugins, &Bar::new())?;
        private::withhold(&mut replayed.report, options.shows_rows());
        let (report, catalogue) = (&replayed.report, &Catalogue::of(plugins));
        let with_replay = Some(&replayed).filter(|it| it.baseline.is_some());
        let output = Results { report, replayed: with_replay, catalogue, shows_rows: options.shows_rows() }
            .render(options.format);
        Ok(Outcome { output, has_findings: report.has_failures(), errors: replayed.report.errors })
    })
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
    let (as_json, shows_rows) = (options.format == Format::Json, options.shows_rows());
    match args.command {
        None if let Some((share, folder)) = args.large.part.zip(args.large.parts.as_ref()) => {
            let part = engine::scan_part(&options.request(args.paths)?, share, folder, &Bar::new())?;
            let summary = if as_json { json(&part) } else { printable(&part.to_string()) + "\n" };
            Ok(Outcome::new(part.line.unwrap_or(summary), Vec::new()))
        }
        None => with_plugins(options, |plugins| {
            let (latest, sharing) = (args.large.latest, args.large.sharing(options.python.as_deref()));
            let mut report =
                engine::check(&Request { latest, sharing, ..options.request(args.paths)? }, plugins, &Bar::new())?;
            private::withhold(&mut report, shows_rows);
            let results = Results { report: &report, replayed: None, catalogue: &Catalogue::of(plugins), shows_rows };
            let output = results.render(options.format);
            Ok(Outcome { output, has_findings: report.has_failures(), errors: report.errors })
        }),
        Some(Command::Inspect { paths, row }) if options.data.is_some() => {
            let row = engine::show_row(&options.request(paths)?, row.unwrap_or(1))?;
            Ok(Outcome::new(if as_json { json(&row) } else { tokens::table(&row) }, Vec::new()))
        }
        Some(Command::Inspect { paths, .. }) => {
            let inspection = engine::inspect(&options.request(paths)?, &Bar::new())?;
            let output = if as_json { json(&inspection) } else { tensors::table(&inspection) };
            Ok(Outcome::new(output, inspection.errors))
        }
        Some(Command::Replay { path, steps, rows, fix, engine, trust_remote_code, not_kept }) => {
            with_plugins(options, |plugins| {
                let (engine, python) = (engine.engine(), options.python.clone());
                let asked = ReplayOptions { steps, rows, fix, engine, python, trusts_remote_code: trust_remote_code };
                let mut replayed = engine::replay(&options.request(vec![path])?, &asked, plugins, &Bar::new())?;
                not_kept.iter().for_each(|folder| replayed.report.leave_out_folder(folder));
                private::withhold(&mut replayed.report, shows_rows);
                let catalogue = &Catalogue::of(plugins);
                let results = Results { report: &replayed.report, replayed: Some(&replayed), catalogue, shows_rows };
                let output = results.render(options.format);
                Ok(Outcome { output, has_findings: !replayed.has_passed(), errors: replayed.report.errors })
            })
        }
        Some(Command::Run { steps, keep, on_fault, command }) => {
            let (keep, flags) = (keep.as_deref(), options.as_flags());
            watch(&RunOptions { command: &command, steps, keep, on_fault: &on_fault, flags }, options)
        }
        Some(Command::Host { file, interpreter }) => {
            engine::serve_plugin(&file, &interpreter).map_err(|error| format!("{}: {error}", file.display()))?;
            Ok(Outcome::new(String::new(), Vec::new()))
        }
        Some(Command::Ask { question: Question::Room, .. }) => {
            Ok(Outcome::new(serde_json::json!(engine::free_host_memory()).to_string(), Vec::new()))
        }
        Some(Command::Ask { question: Question::NextFix, fix }) => {
            let about = io::read_to_string(io::stdin()).map_err(|error| error.to_string())?;
            Ok(Outcome::new(engine::next_fix(&about, &fix)?, Vec::new()))
        }
        Some(Command::Diff { before, after }) => {
            let compared = engine::diff(&options.request(vec![before, after])?, &Bar::new())?;
            let output = if as_json { json(&compared) } else { diff::report(&compared) };
            let has_findings = compared.failures().next().is_some();
            Ok(Outcome { output, has_findings, errors: compared.errors })
        }
        Some(Command::Explain { rule }) => with_plugins(options, |plugins| {
            let all = Catalogue::of(plugins);
            let rules = all.named(&rule)?;
            let output = if as_json { json(&BTreeMap::from([("rules", &rules)])) } else { catalogue::explain(&rules) };
            Ok(Outcome::new(output, Vec::new()))
        }),
        Some(Command::Plugins { command: Some(PluginsCommand::New { name, lang }) }) => {
            let written = engine::new_plugin(&name, lang.language())?;
            Ok(Outcome::new(if as_json { json(&written) } else { scaffold::next_steps(&written) }, Vec::new()))
        }
        Some(Command::Plugins { command: None }) => with_plugins(options, |plugins| {
            let all = Catalogue::of(plugins);
            Ok(Outcome::new(if as_json { json(&all) } else { catalogue::listing(&all) }, Vec::new()))
        }),
        Some(Command::SelfTest) => {
            let tested = engine::self_test(options.device)?;
            Ok(Outcome::new(if as_json { json(&tested) } else { self_test::summary(&tested) }, tested.errors))
        }
        Some(Command::Completions { shell }) => Ok(Outcome::new(Args::completions(shell), Vec::new())),
    }
}
