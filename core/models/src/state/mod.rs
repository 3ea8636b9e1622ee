//! Which parameter each piece of optimizer state belongs to.
//!
//! PyTorch saves optimizer state by position. Each parameter group lists its parameters in the order in which the
//! model registered them, so a group is a subsequence of the model's parameters, and shapes say where it can lie.
//! A name is given only where every fit agrees.

mod fit;
mod order;

use std::collections::{HashMap, HashSet};

use ckpt_audit_formats::shards::ShardName;
use ckpt_audit_formats::{Checkpoint, SavedOptimizer, paddle, saved_optimizers};
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{Origin, Role, Tensor, Value};

use crate::family::Expected;
use crate::loading::Piece;
use crate::names::{self, is_average};
use fit::Slot;

/// Linking compares each parameter group with each tensor. Past this many pairs, which no real file has, it stops.
const MOST_PAIRS: usize = 1 << 28;
/// What one more optimizer costs, in groups' worth of time.
const GROUPS_PER_OPTIMIZER: usize = 32;

/// A parameter of a model.
#[derive(Clone)]
struct Candidate<'a> {
    owner: Owner<'a>,
    shape: Vec<u64>,
}

#[derive(Clone)]
enum Owner<'a> {
    Stored(&'a Tensor),
    /// One that is made as the model loads, such as a layer's experts, by its name.
    Joined(String),
}

impl<'a> Candidate<'a> {
    fn stored(tensor: &'a Tensor) -> Self {
        Self { owner: Owner::Stored(tensor), shape: tensor.shape.clone() }
    }

    /// One size that the config does not give follows from the number of values.
    fn joined(expected: &Expected, pieces: &[Piece]) -> Self {
        let mut shape = expected.shape.clone().unwrap_or_default();
        let values = pieces.iter().fold(0u64, |sum, piece| sum.saturating_add(piece.tensor.numel()));
        let known = shape.iter().fold(1u64, |product, &size| product.saturating_mul(size.max(1)));
        if let [unknown] =
            &mut shape.iter_mut().filter(|size| **size == 0 && !pieces[0].is_shared).collect::<Vec<_>>()[..]
        {
            **unknown = values / known;
        }
        Self { owner: Owner::Joined(expected.name.clone()), shape }
    }
}

/// One state dict.
struct Model<'a> {
    first: &'a Tensor,
    /// Its parameters as they are saved, and whether that is in the order of their registration.
    stored: Vec<Candidate<'a>>,
    is_ordered: bool,
    /// Its parameters as transformers has them once it has loaded them.
    registered: Option<Vec<Candidate<'a>>>,
}

/// Gives optimizer state and gradients their `parameter`, or their `parameter_name` where that is no one tensor.
/// The [described](crate::describe) tables begin with `files`.
pub fn link(files: &[Checkpoint], tables: &mut Tables) {
    let starts: Vec<_> =
        files.iter().scan(0, |next, file| Some(std::mem::replace(next, *next + file.tensors.len()))).collect();
    let tensors = &tables.tensors[..tables.tensors.partition_point(|tensor| tensor.origin == Origin::Subject)];
    let mut links = gradient_links(tensors);
    links.extend(paddle::parameters_of_state(files));
    let mut names = Vec::new();
    let mut pairs = 0usize;
    for (file_index, file) in files.iter().enumerate() {
        let mut models = None;
        for optimizer in saved_optimizers(&file.metadata) {
            pairs = pairs.saturating_add((optimizer.groups.len() + GROUPS_PER_OPTIMIZER).saturating_mul(tensors.len()));
            if pairs > MOST_PAIRS {
                break;
            }
            let models = models.get_or_insert_with(|| models_for(file_index, files, &starts, tensors, tables));
            let states: Vec<Vec<Vec<&Tensor>>> = (optimizer.states.iter())
                .map(|group| group.iter().map(|state| state_tensors(state, &tensors[starts[file_index]..])).collect())
                .collect();
            let is_namesake = |model: &Model| ordinal(&files[model.first.file]) == ordinal(file);
            let owners = by_saved_names(&optimizer, models).or_else(|| by_order(&states, models, is_namesake));
            for (state, owner) in states.iter().flatten().zip(owners.unwrap_or_default()) {
                match owner {
                    Some(Owner::Stored(weight)) => links.extend(state.iter().map(|it| (it.index, weight.index))),
                    Some(Owner::Joined(name)) => names.extend(state.iter().map(|it| (it.index, name.clone()))),
                    None => {}
                }
            }
        }
    }
    links.into_iter().for_each(|(tensor, parameter)| tables.tensors[tensor].parameter = Some(parameter));
    names.into_iter().for_each(|(tensor, name)| tables.tensors[tensor].parameter_name = name);
}

/// accelerate numbers its further models and optimizers: `model_1.safetensors`, `optimizer_1.bin`.
fn ordinal(file: &Checkpoint) -> Option<u64> {
    file.name().split('.').next()?.rsplit_once('_')?.1.parse().ok()
}

