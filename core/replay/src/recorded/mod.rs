//! Redoes an optimizer step from recorded gradients, for a model of any architecture.
//!
//! The update is elementwise, so weights are taken a piece at a time and memory does not grow with the model.

mod agreement;
mod plan;
mod sweep;

use candle_core::Device;
use ckpt_audit_sdk::{Recipe, Value};

use crate::search::{for_precision, is_same, trimmed};
use crate::verdict::decide;
use crate::{
    Agreement, Assignments, Error, Fix, Number, Phase, Progress, Result, Run, SavedState, Search, Stored, Verdict,
};
pub use plan::is_replayed;
use plan::{Plan, Rates};

/// A weight that trains.
#[derive(Clone, Debug, Default)]
pub struct Trained {
    /// Its name in the model.
    pub name: String,
    /// Its place among the parameter groups.
    pub group: usize,
    /// Its values before the step.
    pub before: Stored,
    /// What the optimizer was given, after any clipping. Without one, the weight is left alone.
    pub gradient: Option<Stored>,
    /// The optimizer's state before the step.
    pub state: SavedState,
    /// Its first values after PyTorch's step.
    pub after: Option<Stored>,
    /// How many of all its values that step left NaN or infinite.
    pub non_finite_after: u64,
}

/// Fills a slice with the values of a stored tensor, by its id, from some element on. The error names the file.
pub type ReadFloats<'a> = &'a dyn Fn(usize, u64, &mut [f32]) -> std::result::Result<(), String>;

/// A recorded step, and where to redo it.
pub struct Recorded<'a> {
    /// The weights that train, in the optimizer's order.
    pub weights: &'a [Trained],
    /// The optimizer's `param_groups`.
    pub groups: &'a [Value],
    /// For each group, the greatest rate of its schedule.
    pub peak_rates: &'a [f64],
    /// The settings that were observed, under any that the user gave.
    pub recipe: &'a Recipe,
    /// The settings that were observed, alone.
    pub observed: &'a Value,
    /// The step's loss.
    pub loss: Number,
    /// What the gradients are still multiplied by.
    pub gradient_scale: f64,
    /// The gradients' norm before they were clipped, if they were.
    pub norm_before_clipping: Option<f64>,
    /// Whether PyTorch took the step on a CPU.
    pub was_on_cpu: bool,
    /// How many other parameters the model has, and their bytes.
    pub frozen: (usize, u64),
    /// Where values are read from.
    pub read: ReadFloats<'a>,
    /// Where to compute.
    pub device: &'a Device,
    /// Called as the work goes on.
    pub progress: &'a dyn Fn(Progress),
}

impl Recorded<'_> {
    /// The step as it was taken, and how that compares with PyTorch's result, unless a setting was overridden.
    pub fn baseline(&self) -> Result<(Run, Option<Agreement>)> {
        let plan = Plan::new(self, self.recipe, Rates::Recorded)?;
        let swept = self.sweep("baseline", &plan, None)?;
        Ok((swept.run, Some(swept.agreement).filter(|agreement| agreement.compared > 0 && plan.is_as_recorded)))
    }

    /// The settings and the recorded figures of a step whose optimizer has nothing to redo.
    pub fn unreplayed(&self) -> Run {
        let settings = self.recipe.settings.iter().map(|setting| (&setting.key, setting.value.clone()));
        let (trainable_tensors, tensors) = (self.weights.len(), self.weights.len().saturating_add(self.frozen.0));
        Run { settings: settings.collect(), loss_after: Number::UNKNOWN, tensors, trainable_tensors, ..Run::default() }
    }

    /// Judges the step with `change` made.
    pub fn judge(&self, change: Assignments) -> Result<Fix> {
        let recipe = change.applied_to(self.recipe);
        let plan = Plan::new(self, &recipe, Rates::Peak)?;
        let reference = plan.reference(&Plan::new(self, self.recipe, Rates::Peak)?);
        let swept = self.sweep(&change.to_string(), &plan, Some(&reference))?;
        let comparison = swept.comparison.filter(|_| swept.run.first_non_finite.is_none());
        let (verdict, reason) = match &swept.run.first_non_finite {
            Some(fault) => (Verdict::Fails, format!("not finite in step 0, {}", fault.phase.name())),
            None => decide(&swept.run.steps, comparison, swept.is_reference_finite),
        };
        Ok(Fix {
            change,
            verdict,
            reason,
            update_ratio: comparison.map(|comparison| Number(comparison.ratio)),
            update_cosine: comparison.map(|comparison| Number(comparison.cosine)),
            how_to_apply: Vec::new(),
            run: swept.run,
        })
    }

    /// Tries the `suggested` changes and others that fit a failed update, the cheapest to train with first, until one
    /// is confirmed. `run` is what the baseline gave.
    pub fn search(&self, run: &Run, suggested: &[Assignments]) -> Result<Search> {
        let mut search = Search::default();
        let baseline = Plan::new(self, self.recipe, Rates::Peak)?;
        let has_adapter = self.recipe.get("trainable_dtype").is_some();
        let own = for_precision(&baseline.settings, run, Phase::Optimizer, has_adapter);
        let mut candidates: Vec<(Plan, Assignments)> = Vec::new();
        for change in suggested.iter().cloned().chain(own).map(|change| trimmed(change, &baseline.settings, run)) {
            match Plan::new(self, &change.applied_to(self.recipe), Rates::Peak) {
                // Changes that differ only before the optimizer would get the same verdict.
                Ok(plan) if plan.updates_as(&baseline) => {}
                Ok(plan) if candidates.iter().any(|(it, other)| it.updates_as(&plan) || is_same(other, &change)) => {}
                Ok(plan) => candidates.push((plan, change)),
                Err(Error::Setting(why)) => search.untried.push((change, why)),
                Err(error) => return Err(error),
            }
        }
        candidates.sort_by_key(|(plan, _)| plan.training_bytes);
        for (_, change) in candidates {
            search.fixes.push(self.judge(change)?);
            if search.fixes.last().is_some_and(|fix| fix.verdict == Verdict::Confirmed) {
                break;
            }
        }
        Ok(search)
    }
}
