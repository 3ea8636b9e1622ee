//! transformers 5 holds all of a layer's experts in two tensors, and so has its optimizer's state. Some saves
//! keep the weights so too.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::{SavedState, Stored, Subject, Weight};

/// Each stacked tensor, with the matrices that every expert has in it.
const STACKS: [(&str, &[&str]); 2] = [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];

/// What Mixtral's saves call the same.
const OF_MIXTRAL: [(&str, &str); 4] =
    [(".block_sparse_moe.", ".mlp."), (".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")];

/// The weights, with each expert's matrices and their state on their own.
pub fn taken_apart(Subject { weights, stacked_states, .. }: &Subject) -> Cow<'_, [Weight]> {
    if stacked_states.is_empty() && weights.iter().all(|weight| matrices(weight).is_none()) {
        return weights.into();
    }
    let of_state = |(name, state): &(String, SavedState)| {
        let stored = state.tensors.first()?.1.clone();
        matrices(&Weight { name: name.clone(), stored, state: state.clone(), quantization: None })
    };
    let states: HashMap<_, _> =
        stacked_states.iter().filter_map(of_state).flatten().map(|it| (it.name, it.state)).collect();
    let with_state = |weight: &Weight| {
        let name = OF_MIXTRAL.iter().fold(weight.name.clone(), |name, (old, new)| name.replace(old, new));
        Weight { state: states.get(&name).unwrap_or(&weight.state).clone(), ..weight.clone() }
    };
    weights.iter().flat_map(|weight| matrices(weight).unwrap_or_else(|| vec![with_state(weight)])).collect()
}

fn matrices(whole: &Weight) -> Option<Vec<Weight>> {
    let (module, leaf) = whole.name.rsplit_once('.').filter(|(module, _)| module.contains(".experts"))?;
    let (_, names) = STACKS.iter().find(|(stack, _)| *stack == leaf)?;
    let (&[experts, rows, width], each) = (&whole.stored.shape[..], names.len() as u64) else { return None };
    let matrix = |index: u64| {
        let shape = vec![rows / each, width];
        let part = |stored: &Stored| Stored { first: index * shape[0] * width, shape: shape.clone(), ..*stored };
        let fits = |stored: &&Stored| stored.shape == whole.stored.shape;
        let SavedState { tensors, master, .. } = &whole.state;
        let tensors = tensors.iter().filter_map(|(key, stored)| Some((*key, Some(stored).filter(fits).map(part)?)));
        Weight {
            name: format!("{module}.{}.{}.weight", index / each, names[(index % each) as usize]),
            stored: part(&whole.stored),
            state: SavedState {
                tensors: tensors.collect(),
                master: master.as_ref().filter(fits).map(part),
                ..whole.state
            },
            quantization: whole.quantization,
        }
    };
    // A tensor with no values could claim any number of experts.
    (rows * width > 0).then(|| (0..experts * each).map(matrix).collect())
}
