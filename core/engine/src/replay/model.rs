//! A scanned checkpoint as replay takes it: weights by name, each with its saved optimizer state.

use std::collections::HashMap;
use std::path::Path;

use ckpt_audit_formats::{SavedOptimizer, saved_optimizers};
use ckpt_audit_layout::is_average;
use ckpt_audit_recipe::peak_rate;
use ckpt_audit_replay::{Adapter, SavedState, Source, Stored, Weight};
use ckpt_audit_sdk::text::{count, is_lora};
use ckpt_audit_sdk::{Dtype, Origin, Role, Tensor, Value};

use super::dequantize::{self, Quantized};
use crate::subject::Subject;
use crate::supplier::StoredTensors;

/// Options of a saved parameter group that change the update, and that no setting stands for.
const OTHER_UPDATES: [&str; 4] = ["amsgrad", "nesterov", "maximize", "dampening"];

pub struct Model<'a> {
    pub subject: ckpt_audit_replay::Subject,
    pub config_path: &'a Path,
    pub weights_path: &'a Path,
    pub notes: Vec<String>,
    tensors: StoredTensors<'a>,
    quantized: HashMap<usize, Quantized<'a>>,
}

impl Source for Model<'_> {
    fn floats(&self, id: usize, first: u64, out: &mut [f32]) -> Result<(), String> {
        match self.quantized.get(&id) {
            Some(weight) => weight.read(&self.tensors, first, out),
            None => self.tensors.floats(id, first, out),
        }
    }

    fn halves(&self, id: usize, first: u64, out: &mut [u8]) -> Result<(), String> {
        self.tensors.halves(id, first, out)
    }
}

impl<'a> Model<'a> {
    pub fn new(subject: &'a Subject) -> Result<Self, String> {
        let label = subject.label.display();
        if let Some(file) = subject.files().find(|file| file.is_damaged()) {
            let path = file.path.display();
            return Err(format!("{path}: it is damaged, so no step can be run; use an earlier save or fetch it again"));
        }
        let adapter_config = subject.scanned.files.iter().find(|file| file.name() == "adapter_config.json");
        if adapter_config.is_some() && subject.base.is_none() {
            return Err(format!("{label}: it is an adapter, and its base model was not found; add --base DIR"));
        }
        let config = subject.files().filter(|file| file.name() == "config.json");
        let config = config.min_by_key(|file| !file.metadata.has("model_type")).ok_or_else(|| {
            format!("{label}: no config.json says which model this is; put it beside the weights, or add --base DIR")
        })?;

        let tensors = StoredTensors::new(subject.files());
        let quantized = dequantize::find(&subject.tables.tensors, &tensors)
            .map_err(|(file, cause)| format!("{}: {cause}", subject.tables.files[file].path))?;
        let states = States::new(subject)?;
        let [own, base] = [Origin::Subject, Origin::Base].map(|origin| states.weights(origin, &quantized));
        // Beside a base, a whole model only borrows its config. Anything less is what trains on top of it.
        let has_lora = adapter_config.is_some() || own.iter().any(|weight| is_lora(&weight.name));
        let (weights_path, weights, adapter) = match &subject.base {
            Some(found) if has_lora || own.len() < base.len() => {
                let config = adapter_config.map_or(Value::Null, |file| file.metadata.clone());
                (&found.path, base, Some(Adapter { config, weights: own }))
            }
            _ => (&subject.label, own, None),
        };
        let unmatched = count(states.unmatched, "parameter");
        let note = format!("the saved optimizer state of {unmatched} fits no one weight, so replay left it out");
        Ok(Self {
            subject: ckpt_audit_replay::Subject { config: config.metadata.clone(), weights, adapter },
            config_path: &config.path,
            weights_path,
            notes: (states.unmatched > 0).then_some(note).into_iter().collect(),
            tensors,
            quantized,
        })
    }
}

fn stored(tensor: &Tensor) -> Stored {
    Stored { id: tensor.index, dtype: tensor.dtype, shape: tensor.shape.clone() }
}

/// Saved optimizer state, by its parameter's place in the tensor table.
struct States<'a> {
    tensors: &'a [Tensor],
    by_parameter: HashMap<usize, SavedState>,
    unmatched: usize,
    /// How many parameters the optimizers hold, with state or without.
    held: usize,
}

impl<'a> States<'a> {
    fn new(subject: &'a Subject) -> Result<Self, String> {
        let mut states = Self { tensors: &subject.tables.tensors, by_parameter: HashMap::new(), unmatched: 0, held: 0 };
        for file in subject.tables.files.iter().filter(|file| file.origin == Origin::Subject) {
            for optimizer in saved_optimizers(&file.metadata) {
                states.add(&optimizer).map_err(|cause| format!("{}: {cause}", file.path))?;
            }
        }
        if states.held == 0 {
            let beta = subject.tables.recipe.value("betas").items().get(1).and_then(Value::as_f64);
            states.add_ungrouped(beta.unwrap_or(0.999));
        }
        Ok(states)
    }

    fn add(&mut self, optimizer: &SavedOptimizer) -> Result<(), String> {
        let decays = |group: &Value| group.get("weight_decay").as_f64().is_some_and(|decay| decay > 0.0);
        let highest = optimizer.groups.iter().map(rate_of).fold(0.0, f64::max);
        let any_decays = optimizer.groups.iter().any(decays);
        for (group, states) in optimizer.groups.iter().zip(&optimizer.states) {
            let is_on = |value: &Value| value.as_bool() == Some(true) || value.as_f64().is_some_and(|n| n != 0.0);
            if let Some(key) = OTHER_UPDATES.iter().find(|key| is_on(group.get(key))) {
                return Err(format!("replay does not implement the optimizer's {key}; replay the weights without it"));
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

    fn weights(&self, origin: Origin, quantized: &HashMap<usize, Quantized>) -> Vec<Weight> {
        let is_weight = |tensor: &&Tensor| {
            tensor.origin == origin
                && matches!(tensor.role, Role::Weight | Role::PackedBits)
                && tensor.position.is_none()
                && !tensor.name.contains(".weight.")
        };
        // A trainer may also save the gathered weights, but the optimizer's state belongs to those in the rank files.
        let has_ranks = self.tensors.iter().filter(is_weight).any(|tensor| !tensor.parts.is_empty());
        let weights = || self.tensors.iter().filter(is_weight).filter(|tensor| has_ranks != tensor.parts.is_empty());
        let only_averages = weights().all(is_average);
        // Only when every parameter of the optimizer is accounted for is a weight without state known to be frozen.
        let is_left_out = origin == Origin::Subject && self.held > 0 && self.held == self.by_parameter.len();
        let fresh = SavedState { is_left_out, ..SavedState::default() };
        let weight = |tensor: &Tensor| Weight {
            name: tensor.key().to_owned(),
            stored: quantized.get(&tensor.index).map_or_else(
                || stored(tensor),
                |it| Stored { id: tensor.index, dtype: Dtype::F32, shape: it.shape.clone() },
            ),
            quantization: quantized.get(&tensor.index).map(|weight| weight.kind),
            state: self.by_parameter.get(&tensor.index).unwrap_or(&fresh).clone(),
        };
        weights().filter(|tensor| only_averages || !is_average(tensor)).map(weight).collect()
    }
}

/// A parameter group's peak rate, or 0 if it records none.
pub(super) fn rate_of(group: &Value) -> f64 {
    peak_rate([group]).map_or(0.0, |(rate, _)| rate)
}
