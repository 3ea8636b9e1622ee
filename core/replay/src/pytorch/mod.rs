//! The job of having PyTorch take the steps: in a live process, from a model's files, or as it was noted then.
//!
//! Python only measures. Which change it tries next, and what the figures mean, is decided here as for any job.

mod answer;

use std::num::NonZeroUsize;

use ckpt_audit_compute::Precision;
use ckpt_audit_sdk::{Dtype, Recipe, Value};

use crate::batch::Order;
use crate::judge::{self, Asked, Candidates, Job, Outcome, Setup, change};
use crate::losses::Objective;
use crate::settings::Settings;
use crate::{Assignments, Course, Error, Fault, Fix, Phase, Result, Row, Run, Search, memory};
pub use answer::figure;

/// What a live step can be given, since it needs no other model, data or code.
const OF_LIVE_STEP: [&str; 15] = [
    "dtype",
    "trainable_dtype",
    "autocast",
    "loss_scale",
    "master_weights",
    "optimizer",
    "lr",
    "eps",
    "betas",
    "weight_decay",
    "momentum",
    "max_grad_norm",
    "attention",
    "float32_modules",
    "drop_rows",
];
/// What the float32 reference does not take over from a fix.
const OF_PRECISION: [&str; 7] =
    ["dtype", "trainable_dtype", "autocast", "loss_scale", "master_weights", "float32_modules", "eps"];
/// Python knows more of these than native replay does.
const OF_PYTHON: [&str; 3] = ["optimizer", "loss", "master_dtype"];

fn is_pythons(key: &str) -> bool {
    OF_PYTHON.contains(&key) || Objective::KEYS.contains(&key)
}

/// One run that Python is to make.
pub struct Request<'a> {
    /// What differs from the user's own settings.
    pub change: Assignments,
    /// What differs in the float32 run to compare it with, if it is judged.
    pub reference: Option<Assignments>,
    /// For a model's files: every setting of the run, and then of its reference.
    pub settings: [Assignments; 2],
    /// For a model's files: each step's micro-batches.
    pub steps: Vec<Vec<Vec<&'a Row>>>,
    /// The share of the peak rate at each of those.
    pub shares: Vec<f64>,
    /// How many of them the report shows.
    pub asked: usize,
}

/// Gives Python's answer to a request. The fields of one are in `docs/captured-step.md`, under "Trials".
pub type Runner<'a> = &'a mut dyn FnMut(Request) -> Result<Value>;

/// What a run from a model's files trains on.
#[derive(Clone, Copy)]
pub struct Data<'a> {
    /// The rows, in the order in which to take them.
    pub rows: &'a [Row],
    /// How the run went on from its save.
    pub course: &'a Course,
    /// How many optimizer steps a run takes.
    pub steps: NonZeroUsize,
}

/// A model in PyTorch.
pub struct InPyTorch<'a> {
    recipe: &'a Recipe,
    data: Option<Data<'a>>,
    runner: Runner<'a>,
    /// What Python saw of the model as the user has it.
    observed: Value,
    sizes: Value,
    origin: Value,
    /// The greatest of the baseline.
    gradient_norm: f64,
}

#[doc(hidden)]
pub struct Plan {
    setup: Setup,
    change: Assignments,
}

impl<'a> InPyTorch<'a> {
    /// A live step, of which `about` has the `recipe`, `sizes` and `origin` of a captured step's manifest.
    pub fn live(recipe: &'a Recipe, about: &Value, runner: Runner<'a>) -> Self {
        let [observed, sizes, origin] = ["recipe", "sizes", "origin"].map(|key| about.get(key).clone());
        Self { recipe, data: None, runner, observed, sizes, origin, gradient_norm: 0.0 }
    }

    /// A model that Python has opened from its files.
    pub fn from_files(recipe: &'a Recipe, data: Data<'a>, runner: Runner<'a>) -> Self {
        Self { data: Some(data), ..Self::live(recipe, &Value::Null, runner) }
    }

    /// Trains as the user does. Python's whole answer comes with the run.
    pub fn baseline(&mut self) -> Result<(Run, Value)> {
        let plan = self.plan(&Assignments::default())?;
        let answer = self.ask(&plan, None, &[])?;
        let norms = answer.get("steps").items().iter().filter_map(|step| figure(step.get("grad_norm")));
        self.gradient_norm = norms.fold(0.0, f64::max);
        if self.data.is_some() {
            [self.observed, self.sizes] = ["recipe", "sizes"].map(|key| answer.get(key).clone());
            self.origin = answer.get("fault").get("origin").clone();
        }
        Ok((self.outcome(&self.plan(&Assignments::default())?, &answer).run, answer))
    }

