//! Checks one checkpoint, then trains it for some steps and judges fixes.

mod captured;
mod dequantize;
mod fidelity;
mod model;
mod rows;
mod states;

use std::num::NonZeroUsize;
use std::path::Path;

use ckpt_audit_data::Dataset;
use ckpt_audit_formats::captured::manifest;
use ckpt_audit_recipe::{Given, advise};
use ckpt_audit_replay::{Assignments, Caveats, Error, Fix, Places, Replay, Run, Search, Verdict};
use ckpt_audit_sdk::text::count;
use serde::Serialize;

use crate::check::Auditor;
use crate::device::places;
use crate::figures::Gallery;
use crate::single::the_checkpoint;
use crate::subject::Subject;
use crate::{Assignment, Plugins, Progress, Report, Request};
pub use captured::CapturedStep;
use model::Model;
pub use rows::RowChoice;

/// Settings that decide how a row becomes tokens, so that a fix to one needs the data read again.
const TOKENIZING: [&str; 2] = ["supervise", "loss"];

const CAPTURE: &str = "For any PyTorch model, add `import ckpt_audit` and wrap one step in \
                       `with ckpt_audit.capture(model, optimizer, \"step/\"):`, then run `audit replay step/`";

#[derive(Clone, Debug)]
pub struct ReplayOptions {
    pub steps: NonZeroUsize,
    pub rows: Option<RowChoice>,
    /// Together, one fix. With none, a failed run searches for one.
    pub fix: Vec<Assignment>,
}

#[derive(Debug, Default, Serialize)]
pub struct Replayed {
    /// `None` when no step could be run; the report's errors then say why.
    pub baseline: Option<Run>,
    pub fixes: Vec<Fix>,
    pub untried: Vec<Untried>,
    /// How many rows the data has. A run lists those that it used.
    pub total_rows: u64,
    /// `None` unless it is a captured step.
    pub captured: Option<CapturedStep>,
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

    /// Whether the fix that was asked about is confirmed or, with none, the run stayed finite.
    pub fn has_passed(&self) -> bool {
        match self.is_fix_given {
            false => self.baseline.as_ref().is_some_and(|run| run.first_non_finite.is_none()),
            true => self.fixes.iter().any(|fix| fix.verdict == Verdict::Confirmed),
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
    // A driver takes about a second to start, which the static checks hide.
    let (checked, gpu) = request.device.beside_opening(|| {
        let mut auditor = Auditor::new(request, plugins, progress)?;
        let (opened, unread) = the_checkpoint(request.paths.first().ok_or("give the checkpoint to replay")?)?;
        unread.into_iter().for_each(|skipped| auditor.report.skip(skipped));
        if request.data.is_none() && manifest(&opened.files).is_none() {
            return Err(format!("replay needs rows to train on; add --data FILE. {CAPTURE}"));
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
    progress: &'a dyn Progress,
}

impl Task<'_> {
    fn run(&self, replayed: &mut Replayed) -> Result<(), String> {
        match (manifest(self.subject.files()), self.data) {
            (Some(manifest), _) => self.run_captured(&manifest.metadata, replayed),
            (None, data) => self.run_model(data.ok_or("replay needs --data")?, replayed),
        }?;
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
        let model =
            Model::new(subject).map_err(|error| if has_config { error } else { format!("{error}. {CAPTURE}") })?;
        let caveats = fidelity::of_configs(self.given, subject)?;
        let suggested = replayed.suggested();
        let recipe = &subject.tables.recipe;
        let change = self.change();
        let fixed_recipe = change.applied_to(recipe);
        let wanted = rows::Wanted::new(options, [recipe, &fixed_recipe]);
        let rows = wanted.read(subject.data.as_ref().ok_or("replay needs --data")?, self.progress)?;
        replayed.total_rows = rows.total;

        let replay = Replay {
            subject: &model.subject,
            source: &model,
            recipe,
            rows: &rows.kept,
            pad: subject.tables.data.as_ref().and_then(|data| data.pad),
            places: self.places,
            steps: options.steps,
            progress: &|at| self.progress.stage(&format!("{}: {}", at.run, at.task), at.done as u64, at.total as u64),
        };
        let explain = |error| self.explain(&model, data, error);
        let baseline = replayed.baseline.insert(replay.baseline().map_err(explain)?);
        baseline.notes.extend(model.notes.iter().cloned());
        replayed.caveats = Caveats { assumed: fidelity::assumed_dtypes(recipe, &baseline.settings), ..caveats };
        replayed.caveats.left_out.extend(model.left_out.iter().cloned());
        replayed.caveats.extend(&baseline.caveats);
        if options.rows.is_some() && baseline.rows.len() < rows.kept.len() {
            let (chosen, reached) = (count(rows.kept.len(), "row"), baseline.rows.len());
            baseline
                .notes
                .push(format!("--rows chose {chosen} and the run used {reached}; raise --steps for the rest"));
        }

        if change.0.is_empty() {
            let search = replay.search(baseline, &suggested).map_err(explain)?;
            replayed.take(search);
        } else {
            let mut reread = None;
            if TOKENIZING.iter().any(|key| !change.get(key).is_null()) {
                let data = Dataset::open(data, &subject.folders, &fixed_recipe).map_err(|error| error.to_string())?;
                reread = Some(wanted.read(&data, self.progress)?);
            }
            let replay = Replay { rows: &reread.as_ref().unwrap_or(&rows).kept, ..replay };
            replayed.fixes.push(replay.judge(baseline, change).map_err(explain)?);
        }
        Ok(())
    }

    /// The error, after the name of the file at fault.
    fn explain(&self, model: &Model, data: &Path, error: Error) -> String {
        let path = match error {
            Error::Config(_) => return format!("{}: {error}. {CAPTURE}", model.config_path.display()),
            Error::Weights(_) => model.weights_path,
            Error::Data(_) => data,
            Error::Adapter(_) | Error::Memory(_) | Error::Exhausted | Error::Device(_) => &self.subject.label,
            Error::Setting(_) | Error::Read(_) => return error.to_string(),
        };
        format!("{}: {error}", path.display())
    }
}
