//! What a recipe means for each recorded weight and parameter group.

use ckpt_audit_compute::Precision;
use ckpt_audit_sdk::text::{is_lora, number};
use ckpt_audit_sdk::{Recipe, Source, Value};

use super::{Recorded, Trained};
use crate::judge::Setup;
use crate::optimizers::{Group, Prepare};
use crate::settings::{Optimizer, Settings};
use crate::{Assignments, Error, Result};

/// Settings that each parameter group has its own value of.
const OF_GROUP: [&str; 8] = ["lr", "eps", "betas", "weight_decay", "momentum", "fused", "amsgrad", "nesterov"];
const OF_STEP: [&str; 6] = ["dtype", "trainable_dtype", "master_weights", "master_dtype", "optimizer", "max_grad_norm"];
/// Options of a group that change the update in a way that is not implemented.
const REFUSED: [&str; 3] = ["dampening", "caution", "centered"];

/// Whether a setting bears on the optimizer's step.
pub fn is_replayed(key: &str) -> bool {
    OF_GROUP.contains(&key) || OF_STEP.contains(&key)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rates {
    Recorded,
    /// A warm-up starts at or near 0, where no fix could be judged.
    Peak,
}

#[derive(Clone, PartialEq)]
pub struct GroupPlan {
    pub settings: Settings,
    maximize: bool,
}

#[derive(Clone)]
pub struct Plan {
    /// With the highest rate of the groups.
    pub setup: Setup,
    pub groups: Vec<GroupPlan>,
    /// For each weight, the dtype that the model holds it in.
    pub precisions: Vec<Precision>,
    pub is_as_recorded: bool,
    pub notes: Vec<String>,
    was_on_cpu: bool,
    unscale: f32,
    clip: f32,
}

impl Plan {
    pub fn new(recorded: &Recorded, recipe: &Recipe, rates: Rates) -> Result<Self> {
        let is_given = |key: &str| recipe.get(key).is_some_and(|setting| setting.source > Source::Checkpoint);
        let mut of_optimizer = recipe.clone();
        of_optimizer.settings.retain(|setting| is_replayed(&setting.key));
        let settings = Settings::new(&of_optimizer, &[])?;
        if settings.optimizer == Optimizer::Adafactor {
            // Its update of one value depends on whole rows and columns.
            return Err(Error::Setting("replay does not implement adafactor from recorded gradients".to_owned()));
        }

        let figure = |group: &Value, key: &str| group.get(key).as_f64().unwrap_or(0.0);
        let highest = recorded.peak_rates.iter().copied().fold(0.0, f64::max);
        let any_decays = recorded.groups.iter().any(|group| figure(group, "weight_decay") > 0.0);
        let plan_group = |(group, &peak): (&Value, &f64)| {
            let is_on = |key: &str| group.get(key).as_bool() == Some(true) || figure(group, key) != 0.0;
            if let Some(key) = REFUSED.iter().find(|key| is_on(key)) {
                return Err(Error::Setting(format!("replay does not implement the optimizer's {key}")));
            }
            let own = OF_GROUP.into_iter().filter_map(|key| {
                let value = match (key, is_given(key)) {
                    ("lr", true) if highest > 0.0 => (settings.lr * peak / highest).into(),
                    ("lr", false) if rates == Rates::Peak => peak.into(),
                    ("weight_decay", true) if any_decays && figure(group, key) == 0.0 => 0.0.into(),
                    ("fused" | "amsgrad" | "nesterov", false) => is_on(key).into(),
                    (_, true) => return None,
                    (_, false) => group.get(key).clone(),
                };
                Some((key, value)).filter(|(_, value)| !value.is_null())
            });
            let settings = Settings::new(&own.collect::<Assignments>().applied_to(&of_optimizer), &[])?;
            Ok(GroupPlan { settings, maximize: is_on("maximize") })
        };
        let groups: Vec<_> = recorded.groups.iter().zip(recorded.peak_rates).map(plan_group).collect::<Result<_>>()?;

        let precision_of = |weight: &Trained| {
            let follows_model = is_given("dtype") && !is_lora(&weight.name);
            let given = settings.trainable_dtype.filter(|_| is_given("trainable_dtype"));
            let own = Precision::of(weight.before.dtype).ok_or_else(|| {
                Error::Weights(format!(
                    "replay does not implement {} weights, as {} is",
                    weight.before.dtype, weight.name
                ))
            })?;
            Ok(given.or(settings.dtype.filter(|_| follows_model)).unwrap_or(own))
        };
        let precisions: Vec<_> = recorded.weights.iter().map(precision_of).collect::<Result<_>>()?;

        // The gradients are clipped already, so only another limit changes them.
        let factor = |most: Option<f64>, norm: f64| most.map_or(1.0, |most| (most / (norm + 1e-6)).min(1.0));
        let clip = match recorded.norm_before_clipping {
            _ if !is_given("max_grad_norm") => 1.0,
            Some(norm) => {
                factor(settings.max_grad_norm, norm) / factor(recorded.observed.get("max_grad_norm").as_f64(), norm)
            }
            None => factor(settings.max_grad_norm, recorded.norm()?),
        };
        let setup = setup(recorded, recipe, &groups, &precisions)?;
        let mut plan = Self {
            setup,
            groups,
            precisions,
            is_as_recorded: !OF_GROUP.iter().chain(&OF_STEP).any(|key| is_given(key)),
            notes: Vec::new(),
            was_on_cpu: recorded.was_on_cpu,
            unscale: recorded.gradient_scale.recip() as f32,
            clip: clip as f32,
        };
        let rate = recorded.groups.iter().map(|group| figure(group, "lr")).fold(0.0, f64::max);
        if rate < highest && !is_given("lr") {
            let (rate, highest) = (number(rate), number(highest));
            plan.notes.push(format!("the step's rate was {rate}; fixes are judged at the peak rate, {highest}"));
        }
        Ok(plan)
    }

    /// The same step wholly in float32, with the baseline's eps: what a fix is measured against.
    pub fn reference(&self, baseline: &Self) -> Self {
        let mut reference = self.clone();
        reference.precisions.fill(Precision::F32);
        for (group, original) in reference.groups.iter_mut().zip(&baseline.groups) {
            group.settings = group.settings.reference(original.settings.eps);
        }
        reference
    }

    /// Whether the two make the same update.
    pub fn updates_as(&self, other: &Self) -> bool {
        let essence = |group: &GroupPlan| (group.settings.reference(group.settings.eps), group.settings.fused);
        self.groups.iter().map(essence).eq(other.groups.iter().map(essence))
            && (&self.precisions, self.setup.settings.master_weights, self.clip)
                == (&other.precisions, other.setup.settings.master_weights, other.clip)
    }

    /// The optimizer's settings for a weight, and what happens to its gradient first.
    pub fn of_weight(&self, at: usize, weight: &Trained) -> ((&Settings, Group), Prepare) {
        let GroupPlan { settings, maximize } = &self.groups[weight.group];
        let precision = if settings.master_weights { Precision::F32 } else { self.precisions[at] };
        let unscale = if *maximize { -self.unscale } else { self.unscale };
        // On a CPU, `add(other, alpha=...)` first rounds `alpha` to the tensors' dtype.
        let alpha = |value: f64, is_alpha: bool| match is_alpha && self.was_on_cpu && !settings.fused {
            true => precision.round(value as f32).into(),
            false => value,
        };
        let lr = alpha(settings.lr, settings.optimizer == Optimizer::Sgd);
        let decay = alpha(settings.weight_decay, !matches!(settings.optimizer, Optimizer::AdamW | Optimizer::Lion));
        let group = Group { lr, decay };
        ((settings, group), Prepare { unscale, clip: self.clip, precision })
    }

    /// Adam moves a weight by about the rate. SGD has no usual size.
    pub fn usual_update(&self, weight: &Trained) -> f32 {
        let settings = &self.groups[weight.group].settings;
        if settings.optimizer == Optimizer::Sgd { 0.0 } else { settings.lr as f32 }
    }
}

fn setup(recorded: &Recorded, recipe: &Recipe, groups: &[GroupPlan], precisions: &[Precision]) -> Result<Setup> {
    // What acts before the optimizer need not be something that replay could run.
    let mut settings = Settings::leaving_out(recipe, &[], |_| true)?;
    settings.lr = groups.iter().map(|group| group.settings.lr).fold(0.0, f64::max);

    let size = |precision: Precision| precision.dtype().size() as f64;
    let observed = recorded.observed.get("dtype").as_str().and_then(ckpt_audit_sdk::Dtype::parse);
    let growth = settings.dtype.zip(observed.and_then(Precision::of)).map_or(1.0, |(now, was)| size(now) / size(was));
    let each = |(weight, &precision): (&Trained, &Precision)| {
        weight.count() as f64 * crate::memory::bytes_to_train(precision, &settings) as f64
    };
    let trained: f64 = recorded.weights.iter().zip(precisions).map(each).sum();
    let narrowest = precisions.iter().copied().min_by_key(|precision| precision.largest() as u128);
    let trainable_dtype = narrowest.unwrap_or(Precision::F32);
    let dtype = settings.dtype.unwrap_or(trainable_dtype);
    Ok(Setup {
        in_effect: with_recorded(settings.describe(dtype, trainable_dtype), recipe),
        dtype,
        trainable_dtype,
        has_adapter: recorded.recipe.get("trainable_dtype").is_some(),
        trains_everything: recorded.frozen.0 == 0,
        training_bytes: (trained + recorded.frozen.1 as f64 * growth) as u64,
        settings,
    })
}

/// The optimizer's settings as they took effect, and the others as they were recorded.
fn with_recorded(mut described: Assignments, recipe: &Recipe) -> Assignments {
    described.0.retain(|(key, _)| is_replayed(key));
    let others = recipe.settings.iter().filter(|setting| !is_replayed(&setting.key));
    described.0.extend(others.map(|setting| (setting.key.clone(), setting.value.clone())));
    described
}

impl Trained {
    pub(super) fn count(&self) -> u64 {
        self.before.shape.iter().product()
    }
}
