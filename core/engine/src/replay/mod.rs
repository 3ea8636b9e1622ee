//! Checks one checkpoint, then trains it for some steps and judges fixes.

mod captured;
mod compare;
mod course;
mod dequantize;
mod fidelity;
mod model;
mod pytorch;
mod rows;
mod states;
mod trials;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ckpt_audit_data::Dataset;
use ckpt_audit_formats::captured::manifest;
use ckpt_audit_recipe::{Given, advise};
use ckpt_audit_replay::{Assignments, Caveats, Error, Fix, Places, Replay, RowFigures, Run, Search, Verdict};
use ckpt_audit_sdk::text::count;
use serde::Serialize;

use crate::check::Auditor;
use crate::device::places;
use crate::figures::Gallery;
use crate::single::the_checkpoint;
use crate::subject::Subject;
use crate::{Assignment, Device, Plugins, Progress, Report, Request};
pub use captured::CapturedStep;
pub use compare::{Comparison, Parted};
use course::Resumed;
use model::Model;
pub use rows::RowChoice;
pub use trials::next_fix;

/// Settings that decide how a row becomes tokens, so that a fix to one needs the data read again.
const TOKENIZING: [&str; 3] = ["supervise", "loss", "packing"];

const LIVE: &str = "For any PyTorch model, put `audit run --` before the training command";

/// What takes the steps of a model's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// The native one where that implements the run, and otherwise PyTorch.
    #[default]
    Auto,
    Native,
    Torch,
    /// The native one, with PyTorch's tensors compared against its own.
    Both,
}

#[derive(Clone, Debug)]
pub struct ReplayOptions {
    pub steps: NonZeroUsize,
    pub rows: Option<RowChoice>,
    /// Together, one fix. With none, a failed run searches for one.
    pub fix: Vec<Assignment>,
    pub engine: Engine,
    pub python: Option<PathBuf>,
    pub trusts_remote_code: bool,
}

