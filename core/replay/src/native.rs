//! The job of training a model from its files.

use std::num::NonZeroUsize;

use ckpt_audit_sdk::Recipe;

use crate::judge::{self, Asked, Job, Outcome, Reference, Setup};
use crate::losses::Loss;
use crate::models::{Model, settings_for};
use crate::places::Place;
use crate::session::{Plan, Purpose, Trained};
use crate::settings::{LossScale, Order, Settings};
use crate::sketch::Sketches;
use crate::{Assignments, Course, Error, Fix, Places, Progress, Result, Row, RowFigures, Run, Search, Source, Subject};

/// Settings that act before the rows reach a replay, so that a search cannot try them.
const UPSTREAM: [&str; 2] = ["supervise", "packing"];

/// A model, and how, where and for how long to train it. Every run starts again from the saved weights.
#[derive(Clone, Copy)]
pub struct Replay<'a> {
    /// The model.
    pub subject: &'a Subject,
    /// Where its values are read from.
    pub source: &'a dyn Source,
    /// The user's settings. An absent one takes PyTorch's default.
    pub recipe: &'a Recipe,
    /// The rows, in the order in which to take them.
    pub rows: &'a [Row],
    /// How the run went on from its save.
    pub course: &'a Course,
    /// The tokenizer's padding token. Without one, the config's is used.
    pub pad: Option<i64>,
    /// Where to compute.
    pub places: &'a Places,
    /// How many optimizer steps a run takes.
    pub steps: NonZeroUsize,
    /// Called as the work goes on.
    pub progress: &'a dyn Fn(Progress),
}

impl Replay<'_> {
    /// Trains as the user does.
    pub fn baseline(&self) -> Result<Run> {
        let plan = self.plan_with(&Assignments::default())?;
        self.places.attempt(|place| Ok(self.train("baseline", &plan, Purpose::Baseline, place)?.run), |run| run)
    }

    /// Runs each row by itself and updates nothing. The run has no steps, and the first fault.
    pub fn survey(&self) -> Result<(Run, Vec<RowFigures>)> {
        let mut settings =
            self.settings(&Assignments::from_iter(["batch_size", "grad_accum"].map(|key| (key, 1.into()))))?;
        // One row has only one class.
        settings.loss = if settings.loss == Loss::KtoPair { Loss::Kto } else { settings.loss };
        let plan = self.plan(Settings { order: Order::File, ..settings })?;
        self.places.attempt(|place| self.survey_in(&plan, place), |(run, _)| run)
    }

    /// Judges a change. `baseline` is what the user's own settings gave.
    pub fn judge(&self, baseline: &Run, change: Assignments) -> Result<Fix> {
        judge::judge(&mut Native { replay: self, reference: None }, baseline, change)
    }

    /// Looks for a change that cures the `baseline`, among the `suggested` and others that fit its failure.
    pub fn search(&self, baseline: &Run, suggested: &[Assignments]) -> Result<Search> {
        judge::search(&mut Native { replay: self, reference: None }, baseline, suggested)
    }

    /// Refuses what it could not train under this change, without reading the weights.
    pub fn require_implemented(&self, change: &Assignments) -> Result<()> {
        self.plan_with(change).map(drop)
    }

    /// The tensors of its first pass, for another engine's to be compared with.
    pub fn sketch(&self) -> Result<Sketches> {
        let plan = self.plan_with(&Assignments::default())?;
        let sketch = |place: &Place| Ok((self.sketch_in(&plan, place)?, Run::default()));
        Ok(self.places.attempt(sketch, |(_, run)| run)?.0)
    }

    fn settings(&self, change: &Assignments) -> Result<Settings> {
        settings_for(self.subject, &change.applied_to(self.recipe), self.rows)
    }

    fn plan_with(&self, change: &Assignments) -> Result<Plan> {
        self.plan(self.settings(change)?)
    }

    fn plan(&self, settings: Settings) -> Result<Plan> {
        if !settings.float32_modules.is_empty() {
            return Err(Error::Setting("replay does not implement float32_modules".to_owned()));
        }
        Ok(Plan::new(Model::new(self.subject, self.source, &settings)?, settings))
    }
}

struct Native<'a> {
    replay: &'a Replay<'a>,
    /// The last float32 run, which most changes of precision share, and whether it was on a GPU.
    reference: Option<((Settings, bool), Trained)>,
}

impl Native<'_> {
    fn measure_in(&mut self, place: &Place, plan: &Plan, asked: &Asked<Plan>) -> Result<Outcome> {
        let (settings, eps) = (&plan.setup.settings, asked.baseline.setup.settings.eps);
        let wanted = (settings.reference(eps), place.device.is_gpu());
        // One that will not serve is freed first.
        let kept = self.reference.take().filter(|(kept, _)| *kept == wanted);
        let purpose = Purpose::Fix { failed_on: asked.failed_on, stops_at_fault: asked.stops_at_fault };
        let own = self.replay.train(asked.name, plan, purpose, place)?;
        let is_own_reference = plan.model.is_float32()
            && settings.autocast.is_none()
            && settings.eps == eps
            && settings.loss_scale == LossScale::None;
        self.reference = kept;
        let reference = match &self.reference {
            _ if own.run.first_non_finite.is_some() => None,
            _ if is_own_reference => Some(&own),
            Some((_, kept)) => Some(kept),
            None => {
                let plan = self.replay.plan(wanted.0.clone())?;
                let trained = self.replay.train("float32 reference", &plan, Purpose::Reference, place)?;
                Some(&self.reference.insert((wanted, trained)).1)
            }
        };
        let compare = |reference: &Trained| {
            let updates = own.update.as_ref().zip(reference.update.as_ref());
            Ok::<_, crate::Error>(Reference {
                is_finite: reference.run.first_non_finite.is_none(),
                has_gradient: reference.steps.iter().any(|step| step.grad_norm.0 > 0.0),
                sums: updates.map(|(own, wanted)| own.against(wanted)).transpose()?.unwrap_or_default(),
            })
        };
        let reference = reference.map(compare).transpose()?.unwrap_or_default();
        Ok(Outcome { run: own.run, steps: own.steps, reference })
    }
}

impl Job for Native<'_> {
    type Plan = Plan;

    fn plan(&self, change: &Assignments) -> Result<Plan> {
        self.replay.plan_with(change)
    }

    fn setup(plan: &Plan) -> &Setup {
        &plan.setup
    }

    fn has_many_steps(&self) -> bool {
        true
    }

    fn obstacle(change: &Assignments) -> Option<&'static str> {
        let is_upstream = UPSTREAM.iter().any(|key| !change.get(key).is_null());
        is_upstream.then_some("it changes how rows are tokenized; try it with --fix")
    }

    fn measure(&mut self, plan: &Plan, asked: &Asked<Plan>) -> Result<Outcome> {
        self.replay.places.attempt(|place| self.measure_in(place, plan, asked), |outcome| &mut outcome.run)
    }
}
