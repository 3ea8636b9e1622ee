//! Redoes an optimizer step from recorded gradients, for a model of any architecture.
//!
//! The update is elementwise, so weights are taken a piece at a time and memory does not grow with the model.

mod agreement;
mod plan;
mod sweep;

use ckpt_audit_sdk::{Recipe, Value};

use crate::judge::{self, Asked, Job, Outcome, Setup};
use crate::{Agreement, Assignments, Fix, Number, Places, Progress, Result, Run, SavedState, Search, Source, Stored};
pub use plan::is_replayed;
use plan::{Plan, Rates};
use sweep::Sweep;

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
    pub source: &'a dyn Source,
    /// Where to compute.
    pub places: &'a Places,
    /// Called as the work goes on.
    pub progress: &'a dyn Fn(Progress),
}

impl Recorded<'_> {
    /// The step as it was taken, and how that compares with PyTorch's result, unless a setting was overridden.
    pub fn baseline(&self) -> Result<(Run, Option<Agreement>)> {
        let plan = Plan::new(self, self.recipe, Rates::Recorded)?;
        let sweep = |place: &_| Sweep { recorded: self, place }.run("baseline", &plan, None);
        let (outcome, agreement) = self.places.attempt(sweep, |(outcome, _)| &mut outcome.run)?;
        Ok((outcome.run, Some(agreement).filter(|agreement| agreement.compared > 0 && plan.is_as_recorded)))
    }

    /// The norm of the recorded gradients, unscaled.
    pub fn norm(&self) -> Result<f64> {
        let norm = |place: &_| Ok((Sweep { recorded: self, place }.norm()?, Run::default()));
        Ok(self.places.attempt(norm, |(_, run)| run)?.0)
    }

    /// The settings and the recorded figures of a step whose optimizer has nothing to redo.
    pub fn unreplayed(&self) -> Run {
        let settings = self.recipe.settings.iter().map(|setting| (&setting.key, setting.value.clone()));
        let (trainable_tensors, tensors) = (self.weights.len(), self.weights.len().saturating_add(self.frozen.0));
        Run { settings: settings.collect(), loss_after: Number::UNKNOWN, tensors, trainable_tensors, ..Run::default() }
    }

    /// Judges a change. `baseline` is what the step gave as it was taken.
    pub fn judge(&self, baseline: &Run, change: Assignments) -> Result<Fix> {
        judge::judge(&mut &*self, baseline, change)
    }

    /// Looks for a change that cures the `baseline`, among the `suggested` and others that fit its failure.
    pub fn search(&self, baseline: &Run, suggested: &[Assignments]) -> Result<Search> {
        judge::search(&mut &*self, baseline, suggested)
    }
}

impl Job for &Recorded<'_> {
    type Plan = Plan;

    fn plan(&self, change: &Assignments) -> Result<Plan> {
        Plan::new(self, &change.applied_to(self.recipe), Rates::Peak)
    }

    fn setup(plan: &Plan) -> &Setup {
        &plan.setup
    }

    /// Changes that differ only before the optimizer would get the same verdict.
    fn are_alike(one: &Plan, other: &Plan) -> bool {
        one.updates_as(other)
    }

    fn measure(&mut self, plan: &Plan, asked: &Asked<Plan>) -> Result<Outcome> {
        let reference = plan.reference(asked.baseline);
        let sweep = |place: &_| Ok(Sweep { recorded: self, place }.run(asked.name, plan, Some(&reference))?.0);
        self.places.attempt(sweep, |outcome| &mut outcome.run)
    }
}
