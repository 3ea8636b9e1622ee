//! Saved optimizer state, for each weight that it belongs to.

use std::collections::HashMap;

use ckpt_audit_formats::{SavedOptimizer, saved_optimizers};
use ckpt_audit_recipe::peak_rate;
use ckpt_audit_replay::{RMSPROP_ALPHA, SavedState, Stored};
use ckpt_audit_sdk::{Origin, Recipe, Role, Source, Tensor, Value};

use crate::subject::Subject;

/// Options of a saved parameter group that change the update, and that no setting stands for.
const OTHER_UPDATES: [&str; 7] =
    ["maximize", "dampening", "caution", "centered", "scale_parameter", "relative_step", "beta1"];
/// Options that replay has only at their defaults, with the optimizer that has each.
const FIXED: [(&str, &str, f64); 3] =
    [("rmsprop", "alpha", RMSPROP_ALPHA), ("adafactor", "decay_rate", -0.8), ("adafactor", "clip_threshold", 1.0)];
/// Other libraries' switches for Adam's bias correction.
const CORRECTIONS: [&str; 2] = ["correct_bias", "bias_correction"];
/// Options of which a replay has one value for all groups.
const SHARED: [&str; 5] = ["betas", "eps", "momentum", "amsgrad", "nesterov"];

pub fn stored(tensor: &Tensor) -> Stored {
    Stored { id: tensor.index, dtype: tensor.dtype, shape: tensor.shape.clone(), first: 0 }
}

/// Where newer versions of bitsandbytes save their state.
const OF_BITSANDBYTES: &str = "__bnb_optimizer_quant_state__";

/// Refuses a group with an option that changes its update, beyond those that are `implemented`.
pub fn check_options(group: &Value, kind: Option<&str>, implemented: &[&str]) -> Result<(), String> {
    let is_on =
        |key: &&str| group.get(key).as_bool() == Some(true) || group.get(key).as_f64().is_some_and(|n| n != 0.0);
    let is_changed = |&&(own, key, usual): &&(&str, &str, f64)| {
        kind == Some(own) && group.get(key).as_f64().is_some_and(|it| it != usual)
    };
    let others = OTHER_UPDATES
        .into_iter()
        .filter(|key| !implemented.contains(key) && (*key != "beta1" || kind == Some("adafactor")));
    match others.into_iter().find(is_on).or(FIXED.iter().find(is_changed).map(|fixed| fixed.1)) {
        Some(key) => Err(format!(
            "replay does not implement the optimizer's {key}={}; replay the weights without it",
            group.get(key)
        )),
        None => Ok(()),
    }
}

/// A parameter group's peak rate, or 0 if it records none.
pub fn rate_of(group: &Value) -> f64 {
    peak_rate([group]).map_or(0.0, |(rate, _)| rate)
}

/// Whether replay can go on from this optimizer's state. If not, it is refused, unless `--set` chose another.
pub fn is_resumable(optimizer: &SavedOptimizer, recipe: &Recipe) -> Result<bool, String> {
    let is_off = |key: &str| optimizer.groups.iter().any(|group| group.get(key).as_bool() == Some(false));
    let is_quantized = |state: &&Value| state.has("qmap1") || state.get(OF_BITSANDBYTES).has("qmap1");
    let kind = match optimizer.kind() {
        Some("adamw" | "adam") if CORRECTIONS.into_iter().any(is_off) => "Adam without bias correction",
        Some("sgd") if optimizer.is_bitsandbytes() => "bitsandbytes' sgd",
        Some("rmsprop") if optimizer.is_bitsandbytes() => "bitsandbytes' rmsprop",
        Some("lion") if optimizer.states.iter().flatten().any(is_quantized) => "lion in 8 bits",
        Some("adafactor") if !optimizer.groups[0].has("decay_rate") => "PyTorch's own adafactor",
        Some("adamw" | "adam" | "sgd" | "lion" | "rmsprop" | "adafactor") | None => return Ok(true),
        Some("other") => "of a kind that is not known",
        Some(kind) => kind,
    };
    match recipe.get("optimizer").is_some_and(|setting| setting.source == Source::CommandLine) {
        true => Ok(false),
        false => Err(format!(
            "its optimizer is {kind}, which replay does not implement; try another with --set optimizer=adamw"
        )),
    }
}

/// Saved optimizer state, by its parameter's place in the tensor table.
#[derive(Default)]
pub struct States<'a> {
    tensors: &'a [Tensor],
    pub by_parameter: HashMap<usize, SavedState>,
    /// That of a layer's experts, which is stacked where their weights are saved apart, by the stack's name.
    pub of_stacks: Vec<(String, SavedState)>,
    pub unmatched: usize,
    /// Whether there is state that the chosen optimizer cannot take.
    pub is_set_aside: bool,
    /// The first group that holds a weight, its optimizer's kind and that one's peak rate.
    leading: Option<(&'a Value, Option<&'static str>, f64)>,
    /// How many parameters the optimizers hold, with state or without.
    held: usize,
}

