//! What the weights' own structure shows of a model that the table does not describe: a wrapper's prefix, fewer layers
//! or experts than the config gives, and one layer unlike the others.

use std::collections::{BTreeMap, BTreeSet};

use ckpt_audit_sdk::{Fit, Loading, Model, Parameter, Role, Stray, Tensor, Value};

use crate::loading::indices;
use crate::names::{self, PEFT_PREFIX};
use crate::weights::Weights;

const LAYER_COUNTS: [&str; 4] = ["num_hidden_layers", "n_layer", "n_layers", "num_layers"];
const EXPERT_COUNTS: [&str; 3] = ["n_routed_experts", "num_local_experts", "num_experts"];
/// A config can ask for any number, and the first few make the point.
const MOST_ABSENT: usize = 64;

/// The tensors of each element of a list of modules, by the rest of their names.
type Stack<'a> = BTreeMap<u64, BTreeMap<&'a str, &'a Tensor>>;

pub(crate) fn model(weights: &Weights) -> Model {
    let mut model = Model::default();
    model.strays = wrapped(&weights.tensors);
    let (mut layers, mut experts) = (BTreeMap::<_, Stack>::new(), BTreeMap::<_, Stack>::new());
    for &tensor in weights.tensors.iter().filter(|tensor| matches!(tensor.role, Role::Weight | Role::PackedBits)) {
        for (depth, (list, index)) in indices(tensor.key()).enumerate() {
            let rest = tensor.key()[list.len()..].split_once('.').map_or("", |(_, rest)| rest);
            let stacks = match list.trim_end_matches('.').rsplit(['.', '_']).next() {
                Some("experts") if list.ends_with(".experts.") => &mut experts,
                // A Sequential has gaps where its activations are, and holds its weights directly.
                Some("layers" | "layer" | "h" | "blocks" | "block") if depth == 0 && rest.contains('.') => &mut layers,
                _ => continue,
            };
            stacks.entry(list).or_default().entry(index).or_default().insert(rest, tensor);
        }
    }

    let size = |stack: &Stack| stack.values().flat_map(|it| it.values()).map(|it| it.numel() as f64).sum::<f64>();
    let reaches =
        |stack: &Stack, count: u64| stack.last_key_value().is_some_and(|(last, _)| last.saturating_add(1) >= count);
    let largest = layers.iter().max_by(|a, b| size(a.1).total_cmp(&size(b.1)));
    // The count may be that of a smaller tower, and one layer alone may be run many times.
    let counted =
        count(weights.config, &LAYER_COUNTS).filter(|&count| layers.values().all(|stack| !reaches(stack, count)));
    for (list, stack) in &layers {
        let count = counted.filter(|&count| largest.is_some_and(|it| it.0 == list) && (stack.len() > 1 || count == 2));
        if stack.values().all(|layer| stack.values().take(1).all(|first| first.keys().eq(layer.keys()))) {
            model.parameters.extend(absent(list, stack, count));
        } else {
            model.parameters.extend(unlike_the_others(list, stack));
        }
    }
    let count = count(weights.config, &EXPERT_COUNTS);
    model.parameters.extend(experts.iter().flat_map(|(list, stack)| absent(list, stack, count)));
    model
}

fn count(config: &Value, keys: &[&str]) -> Option<u64> {
    let sections = ["text_config", "llm_config", "language_config"].map(|name| config.get(name));
    sections.into_iter().chain([config]).find_map(|config| keys.iter().find_map(|key| config.get(key).as_u64()))
}

/// No class has a wrapper's name at the start of every key, or PyTorch's own in any.
fn wrapped(tensors: &[&Tensor]) -> Vec<Stray> {
    let is_everywhere = |prefix: &str| tensors.iter().all(|tensor| tensor.key().starts_with(prefix));
    let everywhere = ["module.", PEFT_PREFIX].into_iter().find(|prefix| is_everywhere(prefix));
    let stray = |tensor: &&Tensor| {
        let own = names::torch_wrapper(tensor.key()).filter(|wrapper| wrapper != "module.");
        let mut stray = Stray::default();
        (stray.tensor, stray.fit, stray.detail) = (tensor.index, Fit::Wrapped, own.or(everywhere.map(str::to_owned))?);
        Some(stray)
    };
    tensors.iter().filter_map(stray).collect()
}

/// The parameters of the elements that are absent below `count`, or below the last that is there.
fn absent(list: &str, stack: &Stack, count: Option<u64>) -> Vec<Parameter> {
    let Some((&last, pattern)) = stack.last_key_value() else { return Vec::new() };
    // Without a count, a list may begin anywhere, or have a module for every other layer only.
    let first = stack.keys().next().copied().filter(|_| count.is_none()).unwrap_or(0);
    let absent: Vec<_> =
        (first..count.unwrap_or(last)).filter(|index| !stack.contains_key(index)).take(MOST_ABSENT).collect();
    let is_meant = count.is_none() && (absent.len() > 1 || stack.len() < 2);
    let each = absent.into_iter().filter(|_| !is_meant);
    each.flat_map(|index| pattern.iter().map(move |(rest, like)| missing(list, index, rest, like))).collect()
}

/// What one layer lacks that all of the others have. A first or last layer often does without a norm or a whole branch.
fn unlike_the_others(list: &str, stack: &Stack) -> Vec<Parameter> {
    let Some(fullest) = stack.values().max_by_key(|layer| layer.len()) else {
        return Vec::new();
    };
    let odd: Vec<_> = stack.iter().filter(|(_, layer)| !layer.keys().eq(fullest.keys())).collect();
    let [(&index, layer)] = odd[..] else { return Vec::new() };
    let lacking: BTreeSet<_> = fullest.keys().filter(|rest| !layer.contains_key(*rest)).collect();
    let is_at_an_end = [stack.keys().next(), stack.keys().next_back()].contains(&Some(&index));
    // Of two layers either may be the odd one, and a first often holds a table of positions for all.
    let is_shared = |rest: &str| stack.len() == 2 && ["bias", "emb", "pos"].iter().any(|word| rest.contains(word));
    let is_one_matrix = lacking.len() == 1 && lacking.iter().all(|it| fullest[**it].shape.len() == 2 && !is_shared(it));
    let is_lost = layer.len() + lacking.len() == fullest.len() && (!is_at_an_end || is_one_matrix);
    lacking.into_iter().filter(|_| is_lost).map(|rest| missing(list, index, rest, fullest[rest])).collect()
}

fn missing(list: &str, index: u64, rest: &str, like: &Tensor) -> Parameter {
    let mut parameter = Parameter::default();
    (parameter.name, parameter.shape, parameter.loading) =
        (format!("{list}{index}.{rest}"), like.shape.clone(), Loading::Missing);
    parameter
}
