//! `audit run`: starts a training command with the Python package in its way, and reports on the steps that it leaves.
//!
//! The training process does the watching, and has the binary check its first step and choose fixes as it goes. The
//! two speak through files in one temporary folder.

mod command;

use std::ffi::OsString;
use std::fs;
use std::num::NonZeroU64;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use ckpt_audit_sdk::Value;
use ckpt_audit_store as store;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tempfile::TempDir;

use crate::check::Auditor;
use crate::{Device, Gate, Plugins, Progress, ReplayOptions, Replayed, Report, Request, check, python, replay};

/// What a finding in the run's own losses is said to be in.
const WATCHED: &str = "the watched run";

pub struct RunOptions<'a> {
    pub command: &'a [OsString],
    pub steps: Option<NonZeroU64>,
    pub keep: Option<&'a Path>,
    pub on_fault: &'a str,
    /// The options of a check.
    pub flags: Vec<String>,
}

/// What was seen of the command.
#[derive(Debug, Default, Serialize)]
pub struct Watched {
    /// By the process that made most.
    pub updates: u64,
    /// How many steps broke.
    pub faults: u64,
    /// How many had a loss that was not finite, and finite gradients.
    pub harmless: u64,
    /// `None` if a signal ended it.
    pub exit_code: Option<i32>,
    /// Whether audit ended it, for `--steps` or at a fault.
    pub was_ended: bool,
    /// Where the step that failed is.
    pub kept: Option<String>,
    #[serde(skip)]
    pub could_keep: bool,
}

/// What one training process has said of itself.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    updates: u64,
    faults: u64,
    harmless: u64,
    wants_end: bool,
}

/// A command that has ended.
pub struct Ran {
    folder: TempDir,
    keep: Option<PathBuf>,
    status: ExitStatus,
    was_ended: bool,
}

struct Silent;

impl Progress for Silent {
    fn start(&self, _task: &str, _total: u64) {}
    fn advance(&self, _bytes: u64) {}
}

/// Refuses a policy, config or plugin now, and not after the model has loaded.
pub fn check_options(request: &Request, plugins: &Plugins) -> Result<(), String> {
    let is_absent = |path: &&PathBuf| !store::exists(path);
    if let Some(path) = request.data.iter().chain(&request.base).find(is_absent) {
        return Err(format!("{}: there is no such file or folder; check the path", path.display()));
    }
    Auditor::new(&Request { device: Device::Cpu, ..request.clone() }, plugins, &Silent).map(drop)
}

pub fn run(options: &RunOptions) -> Result<Ran, String> {
    options.keep.map_or(Ok(()), require_free)?;
    let folder = python::unpack("_run/sitecustomize.py", "sitecustomize.py")?;
    let root = folder.path();
    let prepare = || {
        ["status", "steps"].iter().try_for_each(|name| fs::create_dir(root.join(name)))?;
        let keep = options.keep.map_or(Ok(root.join("steps/step")), std::path::absolute)?;
        let asked = json!({
            "flags": options.flags,
            "folder": std::env::current_dir()?.to_string_lossy(),
            "keep": keep.to_string_lossy(),
            "steps": options.steps,
            "on_fault": options.on_fault,
        });
        fs::write(root.join("run.json"), asked.to_string())?;
        let mut path = root.join("python").into_os_string();
        path.extend(
            std::env::var_os("PYTHONPATH").filter(|it| !it.is_empty()).map(|it| [":".into(), it]).into_iter().flatten(),
        );
        let mut command = Command::new(&options.command[0]);
        command.args(&options.command[1..]).stdout(std::io::stderr());
        command.env("PYTHONPATH", path).env("AUDIT_RUN", root).env("AUDIT_BINARY", std::env::current_exe()?);
        command::run(&mut command, || statuses(root).any(|it| it.wants_end))
    };
    let name = options.command[0].to_string_lossy();
    let (status, was_ended) =
        prepare().map_err(|error| format!("cannot run {name}: {error}; check the command after --"))?;
    Ok(Ran { folder, keep: options.keep.map(Path::to_owned), status, was_ended })
}

/// An earlier step there would be mistaken for this run's, and anything else is the user's own.
fn require_free(keep: &Path) -> Result<(), String> {
    let is_step = |folder: &Path| folder.join(ckpt_audit_formats::captured::MANIFEST).exists();
    let is_free = match fs::read_dir(keep) {
        Ok(entries) => is_step(keep) || entries.flatten().all(|entry| is_step(&entry.path())),
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    };
    is_free
        .then_some(())
        .ok_or_else(|| format!("{}: it is neither empty nor a captured step; give --keep a new folder", keep.display()))
}

fn statuses(root: &Path) -> impl Iterator<Item = Status> {
    let files = fs::read_dir(root.join("status")).into_iter().flatten().flatten();
    files.filter_map(|file| serde_json::from_slice(&fs::read(file.path()).ok()?).ok())
}