impl Default for ReplayOptions {
    fn default() -> Self {
        let (steps, engine) = (NonZeroUsize::MIN, Engine::Auto);
        Self { steps, rows: None, fix: Vec::new(), engine, python: None, trusts_remote_code: false }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Replayed {
    /// `None` when no step could be run; the report's errors then say why.
    pub baseline: Option<Run>,
    pub fixes: Vec<Fix>,
    pub untried: Vec<Untried>,
    /// How many rows the data has. A run lists those that it used.
    pub total_rows: u64,
    /// From a Trainer's save, the number that the run logs the first step under.
    pub first_step: Option<u64>,
    /// How many steps lead from there to the run's next save, if they are taken in its own order.
    #[serde(skip)]
    pub steps_to_next_save: Option<u64>,
    /// Under `--rows all`, every row by itself.
    pub each_row: Option<Vec<RowFigures>>,
    /// `None` unless it is a captured step.
    pub captured: Option<CapturedStep>,
    /// The one that ran, unless it is a captured step.
    pub engine: Option<Engine>,
    /// Under `--engine both`, how PyTorch compares with the baseline.
    pub comparison: Option<Comparison>,
    /// What to do about a fault that PyTorch's operation shows.
    #[serde(skip)]
    pub advice: Option<String>,
    #[serde(flatten)]
    pub caveats: Caveats,
    /// Whether the fix was asked about, and not searched for.
    #[serde(skip)]
    is_fix_given: bool,
    #[serde(flatten)]
    pub report: Report,
}

/// A change that the search could not run.
#[derive(Debug, Serialize)]
pub struct Untried {
    pub change: Assignments,
    pub reason: String,
}

impl Replayed {
    /// The changes that the findings suggest.
    fn suggested(&self) -> Vec<Assignments> {
        self.report.findings.iter().map(|finding| Assignments(finding.change.0.entries().to_vec())).collect()
    }

    fn take(&mut self, search: Search) {
        self.fixes = search.fixes;
        self.untried = search.untried.into_iter().map(|(change, reason)| Untried { change, reason }).collect();
    }

    /// What the run's own log calls a replayed step.
    pub fn number_of(&self, step: usize) -> u64 {
        self.first_step.or(self.captured.as_ref().and_then(|it| it.step)).unwrap_or(0).saturating_add(step as u64)
    }

    /// The fix to use: the last that is confirmed.
    pub fn confirmed(&self) -> Option<&Fix> {
        self.fixes.iter().rfind(|fix| fix.verdict == Verdict::Confirmed)
    }

    /// Whether the fix that was asked about is confirmed or, with none, the run stayed finite and did not diverge.
    pub fn has_passed(&self) -> bool {
        match self.is_fix_given {
            _ if self.comparison.as_ref().is_some_and(|it| it.parted.is_some()) => false,
            false => self.baseline.as_ref().is_some_and(Run::is_sound),
            true => self.confirmed().is_some(),
        }
    }
}

/// An error means that not even the static checks could be run.
pub fn replay(
    request: &Request,
    options: &ReplayOptions,
    plugins: &Plugins,
    progress: &dyn Progress,
) -> Result<Replayed, String> {
    ckpt_audit_compute::threads::join_the_pool();
    let is_native =
        matches!(options.engine, Engine::Auto | Engine::Native) && !matches!(request.device, Device::Other(_));
    if options.rows == Some(RowChoice::All) && !(options.fix.is_empty() && is_native && options.steps.get() == 1) {
        return Err(
            "--rows all takes no step, and needs the native engine; leave out --steps, --fix and --engine, and \
                    change settings with --set"
                .to_owned(),
        );
    }
    let pytorch_device = request.device;
    let is_pytorchs = matches!(options.engine, Engine::Torch | Engine::Both)
        || options.engine == Engine::Auto && matches!(pytorch_device, Device::Other(_));
    let request = &Request { device: if is_pytorchs { Device::Cpu } else { request.device }, ..request.clone() };
    // A driver takes about a second to start, which the static checks hide.
    let (checked, gpu) = request.device.beside_opening(|| {
        let mut auditor = Auditor::new(request, plugins, progress)?;
        let (opened, unread) = the_checkpoint(request.paths.first().ok_or("give the checkpoint to replay")?)?;
        unread.into_iter().for_each(|skipped| auditor.report.skip(skipped));
        if request.data.is_none() && manifest(&opened.files).is_none() {
            return Err(format!("replay needs rows to train on; add --data FILE. {LIVE}"));
        }
        let subject = auditor.prepare(opened)?;
        auditor.run_plugins(&subject);
        Ok((auditor, subject))
    });
    let (auditor, subject) = checked?;
    let given = Given::read(&request.configs, &request.settings).map_err(|error| error.to_string())?;
    let places = places(auditor.gpu(), gpu, progress);

    let mut replayed =
        Replayed { report: auditor.finish(), is_fix_given: !options.fix.is_empty(), ..Replayed::default() };
    let outcome = places.and_then(|(places, note)| {
        let outcome = Task {
            subject: &subject,
            given: &given,
            data: request.data.as_deref(),
            options,
            places: &places,
            pytorch_device,
            progress,
        }
        .run(&mut replayed);
        if let Some(baseline) = replayed.baseline.as_mut().filter(|baseline| !baseline.device.is_empty()) {
            replayed.report.device.clone_from(&baseline.device);
            baseline.notes.extend(note);
        }
        outcome
    });
    if let Err(error) = outcome {
        replayed.report.fail(error);
    }
    let mut gallery = Gallery::new(request);
    gallery.offer(subject, &replayed.report);
    gallery.draw(&mut replayed.report, progress);
    Ok(replayed)
}

struct Task<'a> {
    subject: &'a Subject,
    given: &'a Given,
    data: Option<&'a Path>,
    options: &'a ReplayOptions,
    places: &'a Places,
    pytorch_device: Device,
    progress: &'a dyn Progress,
}

impl Task<'_> {
    fn run(&self, replayed: &mut Replayed) -> Result<(), String> {
        match (manifest(self.subject.files()), self.data) {
            (Some(manifest), _) => self.run_captured(&manifest.metadata, replayed),
            (None, data) => self.run_model(data.ok_or("replay needs --data")?, replayed),
        }?;
        for fix in replayed.fixes.iter_mut() {
            if let Some((first, fault)) = replayed.first_step.zip(fix.run.first_non_finite.as_ref()) {
                fix.reason = format!("not finite in step {}, {}", first + fault.step as u64, fault.phase.name());
            }
        }
        for fix in replayed.fixes.iter_mut().filter(|fix| fix.verdict == Verdict::Confirmed) {
            fix.how_to_apply = advise(&self.subject.tables.recipe, &fix.change.0);
        }
        Ok(())
    }

