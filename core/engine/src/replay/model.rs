//! A scanned checkpoint as replay takes it: weights by name, each with its saved optimizer state.

use std::collections::HashMap;
use std::path::Path;

use ckpt_audit_models::names::is_average;
use ckpt_audit_replay::{Adapter, SavedState, Source, Stored, Weight};
use ckpt_audit_sdk::text::{count, is_lora};
use ckpt_audit_sdk::{Dtype, Origin, Role, Tensor, Value};

use super::dequantize::{self, Quantized};
use super::states::{States, stored};
use crate::subject::Subject;
use crate::supplier::StoredTensors;

pub struct Model<'a> {
    pub subject: ckpt_audit_replay::Subject,
    pub config_path: &'a Path,
    pub weights_path: &'a Path,
    pub notes: Vec<String>,
    pub left_out: Vec<String>,
    /// Why native replay cannot take its quantization or its optimizer's state.
    pub unimplemented: Option<String>,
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
            .map_err(|(file, cause)| format!("{}: {cause}", subject.tables.files[file].path));
        let states = States::new(subject);
        let unimplemented = quantized.as_ref().err().or(states.as_ref().err()).cloned();
        let is_set_aside = states.as_ref().map_or(true, |states| states.is_set_aside);
        let (quantized, states) = (quantized.unwrap_or_default(), states.unwrap_or_default());
        let [own, base] =
            [Origin::Subject, Origin::Base].map(|origin| weights(&subject.tables.tensors, &states, origin, &quantized));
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
        let notes = [
            (states.unmatched > 0)
                .then(|| format!("the saved optimizer state of {unmatched} fits no one weight, so replay left it out")),
            is_set_aside.then(|| "the saved state is another optimizer's, so this one starts afresh".to_owned()),
        ];
        let notes: Vec<_> = notes.into_iter().flatten().collect();
        Ok(Self {
            subject: ckpt_audit_replay::Subject {
                config: config.metadata.clone(),
                weights,
                adapter,
                stacked_states: states.of_stacks,
            },
            config_path: &config.path,
            weights_path,
            left_out: notes.first().map(|_| "saved optimizer state".to_owned()).into_iter().collect(),
            notes,
            unimplemented,
            tensors,
            quantized,
        })
    }
}

fn weights(tensors: &[Tensor], states: &States, origin: Origin, quantized: &HashMap<usize, Quantized>) -> Vec<Weight> {
    let is_weight = |tensor: &&Tensor| {
        tensor.origin == origin
            && matches!(tensor.role, Role::Weight | Role::PackedBits)
            && tensor.position.is_none()
            && !tensor.name.contains(".weight.")
    };
    // A trainer may also save the gathered weights, but the optimizer's state belongs to those in the rank files.
    let has_ranks = tensors.iter().filter(is_weight).any(|tensor| !tensor.parts.is_empty());
    let weights = || tensors.iter().filter(is_weight).filter(|tensor| has_ranks != tensor.parts.is_empty());
    let only_averages = weights().all(is_average);
    let is_left_out = origin == Origin::Subject && states.is_complete();
    let fresh = SavedState { is_left_out, ..SavedState::default() };
    let masters = tensors.iter().filter(|tensor| tensor.role == Role::MasterCopy && tensor.dtype == Dtype::F32);
    let masters: HashMap<_, _> = masters.filter_map(|master| Some((master.parameter?, master))).collect();
    let weight = |tensor: &Tensor| Weight {
        name: tensor.key().to_owned(),
        stored: quantized.get(&tensor.index).map_or_else(
            || stored(tensor),
            |it| Stored { id: tensor.index, dtype: Dtype::F32, shape: it.shape.clone(), first: 0 },
        ),
        quantization: quantized.get(&tensor.index).map(|weight| weight.kind),
        state: SavedState {
            master: masters.get(&tensor.index).filter(|master| master.shape == tensor.shape).map(|it| stored(it)),
            ..states.by_parameter.get(&tensor.index).unwrap_or(&fresh).clone()
        },
    };
    weights().filter(|tensor| only_averages || !is_average(tensor)).map(weight).collect()
}