/// Each process that trained has left its losses in a log. One finding stands for all the ranks.
fn judge_losses(log: PathBuf, request: &Request, plugins: &Plugins, progress: &dyn Progress, report: &mut Report) {
    let gate = Gate { require: Vec::new(), ..request.gate.clone() };
    let settings = request.settings.iter().filter(|it| it.key == "loss").cloned().collect();
    let of_log = Request { log: Some(log), device: Device::Cpu, gate, settings, ..Request::default() };
    let Ok(Report { mut findings, .. }) = check(&of_log, plugins, progress) else { return };
    findings.retain(|new| new.is_alarm() && report.findings.iter().all(|it| it.rule != new.rule));
    for mut finding in findings {
        finding.evidence.0 = Value::map(finding.evidence.0.entries().iter().filter(|(key, _)| key != "log").cloned());
        (finding.checkpoint, finding.file) = (WATCHED.to_owned(), WATCHED.to_owned());
        report.findings.push(finding);
    }
}

impl Ran {
    /// A check of the step that broke, with its replay, or else of those that the run began with.
    pub fn report(&self, request: &Request, plugins: &Plugins, progress: &dyn Progress) -> Result<Replayed, String> {
        let (root, steps) = (self.folder.path(), self.folder.path().join("steps"));
        let listed = |folder: &Path| {
            let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
            paths.sort();
            paths
        };
        let has_kept = root.join("kept").exists();
        let paths = match has_kept {
            true => vec![self.keep.clone().unwrap_or(steps.join("step"))],
            false => listed(&steps).into_iter().filter(|step| !listed(step).is_empty()).collect(),
        };
        let request = &Request { paths, device: Device::Cpu, ..request.clone() };
        let mut replayed = Replayed::default();
        if has_kept {
            let has_broken = |it: &Replayed| it.baseline.as_ref().is_some_and(|run| run.first_non_finite.is_some());
            let again = replay(request, &ReplayOptions::default(), plugins, progress);
            replayed = again.ok().filter(has_broken).unwrap_or_default();
        }
        if !request.paths.is_empty() {
            replayed.report = check(request, plugins, progress)?;
        }
        if request.log.is_none() {
            let logs = listed(&steps).into_iter().filter(|path| path.is_file());
            logs.for_each(|log| judge_losses(log, request, plugins, progress, &mut replayed.report));
        }
        replayed.report.sort_findings();
        replayed.report.leave_out_folder(&steps);

        let most = |count: fn(Status) -> u64| statuses(root).map(count).max().unwrap_or(0);
        let watched = Watched {
            updates: most(|it| it.updates),
            faults: most(|it| it.faults),
            harmless: most(|it| it.harmless),
            exit_code: self.status.code().filter(|_| !self.was_ended),
            was_ended: self.was_ended,
            kept: self.keep.as_ref().filter(|_| has_kept).map(|path| path.display().to_string()),
            could_keep: has_kept && self.keep.is_none(),
        };
        let unexplained = self.why_unexplained(&watched, !request.paths.is_empty());
        if !replayed.report.has_failures() {
            unexplained.into_iter().for_each(|why| replayed.report.fail(why));
        }
        replayed.report.run = Some(watched);
        Ok(replayed)
    }

    /// Why a run with no finding is no pass.
    fn why_unexplained(&self, watched: &Watched, has_steps: bool) -> Option<String> {
        let note = |name: &str| fs::read_to_string(self.folder.path().join(name)).ok();
        let updates = ckpt_audit_sdk::text::count(watched.updates, "update");
        Some(match (self.status.code(), self.status.signal()) {
            _ if let Some(said) = note("not-kept") => format!("{said} Free some space, or set TMPDIR or --keep"),
            (Some(code @ 1..), _) if !self.was_ended => {
                format!("the command failed with code {code} after {updates}, and no NaN was the cause; see its output")
            }
            (_, Some(signal)) if !self.was_ended => format!("signal {signal} ended the command after {updates}"),
            _ if self.was_ended
                && let Some(said) = note("kept").filter(|_| watched.faults > 0) =>
            {
                format!("the command was ended because {said} No rule that is turned on explains it")
            }
            _ if watched.updates > 0 && has_steps => return None,
            _ if watched.updates > 0 => {
                "its first step could not be written, so no rule ran; free some space, or set TMPDIR".to_owned()
            }
            _ if let Some(why) = note("cannot-watch") => {
                format!("no update was seen: {why}; it takes Python 3.10 and PyTorch 2.4")
            }
            _ if note("saw-torch").is_some() => {
                "no update was seen: the command ended before any torch.optim.Optimizer took a step. If it trains on \
                 another machine or in a container, put `audit run --` there"
                    .to_owned()
            }
            _ => format!(
                "no update was seen: {}. A script that sets PYTHONPATH has to keep it, as in PYTHONPATH=src:$PYTHONPATH, \
                 and python -E and -I ignore it. Under srun or docker, put `audit run --` inside",
                if note("saw-python").is_some() {
                    "no Python that was watched imported torch"
                } else {
                    "no Python was watched"
                }
            ),
        })
    }
}
