//! Saved optimizer state, for each weight that it belongs to.

use std::collections::HashMap;

use ckpt_audit_formats::{SavedOptimizer, saved_optimizers};
use ckpt_audit_recipe::peak_rate;
use ckpt_audit_replay::{SavedState, Stored};
use ckpt_audit_sdk::{Origin, Recipe, Role, Source, Tensor, Value};

use crate::subject::Subject;

/// Options of a saved parameter group that change the update, and that no setting stands for.
const OTHER_UPDATES: [&str; 5] = ["amsgrad", "nesterov", "maximize", "dampening", "caution"];
/// Other libraries' switches for Adam's bias correction.
const CORRECTIONS: [&str; 2] = ["correct_bias", "bias_correction"];
/// Options of which a replay has one value for all groups.
const SHARED: [&str; 3] = ["betas", "eps", "momentum"];

pub fn stored(tensor: &Tensor) -> Stored {
    Stored { id: tensor.index, dtype: tensor.dtype, shape: tensor.shape.clone() }
}

/// A parameter group's peak rate, or 0 if it records none.
pub fn rate_of(group: &Value) -> f64 {
    peak_rate([group]).map_or(0.0, |(rate, _)| rate)
}

/// Whether replay can go on from this optimizer's state. If not, it is refused, unless `--set` chose another.
pub fn is_resumable(optimizer: &SavedOptimizer, recipe: &Recipe) -> Result<bool, String> {
    let is_off = |key: &str| optimizer.groups.iter().any(|group| group.get(key).as_bool() == Some(false));
    let kind = match optimizer.kind() {
        Some("adamw" | "adam") if CORRECTIONS.into_iter().any(is_off) => "Adam without bias correction",
        Some("sgd") if optimizer.is_bitsandbytes() => "bitsandbytes' sgd",
        Some("adamw" | "adam" | "sgd") | None => return Ok(true),
        Some("other") => "of a kind that is not known",
        Some(kind) => kind,
    };
    match recipe.get("optimizer").is_some_and(|setting| setting.source == Source::CommandLine) {
        true => Ok(false),
        false => Err(format!(
            "its optimizer is {kind}, and replay implements only PyTorch's adamw, adam and sgd; \
             try one of those with --set optimizer=adamw"
        )),
    }
}

/// Saved optimizer state, by its parameter's place in the tensor table.
#[derive(Default)]
pub struct States<'a> {
    tensors: &'a [Tensor],
    pub by_parameter: HashMap<usize, SavedState>,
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
        self.held > 0 && self.held == self.by_parameter.len()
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
            let is_on = |value: &Value| value.as_bool() == Some(true) || value.as_f64().is_some_and(|n| n != 0.0);
            if let Some(key) = OTHER_UPDATES.iter().find(|key| is_on(group.get(key))) {
                let value = group.get(key);
                return Err(format!(
                    "replay does not implement the optimizer's {key}={value}; replay the weights without it"
                ));
            }
            self.held += states.len();
            for state in states {
                let Some(first) = self.tensor(state.get("exp_avg")).or(self.tensor(state.get("momentum_buffer")))
                else {
                    continue;
                };
                let Some(parameter) = first.parameter else {
                    self.unmatched += 1;
                    continue;
                };
                self.check_alike((group, kind, highest), recipe)?;
                let step = if state.has("step") { state.get("step") } else { group.get("step") };
                let step = step.as_f64().or_else(|| Some(self.tensor(step)?.stats?.max));
                let saved = SavedState {
                    first_moment: Some(stored(first)),
                    second_moment: self.tensor(state.get("exp_avg_sq")).map(stored),
                    step: step.unwrap_or(0.0) as u64,
                    decays: any_decays.then(|| decays(group)),
                    rate_share: (highest > 0.0).then(|| rate_of(group) / highest),
                    is_left_out: false,
                };
                self.by_parameter.insert(parameter, saved);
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
            let (first_moment, second_moment) = (Some(stored(first)), with_role(Role::SecondMoment).map(stored));
            let saved = SavedState { first_moment, second_moment, step: step as u64, ..SavedState::default() };
            self.by_parameter.insert(parameter, saved);
        }
    }

    fn tensor(&self, value: &Value) -> Option<&'a Tensor> {
        if let Value::Tensor(index) = value { self.tensors.get(*index) } else { None }
    }
}
