//! Decides which tensor of one checkpoint is which of the other, across formats that name them differently.

use std::collections::HashMap;

use ckpt_audit_sdk::Tensor;
use ckpt_audit_sdk::abi::Tables;

/// Where a training checkpoint keeps the weights that an export would hold, as against an average or a teacher.
const MODEL_CONTAINERS: [&str; 5] = ["", "model", "module", "state_dict", "model_state_dict"];

/// What identifies a tensor in one pass, if anything does.
type Identity = fn(&Tensor, &Tables) -> Option<String>;

/// Identities before and after, surest first. A pass pairs the tensors whose identity is unique on both sides.
const PASSES: [[Identity; 2]; 8] = [
    [state_of_parameter, state_of_parameter],
    [name_in_file, name_in_file],
    [name, name],
    [model_key, model_key],
    [key, key],
    [state_at_position, state_at_position],
    // A Lightning module or a task head holds the model under one more name.
    [inner_key_and_shape, key_and_shape],
    [key_and_shape, inner_key_and_shape],
];

/// Every tensor once, in the order of `after` and then of what only `before` has.
pub(super) fn pair_up<'a>(before: &'a Tables, after: &'a Tables) -> Vec<[Option<&'a Tensor>; 2]> {
    let mut pairs: Vec<_> = after.tensors.iter().map(|tensor| [None, Some(tensor)]).collect();
    let mut is_paired = vec![false; before.tensors.len()];
    for [identify_before, identify_after] in PASSES {
        let earlier = unique(before.tensors.iter().filter(|it| !is_paired[it.index]), |it| identify_before(it, before));
        let later =
            unique(after.tensors.iter().filter(|it| pairs[it.index][0].is_none()), |it| identify_after(it, after));
        for (old, new) in later.iter().filter_map(|(identity, new)| Some((earlier.get(identity)?, new))) {
            let owners = state_of_parameter(old, before).zip(state_of_parameter(new, after));
            // Freezing a layer moves every later parameter's state to another position.
            if owners.is_none_or(|(old, new)| is_same_name(&old, &new)) {
                (pairs[new.index][0], is_paired[old.index]) = (Some(*old), true);
            }
        }
    }
    pairs.extend(before.tensors.iter().filter(|it| !is_paired[it.index]).map(|tensor| [Some(tensor), None]));
    pairs
}

fn unique<'a>(
    tensors: impl Iterator<Item = &'a Tensor>,
    identify: impl Fn(&Tensor) -> Option<String>,
) -> HashMap<String, &'a Tensor> {
    let mut seen = HashMap::new();
    for (identity, tensor) in tensors.filter_map(|tensor| Some((identify(tensor)?, tensor))) {
        seen.entry(identity).and_modify(|only| *only = None).or_insert(Some(tensor));
    }
    seen.into_iter().filter_map(|(identity, only)| Some((identity, only?))).collect()
}

fn is_same_name(a: &str, b: &str) -> bool {
    let is_inside = |inner: &str, outer: &str| outer.split_once('.').is_some_and(|(_, rest)| rest == inner);
    a == b || is_inside(a, b) || is_inside(b, a)
}

fn state_of_parameter(tensor: &Tensor, tables: &Tables) -> Option<String> {
    let joined = Some(tensor.parameter_name.as_str()).filter(|name| tensor.position.is_some() && !name.is_empty());
    let parameter = joined.or_else(|| Some(tables.tensors[tensor.parameter?].plain_key()))?;
    Some(format!("{parameter}/{}/{}", tensor.role, tensor.position.map_or("", |_| tensor.key())))
}

fn state_at_position(tensor: &Tensor, _: &Tables) -> Option<String> {
    Some(format!("{}/{}", tensor.position?, tensor.key()))
}

fn name_in_file(tensor: &Tensor, tables: &Tables) -> Option<String> {
    Some(format!("{}/{}", tables.files[tensor.file].name(), tensor.name))
}

fn name(tensor: &Tensor, _: &Tables) -> Option<String> {
    Some(tensor.name.clone())
}

fn model_key(tensor: &Tensor, tables: &Tables) -> Option<String> {
    key(tensor, tables).filter(|_| MODEL_CONTAINERS.contains(&tensor.container()))
}

fn key(tensor: &Tensor, _: &Tables) -> Option<String> {
    (tensor.position.is_none() && tensor.parameter.is_none()).then(|| tensor.plain_key().to_owned())
}

fn key_and_shape(tensor: &Tensor, tables: &Tables) -> Option<String> {
    Some(format!("{}{:?}", key(tensor, tables)?, tensor.shape))
}

/// A bare `weight` says too little to be the same tensor as `fc.weight`.
fn inner_key_and_shape(tensor: &Tensor, tables: &Tables) -> Option<String> {
    let outer = key_and_shape(tensor, tables)?;
    let (wrapper, inner) = outer.split_once('.')?;
    (inner.contains('.') && wrapper.parse::<u64>().is_err()).then(|| inner.to_owned())
}
