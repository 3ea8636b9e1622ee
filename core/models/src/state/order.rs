//! The order in which a model registered its parameters. safetensors does not keep it, and the family table does.

use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::text::is_lora;
use ckpt_audit_sdk::{Tensor, Value};

use super::Candidate;
use crate::family::Blueprint;
use crate::loading::{Loaded, Piece};
use crate::lora::classes_for;

/// The parameters of a LoRA layer, which come after those of the module that it wraps.
const IN_LORA_LAYER: [&str; 6] =
    ["lora_A.", "lora_B.weight", "lora_B.bias", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"];

/// Whether a class may have no place for these matrices.
type MayBeLeft<'a> = &'a dyn Fn(&[&Tensor]) -> bool;

/// The parameters as the loaded model has them, if a class of the config's family has a place for them all.
pub(super) fn registered<'t>(tensors: &[&'t Tensor], config: &Value, adapter: &Value) -> Option<Vec<Candidate<'t>>> {
    let classes = classes_for(adapter, config);
    // The table has few buffers. One whose shape no parameter shares cannot mislead.
    let are_unlike_the_rest = |left: &[&Tensor]| {
        let shapes: HashSet<_> = left.iter().map(|tensor| &tensor.shape).collect();
        tensors.iter().filter(|tensor| shapes.contains(&tensor.shape)).count() == left.len()
    };
    let may_be_left: [MayBeLeft; 2] = [&|left| left.is_empty(), &are_unlike_the_rest];
    may_be_left.into_iter().find_map(|may_be_left| classes.iter().find_map(|it| in_class(it, tensors, may_be_left)))
}

fn in_class<'t>(class: &Blueprint, tensors: &[&'t Tensor], may_be_left: MayBeLeft) -> Option<Vec<Candidate<'t>>> {
    let (matrices, whole): (Vec<&Tensor>, Vec<_>) = tensors.iter().partition(|tensor| is_lora(tensor.key()));
    let names = matrices.iter().map(|tensor| tensor.plain_key()).collect::<Vec<_>>();
    let loaded = Loaded::among(class, whole.iter().map(|it| (it.plain_key(), *it)).collect(), &names, false)?;
    if !may_be_left(&loaded.left().filter(|tensor| tensor.shape.len() > 1).collect::<Vec<_>>()) {
        return None;
    }
    let parameters = &loaded.layout.parameters;
    // A tied parameter is registered under its first name, whichever it was saved under.
    let mut firsts = HashMap::new();
    let mut taken = HashSet::new();
    let mut ranked = Vec::new();
    for (place, (expected, pieces)) in parameters.iter().zip(&loaded.pieces).enumerate() {
        let first = *firsts.entry(expected.tie.as_ref().map_or(&expected.name, |(source, _)| source)).or_insert(place);
        let candidate = match pieces[..] {
            [] => continue,
            _ if expected.is_buffer => continue,
            [Piece { tensor, conversion: None, .. }] => Candidate::stored(tensor),
            [Piece { conversion: None, .. }, ..] => return None,
            _ => Candidate::joined(expected, pieces),
        };
        ranked.push(((if matrices.is_empty() && taken.insert(first) { first } else { place }, 0, 0), candidate));
    }

    let modules = parameters.iter().enumerate().filter_map(|(place, it)| Some((it.name.rsplit_once('.')?.0, place)));
    let last_places: HashMap<_, _> = modules.filter(|_| !matrices.is_empty()).collect();
    for tensor in matrices {
        let key = tensor.plain_key();
        let (module, leaf) = key.split_at(key.rfind(".lora_")?);
        let rank = IN_LORA_LAYER.iter().position(|name| leaf[1..].starts_with(name))?;
        // Each adapted parameter of fused experts wraps those before it.
        let outwardness = usize::MAX - tensor.key().matches(".base_layer").count();
        ranked.push(((*last_places.get(module)?, outwardness, rank), Candidate::stored(tensor)));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.is_sorted_by(|a, b| a.0 < b.0).then(|| ranked.into_iter().map(|(_, candidate)| candidate).collect())
}