impl<'a> States<'a> {
    pub fn new(subject: &'a Subject) -> Result<Self, String> {
        let mut states = Self { tensors: &subject.tables.tensors, ..Self::default() };
        for file in subject.tables.files.iter().filter(|file| file.origin == Origin::Subject) {
            for optimizer in saved_optimizers(&file.metadata) {
                states.add(&optimizer, &subject.tables.recipe).map_err(|cause| format!("{}: {cause}", file.path))?;
            }
        }
        if states.held == 0 && !states.is_set_aside {
            let beta = subject.tables.recipe.value("betas").items().get(1).and_then(Value::as_f64);
            states.add_ungrouped(beta.unwrap_or(0.999));
        }
        Ok(states)
    }

    /// Only when every parameter of the optimizer is accounted for is a weight without state known to be frozen.
    pub fn is_complete(&self) -> bool {
        self.held > 0 && self.held == self.by_parameter.len() + self.of_stacks.len()
    }

    fn add(&mut self, optimizer: &SavedOptimizer<'a>, recipe: &Recipe) -> Result<(), String> {
        if !is_resumable(optimizer, recipe)? {
            self.is_set_aside = true;
            return Ok(());
        }
        let kind = optimizer.kind();
        let decays = |group: &Value| group.get("weight_decay").as_f64().is_some_and(|decay| decay > 0.0);
        let highest = optimizer.groups.iter().map(rate_of).fold(0.0, f64::max);
        let any_decays = optimizer.groups.iter().any(decays);
        for (group, states) in optimizer.groups.iter().zip(&optimizer.states) {
            check_options(group, kind, &[])?;
            self.held += states.len();
            for state in states {
                let of_lion = [state, state.get(OF_BITSANDBYTES)].map(|it| ("exp_avg", it.get("state1")));
                let entries = SavedState::KEYS.into_iter().map(|key| (key, state.get(key))).chain(of_lion);
                let tensors: Vec<_> = entries.filter_map(|(key, value)| Some((key, self.tensor(value)?))).collect();
                let Some(&(_, first)) = tensors.first() else { continue };
                if first.parameter.is_none() && !first.parameter_name.contains(".experts.") {
                    self.unmatched += 1;
                    continue;
                }
                self.check_alike((group, kind, highest), recipe)?;
                let step = if state.has("step") { state.get("step") } else { group.get("step") };
                let step = step.as_f64().or_else(|| Some(self.tensor(step)?.stats?.max));
                let saved = SavedState {
                    tensors: tensors.into_iter().map(|(key, tensor)| (key, stored(tensor))).collect(),
                    step: step.unwrap_or(0.0) as u64,
                    decays: any_decays.then(|| decays(group)),
                    rate_share: (highest > 0.0).then(|| rate_of(group) / highest),
                    ..SavedState::default()
                };
                match first.parameter {
                    Some(parameter) => drop(self.by_parameter.insert(parameter, saved)),
                    None => self.of_stacks.push((first.parameter_name.clone(), saved)),
                }
            }
        }
        Ok(())
    }

    /// Refuses a group that steps otherwise than the first, in a way that `--set` has not made the same for all.
    fn check_alike(&mut self, own: (&'a Value, Option<&'static str>, f64), recipe: &Recipe) -> Result<(), String> {
        let first = *self.leading.get_or_insert(own);
        let of_groups = SHARED.into_iter().map(|key| (key, own.0.get(key) != first.0.get(key)));
        let is_set = |key: &str| recipe.get(key).is_some_and(|setting| setting.source == Source::CommandLine);
        let mut all = [("optimizer", own.1 != first.1), ("lr", own.2 != first.2)].into_iter().chain(of_groups);
        match all.find(|&(key, differs)| differs && !is_set(key)) {
            Some((key, _)) => Err(format!(
                "its parameter groups or optimizers differ in {key}, and replay has one for all; choose with --set {key}=VALUE"
            )),
            None => Ok(()),
        }
    }

    /// Paddle's state has no parameter groups, and in place of a step count has the next step's power of each beta.
    fn add_ungrouped(&mut self, second_beta: f64) {
        let mut by_position = HashMap::<_, Vec<_>>::new();
        for tensor in self.tensors.iter().filter(|tensor| tensor.origin == Origin::Subject) {
            if let Some(position) = tensor.position {
                by_position.entry((tensor.file, position)).or_default().push(tensor);
            }
        }
        for state in by_position.into_values() {
            let with_role = |role| state.iter().copied().find(|tensor| tensor.role == role);
            let Some(first) = with_role(Role::FirstMoment) else { continue };
            let Some(parameter) = first.parameter else {
                self.unmatched += 1;
                continue;
            };
            let power = state.iter().find(|tensor| tensor.name.contains("_beta2_pow_acc_")).and_then(|it| it.stats);
            let step =
                power.map_or(0.0, |power| power.max.max(f32::MIN_POSITIVE.into()).log(second_beta).round() - 1.0);
            let second = with_role(Role::SecondMoment).map(|second| ("exp_avg_sq", stored(second)));
            let first = (if second.is_some() { "exp_avg" } else { "momentum_buffer" }, stored(first));
            let saved = SavedState {
                tensors: [first].into_iter().chain(second).collect(),
                step: step as u64,
                ..SavedState::default()
            };
            self.by_parameter.insert(parameter, saved);
        }
    }

    fn tensor(&self, value: &Value) -> Option<&'a Tensor> {
        if let Value::Tensor(index) = value { self.tensors.get(*index) } else { None }
    }
}