/// The models that an optimizer in one file may train: those of its own file, or else those of the others.
fn models_for<'a>(
    file: usize,
    files: &[Checkpoint],
    starts: &[usize],
    tensors: &'a [Tensor],
    tables: &Tables,
) -> Vec<Model<'a>> {
    let weights = || tensors.iter().filter(|tensor| tensor.role == Role::Weight && tensor.position.is_none());
    let has_own = weights().any(|tensor| tensor.file == file);
    let numbers: Vec<_> =
        files.iter().map(|it| ordinal(it).filter(|_| ShardName::parse(&it.name()).is_none())).collect();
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
            let place = *places.entry((tensor.container(), numbers[tensor.file])).or_insert(containers.len());
            containers.resize(containers.len().max(place + 1), Vec::new());
            containers[place].push(tensor);
        }
    }
    if !containers.iter().all(|parameters| is_average(parameters[0])) {
        containers.retain(|parameters| !is_average(parameters[0]));
    }
    let document = |name| tables.file_named(name).map_or(&Value::Null, |file| &file.metadata);
    let into_model = |parameters: Vec<&'a Tensor>| {
        let is_ordered = parameters.iter().all(|tensor| files[tensor.file].format.keeps_order());
        let may_be_joined = parameters.iter().any(|tensor| tensor.key().contains(".experts."));
        let registered = || order::registered(&parameters, document("config.json"), document("adapter_config.json"));
        let registered = (!is_ordered || may_be_joined).then(registered).flatten();
        Model {
            first: parameters[0],
            stored: parameters.into_iter().map(Candidate::stored).collect(),
            is_ordered,
            registered,
        }
    };
    containers.into_iter().map(into_model).collect()
}

fn state_tensors<'a>(state: &Value, of_file: &'a [Tensor]) -> Vec<&'a Tensor> {
    let mut found = Vec::new();
    state.walk(&mut |_, node| found.extend(if let Value::Tensor(index) = node { of_file.get(*index) } else { None }));
    found
}

/// An optimizer that was given `named_parameters()` saves the names, and a distributed one has them for positions.
fn by_saved_names<'a>(optimizer: &SavedOptimizer, models: &[Model<'a>]) -> Option<Vec<Option<Owner<'a>>>> {
    let count = optimizer.states.iter().map(Vec::len).sum::<usize>();
    let saved = ["param_names", "params"].iter().find_map(|key| {
        let names = optimizer.groups.iter().flat_map(|group| group.get(key).items()).map(Value::as_str);
        names.collect::<Option<Vec<_>>>().filter(|names| names.len() == count)
    })?;
    // Model-parallel ranks have the same names, each in a container of its own.
    let outer = optimizer.path.rsplit_once('/').map(|(outer, _)| format!("{outer}/"));
    let is_beside = |model: &&Model| outer.as_ref().is_some_and(|outer| model.first.name.starts_with(outer));
    let in_model = |model: &Model<'a>| {
        let mut by_name = HashMap::new();
        for Candidate { owner, .. } in model.registered.iter().flatten().chain(&model.stored) {
            match owner {
                Owner::Joined(name) => _ = by_name.insert(name.as_str(), owner),
                Owner::Stored(tensor) => {
                    by_name.entry(tensor.plain_key()).or_insert(owner);
                    by_name.insert(tensor.key(), owner);
                }
            }
        }
        let owner = |name: &str| by_name.get(name).or_else(|| by_name.get(&*names::plain(name))).copied();
        saved.iter().map(|name| owner(name).map(|owner| Some(owner.clone()))).collect()
    };
    the_only(models.iter().filter(is_beside).filter_map(in_model))
        .or_else(|| the_only(models.iter().filter_map(in_model)))
}

fn by_order<'a>(
    states: &[Vec<Vec<&Tensor>>],
    models: &[Model<'a>],
    is_namesake: impl Fn(&Model) -> bool,
) -> Option<Vec<Option<Owner<'a>>>> {
    let groups: Vec<Vec<Slot>> =
        states.iter().map(|group| group.iter().map(|state| shape_of(state)).collect()).collect();
    type Way = fn(&[Vec<Slot>], &[&[u64]]) -> Option<Vec<Option<usize>>>;
    let lay = |parameters: &[Candidate<'a>], way: Way| {
        let shapes: Vec<&[u64]> = parameters.iter().map(|parameter| &parameter.shape[..]).collect();
        Some(way(&groups, &shapes)?.into_iter().map(|place| Some(parameters[place?].owner.clone())).collect())
    };
    let in_model = |model: &Model<'a>| {
        let orders = [model.is_ordered.then_some(&model.stored), model.registered.as_ref()];
        let in_order = orders.into_iter().flatten().find_map(|parameters| lay(parameters, fit::in_order));
        in_order.or_else(|| lay(&model.stored, fit::by_unique_shape))
    };
    the_only(models.iter().filter_map(in_model))
        .or_else(|| the_only(models.iter().filter(|model| is_namesake(model)).filter_map(in_model)))
}

/// The shape of the parameter behind some state, where the state shows it.
fn shape_of(state: &[&Tensor]) -> Slot {
    let named = |keys: &[&str]| keys.iter().find_map(|key| Some(&state.iter().find(|it| it.key() == *key)?.shape[..]));
    // bitsandbytes' AdEMAMix stacks two moments in `state1`.
    let elementwise = ["exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "variance", "state2", "state1"];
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