    fn change(&self) -> Assignments {
        self.options.fix.iter().map(|it| (it.key.clone(), it.value.clone())).collect()
    }

    fn run_model(&self, data: &Path, replayed: &mut Replayed) -> Result<(), String> {
        let Self { subject, options, .. } = *self;
        let has_config = subject.files().any(|file| file.name() == "config.json" || file.is_damaged());
        let model = Model::new(subject).map_err(|error| if has_config { error } else { format!("{error}. {LIVE}") })?;
        let (mut caveats, unimplemented) = fidelity::of_configs(self.given, subject)?;
        let suggested = replayed.suggested();
        let recipe = &subject.tables.recipe;
        let change = self.change();
        let fixed_recipe = change.applied_to(recipe);
        let mut resumed = Resumed::new(subject, options);
        let wanted = rows::Wanted::new(options, [recipe, &fixed_recipe], resumed.sampler.as_ref());
        let rows = wanted.read(subject.data.as_ref().ok_or("replay needs --data")?, recipe, self.progress)?;
        let is_repacked = recipe.get("packing").is_some() && !change.get("max_length").is_null();
        let mut reread = None;
        if is_repacked || TOKENIZING.iter().any(|key| !change.get(key).is_null()) {
            let data = Dataset::open(data, &subject.folders, &fixed_recipe).map_err(|error| error.to_string())?;
            reread = Some(wanted.read(&data, &fixed_recipe, self.progress)?);
        }
        match &rows.in_order {
            Some(Ok(())) => resumed.keep_order(),
            Some(Err(why)) => resumed.lose_order(why),
            None => {}
        }
        caveats.left_out.retain(|key| !resumed.follows(key));
        let is_ordered = rows.in_order == Some(Ok(()));
        (replayed.total_rows, replayed.first_step) = (rows.total, resumed.first_step.filter(|_| is_ordered));
        replayed.steps_to_next_save = resumed.steps_to_next_save.filter(|_| is_ordered);

        let replay = Replay {
            subject: &model.subject,
            source: &model,
            recipe,
            rows: &rows.kept,
            course: &resumed.course,
            pad: subject.tables.data.as_ref().and_then(|data| data.pad),
            places: self.places,
            steps: options.steps,
            progress: &|at| self.progress.stage(&format!("{}: {}", at.run, at.task), at.done as u64, at.total as u64),
        };
        let explain = |error| self.explain(&model, data, error);
        let fixed_rows = &reread.as_ref().unwrap_or(&rows).kept;
        replayed.caveats = caveats;

        let refusal = model.unimplemented.clone().or_else(|| fidelity::refusal(&unimplemented)).or_else(|| {
            let fixed = Replay { rows: fixed_rows, ..replay };
            let refused = replay.require_implemented(&Assignments::default()).and(fixed.require_implemented(&change));
            refused
                .err()
                .filter(|it| matches!(it, Error::Config(_) | Error::Adapter(_) | Error::Setting(_)))
                .map(explain)
        });
        let files = pytorch::Files {
            model: &model,
            unimplemented: &unimplemented,
            rows: [&rows.kept, fixed_rows],
            resumed: &resumed,
        };
        match (options.engine, refusal) {
            (_, Some(why)) if options.rows == Some(RowChoice::All) => {
                return Err(format!("{why}. Only the native engine runs --rows all"));
            }
            (Engine::Torch, _) => return self.run_in_pytorch(&files, None, replayed),
            (Engine::Auto, None) if matches!(self.pytorch_device, Device::Other(_)) => {
                return self.run_in_pytorch(&files, None, replayed);
            }
            (Engine::Auto, Some(why)) => {
                let outcome = self.run_in_pytorch(&files, Some(&why), replayed);
                let is_refused = replayed.baseline.is_none();
                return outcome.map_err(|error| match is_refused {
                    true => format!("{why}. Nor can the PyTorch engine run it: {error}. {LIVE}"),
                    false => error,
                });
            }
            (_, Some(why)) => return Err(format!("{why}. --engine torch may run it. {LIVE}")),
            (_, None) => {}
        }

        replayed.engine = Some(if options.engine == Engine::Both { Engine::Both } else { Engine::Native });
        if options.rows == Some(RowChoice::All) {
            let (run, each_row) = replay.survey().map_err(explain)?;
            self.take_baseline(run, &files, replayed);
            replayed.each_row = Some(each_row);
            return Ok(());
        }
        let mut baseline = replay.baseline().map_err(explain)?;
        let warmed = fidelity::with_warmup(recipe, &baseline, &replayed.caveats);
        let replay = Replay { recipe: warmed.as_ref().unwrap_or(recipe), ..replay };
        if warmed.is_some() {
            baseline = replay.baseline().map_err(explain)?;
            baseline.notes.push(fidelity::WARMED.to_owned());
        }
        let baseline = self.take_baseline(baseline, &files, replayed);
        if options.engine == Engine::Both {
            replayed.comparison =
                Some(self.compare((&files, replay.recipe), &baseline, &replay.sketch().map_err(explain)?)?);
        }
        if change.0.is_empty() {
            replayed.take(replay.search(&baseline, &suggested).map_err(explain)?);
        } else {
            replayed.fixes.push(Replay { rows: fixed_rows, ..replay }.judge(&baseline, change).map_err(explain)?);
        }
        Ok(())
    }

