//! Which parameter each piece of optimizer state belongs to.
//!
//! PyTorch saves optimizer state by position. Each parameter group lists its parameters in the order in which the
//! model registered them, so a group is a subsequence of the model's parameters, and shapes say where it can lie.
//! A name is given only where every fit agrees.

#![forbid(unsafe_code)]

mod families;
mod fit;

use std::collections::{HashMap, HashSet};

use ckpt_audit_formats::{Checkpoint, SavedOptimizer, paddle, saved_optimizers};
use ckpt_audit_sdk::{Role, Tensor, Value};

use fit::Slot;

/// Linking compares each parameter group with each tensor. Past this many pairs, which no real file has, it stops.
const MOST_PAIRS: usize = 1 << 28;
/// What one more optimizer costs, in groups' worth of time.
const GROUPS_PER_OPTIMIZER: usize = 32;

/// Sets `parameter` on optimizer state and gradients. `tensors` lists the tensors of `files`, in order, and
/// `config` is the model's `config.json`, or `Null`.
pub fn link(files: &[Checkpoint], tensors: &mut [Tensor], config: &Value) {
    let mut first = 0;
    let mut starts = Vec::new();
    for file in files {
        starts.push(first);
        first += file.tensors.len();
    }
    let mut links = gradient_links(tensors);
    links.extend(paddle::parameters_of_state(files));
    let mut pairs = 0usize;
    for (file_index, file) in files.iter().enumerate() {
        let mut models = None;
        for optimizer in saved_optimizers(&file.metadata) {
            pairs = pairs.saturating_add((optimizer.groups.len() + GROUPS_PER_OPTIMIZER).saturating_mul(tensors.len()));
            if pairs > MOST_PAIRS {
                break;
            }
            let models = models.get_or_insert_with(|| models_for(file_index, files, &starts, tensors, config));
            let states: Vec<Vec<Vec<&Tensor>>> = (optimizer.states.iter())
                .map(|group| group.iter().map(|state| state_tensors(state, &tensors[starts[file_index]..])).collect())
                .collect();
            let parameters =
                by_saved_names(&optimizer, models).or_else(|| by_order(&states, models)).unwrap_or_default();
            for (state, parameter) in states.iter().flatten().zip(parameters) {
                links.extend(state.iter().filter_map(|tensor| Some((tensor.index, parameter?))));
            }
        }
    }
    links.into_iter().for_each(|(tensor, parameter)| tensors[tensor].parameter = Some(parameter));
}

/// Whether a weight is in a running average of the model, which has its shapes and is never what is trained.
pub fn is_average(weight: &Tensor) -> bool {
    weight.container().split(['/', '_']).any(|word| matches!(word, "ema" | "swa"))
}

/// One state dict's parameters.
struct Model<'a> {
    parameters: Vec<&'a Tensor>,
    /// Whether they are in the order of their registration.
    is_ordered: bool,
}

/// The models that an optimizer in one file may train: those of its own file, or else those of the others.
fn models_for<'a>(
    file: usize,
    files: &[Checkpoint],
    starts: &[usize],
    tensors: &'a [Tensor],
    config: &Value,
) -> Vec<Model<'a>> {
    let weights = || tensors.iter().filter(|tensor| tensor.role == Role::Weight && tensor.position.is_none());
    let has_own = weights().any(|tensor| tensor.file == file);
    let mut containers: Vec<Vec<&Tensor>> = Vec::new();
    let mut places = HashMap::new();
    let mut stored = HashSet::new();
    for tensor in weights().filter(|tensor| !has_own || tensor.file == file) {
        let view = files[tensor.file].tensors[tensor.index - starts[tensor.file]].view.as_ref();
        // A tied parameter is registered once, under its first name.
        if view.is_none()
            || tensor.numel() == 0
            || stored.insert((tensor.container(), tensor.file, view, &tensor.shape))
        {
            let place = *places.entry(tensor.container()).or_insert(containers.len());
            containers.resize(containers.len().max(place + 1), Vec::new());
            containers[place].push(tensor);
        }
    }
    if !containers.iter().all(|parameters| is_average(parameters[0])) {
        containers.retain(|parameters| !is_average(parameters[0]));
    }
    let into_model = |parameters: Vec<&'a Tensor>| match parameters.iter().all(|t| files[t.file].format.keeps_order()) {
        true => Model { parameters, is_ordered: true },
        false => match families::registration_order(&parameters, config) {
            Some(parameters) => Model { parameters, is_ordered: true },
            None => Model { parameters, is_ordered: false },
        },
    };
    containers.into_iter().map(into_model).collect()
}

