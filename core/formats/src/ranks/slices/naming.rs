//! Gives a slice's optimizer state its parameters' names, since positions mean something else on each stage.

use std::collections::HashMap;
use std::mem::take;

use ckpt_audit_sdk::{Role, Value};

use crate::StoredTensor;

/// Where Megatron keeps the float32 copies, beside the inner optimizer.
const MASTERS: &str = "fp32_from_fp16_params";
/// Each parameter is sought among the weights. No stage comes near this many pairs.
const MOST_PAIRS: usize = 1 << 26;

pub fn entry<'a>(map: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    let Value::Map(entries) = map else { return None };
    entries.iter_mut().rfind(|(name, _)| name == key).map(|(_, value)| value)
}

/// Names the state of each optimizer under `node`. State that fits no names is taken out, to be listed by its rank.
pub fn name_state(node: &mut Value, weights: &[(String, Value)], tensors: &[StoredTensor]) {
    let is_optimizer = |node: &Value| node.has("state") && node.has("param_groups");
    if is_optimizer(node) {
        return name_one(node, &Value::Null, weights, tensors);
    }
    let masters = entry(node, MASTERS).map(take).unwrap_or_default();
    match node {
        Value::Map(entries) => entries.iter_mut().for_each(|(_, inner)| match is_optimizer(inner) {
            true => name_one(inner, &masters, weights, tensors),
            false => name_state(inner, weights, tensors),
        }),
        Value::List(items) => items.iter_mut().for_each(|inner| name_state(inner, weights, tensors)),
        _ => {}
    }
}

fn name_one(optimizer: &mut Value, masters: &Value, weights: &[(String, Value)], tensors: &[StoredTensor]) {
    let groups: Vec<_> =
        optimizer.get("param_groups").items().iter().map(|it| it.get("params").items().to_vec()).collect();
    if groups.iter().flatten().all(|param| param.as_str().is_some()) {
        return;
    }
    let Some(Value::Map(saved)) = entry(optimizer, "state").map(take) else { return };
    let mut saved: HashMap<_, _> = saved.into_iter().collect();
    let mut states: Vec<Vec<Value>> = Vec::new();
    for (group, masters) in groups.iter().zip(masters.items().iter().chain(std::iter::repeat(&Value::Null))) {
        let mut own: Vec<_> =
            group.iter().map(|it| saved.remove(&it.to_string()).unwrap_or(Value::Map(vec![]))).collect();
        for (state, master) in own.iter_mut().zip(masters.items()).filter(|_| masters.items().len() == group.len()) {
            if let Value::Map(entries) = state {
                entries.push(("master_param".to_owned(), master.clone()));
            }
        }
        states.push(own);
    }
    let names = fit(&states, weights, tensors).unwrap_or_default();
    let named = names.iter().flatten().zip(states.into_iter().flatten());
    entry(optimizer, "state")
        .into_iter()
        .for_each(|state| *state = Value::map(named.clone().map(|(name, it)| (*name, it))));
    let Some(Value::List(groups)) = entry(optimizer, "param_groups") else { return };
    for (at, params) in groups.iter_mut().map(|group| entry(group, "params")).enumerate() {
        params.into_iter().for_each(|params| *params = names.get(at).cloned().unwrap_or_default().into());
    }
}

/// Each group lists its parameters in the model's order. That is sure to be right only if no weight is left over.
fn fit<'a>(
    states: &[Vec<Value>],
    weights: &'a [(String, Value)],
    tensors: &[StoredTensor],
) -> Option<Vec<Vec<&'a str>>> {
    let stored = |value: &Value| if let Value::Tensor(index) = value { tensors.get(*index) } else { None };
    let weight = |(name, value): &'a (String, Value)| {
        Some((name.as_str(), stored(value).filter(|it| it.role == Some(Role::Weight))?))
    };
    let mut left: Vec<_> = weights.iter().filter_map(weight).collect();
    (left.len().saturating_mul(left.len()) <= MOST_PAIRS).then_some(())?;
    let mut names = Vec::new();
    for group in states {
        let mut next = 0;
        let mut place = |state: &Value| {
            let shape =
                &["exp_avg", "momentum_buffer", "master_param"].iter().find_map(|key| stored(state.get(key)))?.shape;
            next += left[next..].iter().position(|(_, weight)| weight.shape == *shape)?;
            Some(left.remove(next).0)
        };
        names.push(group.iter().map(&mut place).collect::<Option<_>>()?);
    }
    left.is_empty().then_some(names)
}