    fn take_baseline(&self, mut baseline: Run, files: &pytorch::Files, replayed: &mut Replayed) -> Run {
        let (model, chosen) = (files.model, files.rows[0].len());
        baseline.notes.extend(model.notes.iter().chain(&files.resumed.notes).cloned());
        replayed.caveats.assumed = fidelity::assumed_dtypes(&self.subject.tables.recipe, &baseline.settings);
        replayed.caveats.left_out.extend(model.left_out.iter().cloned());
        replayed.caveats.extend(&baseline.caveats);
        if self.options.rows.is_some() && !baseline.steps.is_empty() && baseline.rows.len() < chosen {
            let (chosen, reached) = (count(chosen, "row"), baseline.rows.len());
            baseline
                .notes
                .push(format!("--rows chose {chosen} and the run used {reached}; raise --steps for the rest"));
        }
        replayed.baseline.insert(baseline).clone()
    }

    /// The error, after the name of the file at fault.
    fn explain(&self, model: &Model, data: &Path, error: Error) -> String {
        let path = match error {
            Error::Config(_) => model.config_path,
            Error::Weights(_) => model.weights_path,
            Error::Data(_) => data,
            Error::Adapter(_) | Error::Refused(_) | Error::Memory(_) | Error::Exhausted | Error::Device(_) => {
                &self.subject.label
            }
            Error::Setting(_) | Error::Read(_) => return error.to_string(),
        };
        format!("{}: {error}", path.display())
    }
}