fn state_tensors<'a>(state: &Value, of_file: &'a [Tensor]) -> Vec<&'a Tensor> {
    let mut found = Vec::new();
    state.walk(&mut |_, node| found.extend(if let Value::Tensor(index) = node { of_file.get(*index) } else { None }));
    found
}

/// An optimizer that was given `named_parameters()` saves the names, and a distributed one has them for positions.
fn by_saved_names(optimizer: &SavedOptimizer, models: &[Model]) -> Option<Vec<Option<usize>>> {
    let count = optimizer.states.iter().map(Vec::len).sum::<usize>();
    let names = ["param_names", "params"].iter().find_map(|key| {
        let names = optimizer.groups.iter().flat_map(|group| group.get(key).items()).map(Value::as_str);
        names.collect::<Option<Vec<_>>>().filter(|names| names.len() == count)
    })?;
    // Model-parallel ranks have the same names, each in a container of its own.
    let outer = optimizer.path.rsplit_once('/').map(|(outer, _)| format!("{outer}/"));
    let is_beside = |model: &&Model| outer.as_ref().is_some_and(|outer| model.parameters[0].name.starts_with(outer));
    let in_model = |model: &Model| {
        let by_key: HashMap<_, _> = model.parameters.iter().map(|tensor| (tensor.key(), tensor.index)).collect();
        names.iter().map(|name| by_key.get(name).map(|&index| Some(index))).collect()
    };
    the_only(models.iter().filter(is_beside).filter_map(in_model))
        .or_else(|| the_only(models.iter().filter_map(in_model)))
}

fn by_order(states: &[Vec<Vec<&Tensor>>], models: &[Model]) -> Option<Vec<Option<usize>>> {
    let groups: Vec<Vec<Slot>> =
        states.iter().map(|group| group.iter().map(|state| shape_of(state)).collect()).collect();
    the_only(models.iter().filter_map(|model| {
        let shapes: Vec<&[u64]> = model.parameters.iter().map(|tensor| &tensor.shape[..]).collect();
        let in_order = model.is_ordered.then(|| fit::in_order(&groups, &shapes)).flatten();
        let places = in_order.or_else(|| fit::by_unique_shape(&groups, &shapes))?;
        Some(places.into_iter().map(|place| Some(model.parameters[place?].index)).collect())
    }))
}

/// The shape of the parameter behind some state, where the state shows it.
fn shape_of(state: &[&Tensor]) -> Slot {
    let named =
        |keys: &[&str]| state.iter().find(|tensor| keys.contains(&tensor.key())).map(|tensor| &tensor.shape[..]);
    let elementwise = ["exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "variance", "state1"];
    named(&elementwise).map(<[u64]>::to_vec).or_else(|| {
        // Adafactor keeps the means of rows and of columns. PyTorch's also keeps the reduced dimension.
        match (named(&["exp_avg_sq_row"]), named(&["exp_avg_sq_col", "col_var"]), named(&["row_var"])) {
            (Some(rows), Some([.., columns]), _) | (_, Some([.., columns]), Some([rows @ .., 1])) => {
                Some([rows, &[*columns]].concat())
            }
            _ => None,
        }
    })
}

/// A gradient is saved under its parameter's key, or under that key and `.grad`.
fn gradient_links(tensors: &[Tensor]) -> Vec<(usize, usize)> {
    let mut gradients = tensors.iter().filter(|tensor| tensor.role == Role::Gradient).peekable();
    let mut weights = HashMap::new();
    if gradients.peek().is_some() {
        for weight in tensors.iter().rev().filter(|tensor| tensor.role == Role::Weight) {
            weights.insert((weight.key(), &weight.shape), weight.index);
        }
    }
    let link = |gradient: &Tensor| {
        Some((gradient.index, *weights.get(&(gradient.key().trim_end_matches(".grad"), &gradient.shape))?))
    };
    gradients.filter_map(link).collect()
}

fn the_only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