    /// For the runs from now on, the baseline included.
    pub fn use_recipe(&mut self, recipe: &'a Recipe) {
        self.recipe = recipe;
    }

    /// For a change that makes other tokens of the data.
    pub fn use_rows(&mut self, rows: &'a [Row]) {
        self.data = self.data.map(|data| Data { rows, ..data });
    }

    /// Judges a change. `baseline` is what the user's own settings gave.
    pub fn judge(&mut self, baseline: &Run, change: Assignments) -> Result<Fix> {
        judge::judge(self, baseline, change)
    }

    /// Looks for a change that cures the `baseline`, among the `suggested` and others that fit its failure.
    pub fn search(&mut self, baseline: &Run, suggested: &[Assignments]) -> Result<Search> {
        judge::search(self, baseline, suggested)
    }

    fn ask(&mut self, plan: &Plan, baseline: Option<&Plan>, failed_on: &[u64]) -> Result<Value> {
        let mut reference = plan.change.clone();
        reference.0.retain(|(key, _)| !OF_PRECISION.contains(&key.as_str()));
        let in_float32 = self.plan(&reference)?.setup.in_effect;
        let (settings, asked) = (&plan.setup.settings, self.steps_asked(plan));
        let order = self.data.map(|data| Order::new(data.rows, data.course, settings)).transpose()?;
        let steps =
            order.iter().flat_map(|order| (0..order.steps_to_reach(failed_on).max(asked)).map(|at| order.step(at)));
        let steps: Vec<_> = steps.collect();
        let shares =
            self.data.iter().flat_map(|data| (0..steps.len()).map(|at| data.course.share(at, settings.warmup)));
        let answer = (self.runner)(Request {
            change: plan.change.clone(),
            reference: baseline.map(|_| reference),
            settings: [plan.setup.in_effect.clone(), in_float32],
            shares: shares.collect(),
            steps,
            asked,
        })?;
        match answer.get("refusal").as_str() {
            Some(why) => Err(Error::Refused(why.to_owned())),
            None => Ok(answer),
        }
    }

    fn steps_asked(&self, plan: &Plan) -> usize {
        self.data.map_or(1, |data| data.steps.get().saturating_add(plan.setup.settings.warmup))
    }

    fn size(&self, key: &str) -> u64 {
        self.sizes.get(key).as_u64().unwrap_or(0)
    }

    fn outcome(&self, plan: &Plan, answer: &Value) -> Outcome {
        let mut outcome = answer::outcome(answer);
        let trainable_tensors = self.size("trainable_tensors") as usize;
        outcome.run.steps.truncate(self.steps_asked(plan));
        outcome.run = Run {
            settings: plan.setup.in_effect.clone(),
            tensors: trainable_tensors.saturating_add(self.size("frozen_tensors") as usize),
            trainable_tensors,
            divergence: outcome.run.divergence.filter(|_| plan.setup.settings.is_rate_given),
            training_bytes: plan.setup.training_bytes,
            ..outcome.run
        };
        outcome
    }

    /// Float32 for the module at fault, for all of its class, or for the whole encoder that it is part of.
    fn for_module(&self) -> Vec<Assignments> {
        let word = |key| self.origin.get(key).as_str().filter(|word| !word.is_empty());
        let is_half = |tensor: &Value| tensor.get("dtype").as_str().and_then(Dtype::parse).is_some_and(Dtype::is_half);
        let Some(module) = word("module").filter(|_| is_half(self.origin.get("result")) && !self.origin.has("is_most"))
        else {
            return Vec::new();
        };
        let around = match self.origin.has("is_outside") {
            true => module.split('.').next(),
            // Every linear layer in float32 is no small change.
            false => word("class").filter(|class| !class.starts_with("Linear") && !class.starts_with("Conv")),
        };
        let names = [module].into_iter().chain(around);
        names.map(|name| Assignments::from_iter([("float32_modules", vec![name].into())])).collect()
    }
}

