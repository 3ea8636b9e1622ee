//! What `paddle.save` means by the NumPy arrays in its pickle.

use std::collections::HashMap;

use ckpt_audit_sdk::{Dtype, Role, Value};

use crate::{Checkpoint, Format};

/// A model's state dict maps its keys to the names by which the optimizer knows the parameters.
const NAME_TABLE: &str = "StructuredToParameterName@@";

/// What follows a parameter's name in the key of its state, before a number.
const ACCUMULATORS: &[(&str, Role)] = &[
    ("_moment1_", Role::FirstMoment),
    ("_moment2_", Role::SecondMoment),
    ("_velocity_", Role::FirstMoment),
    ("_beta1_pow_acc_", Role::Other),
    ("_beta2_pow_acc_", Role::Other),
    ("_mean_square_", Role::SecondMoment),
];

pub(crate) fn reinterpret(checkpoint: &mut Checkpoint) {
    // Without the table, or Adam's counters, the content is any pickle of arrays, and the name must tell.
    let is_paddle = checkpoint.metadata.has(NAME_TABLE)
        || checkpoint.tensors.iter().any(|tensor| tensor.name.contains("_beta1_pow_acc_"))
        || checkpoint.path.extension().is_some_and(|extension| extension == "pdparams" || extension == "pdopt");
    if !is_paddle || checkpoint.format != Format::Pickle {
        return;
    }
    // In nested dicts a tensor is saved as its name and its array.
    let Checkpoint { metadata, tensors, .. } = checkpoint;
    metadata.walk(&mut |_, node| {
        if let [Value::Text(_), Value::Tensor(index)] = node.items()
            && let Some(name) = tensors[*index].name.strip_suffix("/1")
        {
            tensors[*index].name = name.to_owned();
        }
    });
    let mut positions = HashMap::new();
    for tensor in tensors {
        // NumPy has no bfloat16.
        if tensor.dtype == Dtype::U16 {
            tensor.dtype = Dtype::BF16;
        }
        if let Some((parameter, role)) = state_of(&tensor.name) {
            let next = positions.len() as u64;
            (tensor.role, tensor.position) = (Some(role), Some(*positions.entry(parameter.to_owned()).or_insert(next)));
        } else if tensor.name.ends_with("._mean") || tensor.name.ends_with("._variance") {
            tensor.role = Some(Role::Buffer);
        }
    }
}

/// The internal name of the parameter that some optimizer state belongs to, and the state's role.
fn state_of(name: &str) -> Option<(&str, Role)> {
    let (container, key) = name.rsplit_once('/').unwrap_or(("", name));
    if container.ends_with("master_weights") {
        return Some((key, Role::MasterCopy));
    }
    let (owner, role) = ACCUMULATORS.iter().find_map(|(mark, role)| Some((key.rsplit_once(mark)?.0, *role)))?;
    Some((owner.split("_fp32_master").next()?, role))
}

/// For each tensor of optimizer state in `files`, its parameter. Both are places among all of the files' tensors.
pub fn parameters_of_state(files: &[Checkpoint]) -> Vec<(usize, usize)> {
    let tensors = || files.iter().flat_map(|file| file.tensors.iter().map(move |tensor| (file, tensor))).enumerate();
    let is_state =
        |file: &Checkpoint| file.format == Format::Pickle && file.tensors.iter().any(|t| t.position.is_some());
    if !files.iter().any(is_state) {
        return Vec::new();
    }
    let mut by_internal_name = HashMap::new();
    let mut first = 0;
    for file in files {
        let by_key: HashMap<_, _> = file.tensors.iter().zip(first..).map(|(t, at)| (t.name.as_str(), at)).collect();
        for (key, internal) in file.metadata.get(NAME_TABLE).entries() {
            by_internal_name.extend(internal.as_str().zip(by_key.get(key.as_str()).copied()));
        }
        file.metadata.walk(&mut |_, node| {
            if let [Value::Text(internal), Value::Tensor(index)] = node.items()
                && file.tensors[*index].position.is_none()
            {
                by_internal_name.insert(internal.as_str(), first + index);
            }
        });
        first += file.tensors.len();
    }
    let state = tensors().filter(|(_, (file, tensor))| file.format == Format::Pickle && tensor.position.is_some());
    state.filter_map(|(at, (_, tensor))| Some((at, *by_internal_name.get(state_of(&tensor.name)?.0)?))).collect()
}
