//! The fixes that a training process tried on its own step. It keeps only what it measured, so the verdicts are given
//! anew each time, and the process asks here what to try next.

use ckpt_audit_replay::pytorch::{InPyTorch, Request};
use ckpt_audit_replay::recorded::is_replayed;
use ckpt_audit_replay::{Assignments, Error, Phase, put_best_last};
use ckpt_audit_sdk::{Recipe, Source, Value};
use serde::Serialize;

use super::captured::{add_recorded, recorded_fault};
use super::{CapturedStep, Replayed, Task, Untried};
use crate::Assignment;

#[derive(Serialize)]
struct Next {
    change: Assignments,
    reference: Option<Assignments>,
}

fn trial_of<'a>(about: &'a Value, change: &Assignments) -> Option<&'a Value> {
    about.get("trials").items().iter().find(|trial| {
        let tried = trial.get("change");
        let has = |(key, value): &(String, Value)| tried.has(key) && tried.get(key).to_string() == value.to_string();
        tried.entries().len() == change.0.len() && change.0.iter().all(has)
    })
}

/// As JSON, the change to try next on the step that `about` describes with its reference's, or `null`.
pub fn next_fix(about: &str, fix: &[Assignment]) -> Result<String, String> {
    let about = ckpt_audit_formats::json::parse(about).map_err(|fault| fault.to_string())?;
    let observed: Assignments = about.get("recipe").entries().iter().cloned().collect();
    let (recipe, mut next) = (observed.applied_to(&Recipe::default()), None);
    let mut runner = |request: Request| {
        trial_of(&about, &request.change).cloned().ok_or_else(|| {
            next = Some(Next { change: request.change.clone(), reference: request.reference.clone() });
            Error::Read("it is yet to be tried".to_owned())
        })
    };
    let asked: Assignments = fix.iter().map(|it| (it.key.clone(), it.value.clone())).collect();
    let mut job = InPyTorch::live(&recipe, &about, &mut runner);
    let searched = job.baseline().and_then(|(baseline, _)| match fix {
        [] => job.search(&baseline, &[]).map(drop),
        _ => job.judge(&baseline, asked.clone()).map(drop),
    });
    match (searched, next) {
        // The trial that has this refusal is kept, and the report shows it.
        (Err(Error::Refused(_)), None) if trial_of(&about, &asked).is_some() => Ok("null".to_owned()),
        (Err(error), None) => Err(error.to_string()),
        (_, next) => serde_json::to_string(&next).map_err(|error| error.to_string()),
    }
}

impl Task<'_> {
    /// Whether the step's trials answer what is asked.
    pub(super) fn has_trials(&self, manifest: &Value) -> bool {
        let settings = &self.subject.tables.recipe.settings;
        let is_overridden = settings.iter().any(|it| it.source == Source::CommandLine && is_replayed(&it.key));
        let is_of_update = trial_of(manifest, &Assignments::default())
            .is_some_and(|baseline| baseline.get("fault").get("phase").as_str() == Some("optimizer"));
        trial_of(manifest, &self.change()).is_some() && !(is_overridden && is_of_update)
    }

    pub(super) fn run_trials(&self, manifest: &Value, replayed: &mut Replayed) -> Result<(), String> {
        let in_step = |error: Error| format!("{}: {error}", self.subject.label.display());
        let mut runner = |request: Request| Ok(trial_of(manifest, &request.change).cloned().unwrap_or_default());
        let mut job = InPyTorch::live(&self.subject.tables.recipe, manifest, &mut runner);
        let (mut run, _) = job.baseline().map_err(in_step)?;
        let has_update = run.steps.iter().any(|step| step.loss.known().is_some());

        let phase = run.first_non_finite.as_ref().map(|fault| fault.phase);
        let mut captured = CapturedStep::default();
        // Redoing the update shows which of its divisions broke.
        if phase == Some(Phase::Optimizer)
            && self.run_recorded(manifest, replayed, false).is_ok()
            && let Some(redone) = replayed.baseline.take().filter(|it| it.first_non_finite.is_some())
        {
            (run, captured) = (redone, replayed.captured.take().unwrap_or_default());
        } else {
            let (fault, advice) = recorded_fault(replayed, manifest).unzip();
            (run.first_non_finite, captured.advice) = (fault.or(run.first_non_finite), advice);
            add_recorded(&mut run, manifest);
        }
        captured.replayed = Phase::ALL[..if has_update { Phase::ALL.len() } else { 1 }].to_vec();
        replayed.caveats = Default::default();

        let asked = self.change();
        let tried = manifest.get("trials").items().iter().map(|it| Assignments(it.get("change").entries().to_vec()));
        for change in
            if asked.0.is_empty() { tried.filter(|it| !it.0.is_empty()).collect() } else { vec![asked.clone()] }
        {
            match job.judge(&run, change.clone()) {
                Ok(mut fix) => {
                    // The judge counts steps from this one, which the report calls by its number in the run.
                    if let Some(fault) = &fix.run.first_non_finite {
                        let when = if fault.step > 0 { " after the update" } else { "" };
                        fix.reason = format!("not finite{when}, {}", fault.phase.name());
                    }
                    replayed.fixes.push(fix)
                }
                Err(why) => replayed.untried.push(Untried { change, reason: why.to_string() }),
            }
        }
        if asked.0.is_empty() {
            put_best_last(&mut replayed.fixes);
        }
        (replayed.baseline, replayed.captured) = (Some(run), Some(captured));
        Ok(())
    }
}