impl Job for InPyTorch<'_> {
    type Plan = Plan;

    fn plan(&self, change: &Assignments) -> Result<Plan> {
        let is_fixed = |(key, _): &&(String, Value)| self.data.is_none() && !OF_LIVE_STEP.contains(&key.as_str());
        if let Some((key, _)) = change.0.iter().find(is_fixed) {
            return Err(Error::Refused(format!("{key} cannot be changed in a step that has been built")));
        }
        let recipe = change.applied_to(self.recipe);
        let settings = match self.data {
            Some(data) => Settings::leaving_out(&recipe, data.rows, is_pythons)?,
            None => Settings::leaving_out(&recipe, &[], |_| true)?,
        };
        let seen = |key| self.observed.get(key).as_str().and_then(Dtype::parse).and_then(Precision::of);
        let dtype = settings.dtype.or(seen("dtype")).unwrap_or(Precision::F32);
        let has_adapter = self.observed.has("trainable_dtype");
        let trainable_dtype = settings.trainable_dtype.or(seen("trainable_dtype")).unwrap_or(dtype);
        let growth = dtype.dtype().size() as f64 / seen("dtype").unwrap_or(dtype).dtype().size() as f64;
        let trained = self.size("trainable_values") as f64 * memory::bytes_to_train(trainable_dtype, &settings) as f64;

        let is_known = |key: &str| self.data.is_some() && !is_pythons(key) || recipe.value(key).is_null();
        let mut in_effect = settings.describe(dtype, trainable_dtype);
        let is_seen = |key: &str| self.data.is_some() || ["trainable_dtype", "master_weights"].contains(&key);
        in_effect.0.retain(|(key, _)| is_known(key) && is_seen(key));
        let given = recipe.settings.iter().filter(|it| !it.value.is_null() && in_effect.get(&it.key).is_null());
        let given: Vec<_> = given.map(|it| (it.key.clone(), it.value.clone())).collect();
        in_effect.0.extend(given);
        if self.data.is_some() && self.observed.is_null() {
            // Until Python has loaded the model, a dtype that nobody gave is not known.
            in_effect.0.retain(|(key, _)| !key.ends_with("dtype") || !recipe.value(key).is_null());
        }
        let setup = Setup {
            settings,
            dtype,
            trainable_dtype,
            in_effect,
            has_adapter,
            trains_everything: !has_adapter,
            training_bytes: (trained + self.size("frozen_bytes") as f64 * growth) as u64,
        };
        Ok(Plan { setup, change: change.clone() })
    }

    fn setup(plan: &Plan) -> &Setup {
        &plan.setup
    }

    fn measure(&mut self, plan: &Plan, asked: &Asked<Plan>) -> Result<Outcome> {
        let answer = self.ask(plan, Some(asked.baseline), asked.failed_on)?;
        Ok(self.outcome(plan, &answer))
    }

    fn has_many_steps(&self) -> bool {
        self.data.is_some()
    }

    fn candidates(&self, setup: &Setup, fault: &Fault) -> Candidates {
        let mut first = Vec::new();
        let is_attention = self.origin.get("op").as_str().is_some_and(|op| op.contains("attention"));
        if self.observed.has("attention") && fault.phase != Phase::Optimizer {
            let is_half_eager =
                setup.settings.eager_attention && self.origin.get("result").get("dtype").as_str() == Some("float16");
            first.extend(is_half_eager.then(|| change(&[("attention", "sdpa")])));
            first.extend(is_attention.then(|| change(&[("attention", "eager")])));
        }
        first.extend(self.for_module());
        let is_unclipped = setup.settings.max_grad_norm.is_none() && self.gradient_norm > 1.0;
        if fault.phase == Phase::Optimizer && is_unclipped && self.data.is_none() {
            first.push(Assignments::from_iter([("max_grad_norm", 1.0.into())]));
        }
        // No dtype mends a tensor that is NaN before the step begins.
        let mut by_memory = if self.origin.has("given") { Vec::new() } else { judge::for_precision(setup, fault) };
        if self.data.is_some() && fault.phase == Phase::Loss {
            by_memory.splice(..0, judge::for_loss(&setup.settings));
        }
        let rows = self.origin.get("rows");
        let are_some = (1..self.origin.get("row_count").as_u64().unwrap_or(0)).contains(&(rows.items().len() as u64));
        let last = are_some.then(|| Assignments::from_iter([("drop_rows", rows.clone())]));
        Candidates { by_memory: [first, by_memory].concat(), last }
    }
}
