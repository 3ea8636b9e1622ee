//! `--engine both`: holds what PyTorch computes against what the native engine does.

use ckpt_audit_replay::pytorch::{Data, InPyTorch, Request};
use ckpt_audit_replay::sketch::{self, Sketches};
use ckpt_audit_replay::{Number, Phase, Run};
use ckpt_audit_sdk::Recipe;
use serde::Serialize;
use serde_json::json;

use super::Task;
use super::pytorch::{Files, Session, explain_fault};

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// PyTorch's.
    pub device: String,
    /// How many tensors of the first pass both have.
    pub compared: usize,
    /// Among those that agree, relative to their size.
    pub largest_difference: Number,
    pub parted: Option<Parted>,
    pub pytorch: Run,
}

/// The first tensor that differs by more than rounding.
#[derive(Debug, Serialize)]
pub struct Parted {
    pub site: String,
    /// `input`, `output`, `gradient`, `weight gradient` or `value`.
    pub what: &'static str,
    pub phase: Phase,
    pub step: usize,
    /// Relative to its size.
    pub difference: Number,
    /// The last tensor that agreed.
    pub after: Option<String>,
}

impl Task<'_> {
    pub(super) fn compare(
        &self,
        (files, recipe): (&Files, &Recipe),
        native: &Run,
        sketches: &Sketches,
    ) -> Result<Comparison, String> {
        let mut session = Session::open(self, files)?;
        let how = json!({"signs": sketch::signs(), "buckets": sketch::BUCKETS, "projections": sketch::PROJECTIONS});
        let mut runner = |request: Request| session.run(request, &how);
        let data = Data { rows: files.rows[0], course: &files.resumed.course, steps: self.options.steps };
        let explain = |error| self.explain(files.model, self.data.unwrap_or(&self.subject.label), error);
        let (mut pytorch, answer) = InPyTorch::from_files(recipe, data, &mut runner).baseline().map_err(explain)?;
        explain_fault(&mut pytorch, &answer);

        let parting = sketches.against(answer.get("sketches"));
        if parting.compared == 0 {
            return Err("the two engines have no module of the same name, so nothing could be compared".to_owned());
        }
        let is_new_adapter = answer.get("is_new_adapter").as_bool() == Some(true);
        let after = parting.after.map(|it| format!("{} of {}", it.what, it.site));
        let in_first_pass = parting.at.map(|(at, difference)| Parted {
            phase: at.phase(),
            site: at.site,
            what: at.what,
            step: 0,
            difference: Number(difference),
            after,
        });
        Ok(Comparison {
            device: pytorch.device.to_uppercase(),
            compared: parting.compared,
            largest_difference: Number(parting.agreement),
            parted: in_first_pass.or_else(|| later(native, &pytorch, sketches.tolerance(), is_new_adapter)),
            pytorch,
        })
    }
}

/// The first step that only one of them breaks in, or whose loss they differ on.
fn later(native: &Run, pytorch: &Run, tolerance: f64, is_new_adapter: bool) -> Option<Parted> {
    let parted = |site: &str, phase, step, difference| Parted {
        site: site.to_owned(),
        what: "value",
        phase,
        step,
        difference,
        after: None,
    };
    let [own, theirs] = [native, pytorch].map(|run| run.first_non_finite.as_ref());
    let losses = |run: &Run| run.steps.iter().map(|step| step.loss.0).chain([run.loss_after.0]).collect::<Vec<_>>();
    let sound = [own, theirs].into_iter().flatten().map(|fault| fault.step).min().unwrap_or(usize::MAX);
    // A new adapter starts from other random numbers in each.
    let comparable = if is_new_adapter { sound.min(1) } else { sound };
    for (step, (own, theirs)) in losses(native).into_iter().zip(losses(pytorch)).enumerate().take(comparable) {
        // Adam's first steps make much of a rounding in a small gradient.
        let difference = (own - theirs).abs() / own.abs().max(1.0);
        if difference > tolerance * (1 + 3 * step) as f64 {
            let phase = if step == 0 { Phase::Loss } else { Phase::Optimizer };
            return Some(parted("the loss", phase, step, Number(difference)));
        }
    }
    let alone = match (own, theirs) {
        (Some(own), Some(theirs)) if own.step == theirs.step => None,
        (own, theirs) => own.into_iter().chain(theirs).min_by_key(|fault| fault.step),
    };
    alone.map(|fault| parted(&fault.site, fault.phase, fault.step, Number::UNKNOWN))
}
