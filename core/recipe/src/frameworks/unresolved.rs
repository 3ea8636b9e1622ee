//! Finds the settings that depend on a value that only running a config would give, by trying what it could be.

use ckpt_audit_sdk::{Recipe, Setting, Source, Value};

use super::{Draft, deepspeed};
use crate::KEYS;
use crate::layer::Layer;
use crate::vocabulary::{Kind, kind_of_any};

/// The switch for something unresolved that may hold any setting, such as `--config $FILE`.
pub(crate) const ANY_SETTING: &str = "@any_setting";
/// The switch for arguments such as `"$@"`, taken as none. The dtype stays open, since most faults turn on it.
pub(crate) const MORE_ARGUMENTS: &str = "@more_arguments";

/// The switch for the same arguments, taken to set whatever nothing else does.
const OPEN_ARGUMENTS: &str = "@open_arguments";

/// The layer with its further arguments open. A script's own, such as `"$@"`, are none when it is run as it was given.
pub(crate) fn with_open_arguments(layer: &Layer) -> Option<Layer> {
    let is_own = |cause: &&Setting| cause.spelling.trim_start_matches(['$', '{']).starts_with(['@', '*']);
    let mut cause = layer.get(MORE_ARGUMENTS).filter(|cause| !is_own(cause))?.clone();
    cause.key = OPEN_ARGUMENTS.to_owned();
    let mut layer = layer.clone();
    layer.set(cause);
    Some(layer)
}

/// What open arguments may set. `--set dtype` answers for the precision and for what trains, and not for the rows.
fn open_keys(layer: &Layer) -> &'static [&'static str] {
    let place = |key| KEYS.iter().position(|known| *known == key).unwrap_or_default();
    let is_answered = layer.get("dtype").is_some_and(|dtype| dtype.source == Source::CommandLine);
    if is_answered { &KEYS[place("batch_size")..place("lora_r")] } else { &KEYS }
}

/// Turns layered settings into a recipe.
pub(crate) fn resolve(layer: Layer, is_training: bool, has_adapter: bool) -> Recipe {
    let mut layer = Layer { settings: layer.settings, frameworks: layer.frameworks, ..Layer::default() };
    let wholes = [
        (layer.settings.remove(ANY_SETTING), &KEYS[..]),
        (layer.settings.remove(MORE_ARGUMENTS), &["dtype"]),
        (layer.settings.remove(OPEN_ARGUMENTS), open_keys(&layer)),
        deepspeed::take_unread_config(&mut layer),
    ];
    let open: Vec<_> = layer.settings.extract_if(.., |_, known| is_unresolved(known)).map(|(_, open)| open).collect();
    let outcome = |values: &[Value]| {
        let mut layer = layer.clone();
        for (open, value) in open.iter().zip(values) {
            layer.imply(open, &open.key, value.clone());
        }
        Draft::finish(layer, is_training, has_adapter)
    };
    let candidates: Vec<_> = open.iter().map(|open| candidates(kind_of_any(&open.key))).collect();
    let mut recipe = Recipe::default();
    recipe.training = is_training;
    // One switch may matter only while another is on, so each is varied with the rest all off, and all on.
    for end in [<[Value]>::last, <[Value]>::first] {
        let values: Vec<_> = candidates.iter().filter_map(|values| end(values)).cloned().collect();
        recipe.settings = outcome(&values);
        for (at, value) in candidates.iter().enumerate().flat_map(|(at, all)| all.iter().map(move |value| (at, value)))
        {
            let mut varied = values.clone();
            varied[at] = value.clone();
            let other = outcome(&varied);
            let differs = |key: &&str| value_of(&recipe.settings, key) != value_of(&other, key);
            for key in KEYS.into_iter().filter(differs).collect::<Vec<_>>() {
                leave_open(&mut recipe, key, &open[at]);
            }
        }
    }
    for (cause, keys) in wholes.iter().filter_map(|(cause, keys)| Some((cause.as_ref()?, keys))) {
        for key in keys.iter().filter(|key| **key != "framework") {
            // What a save shows was observed, whatever the arguments were.
            if recipe.get(key).is_none_or(|known| known.source < Source::Checkpoint) {
                leave_open(&mut recipe, key, cause);
            }
        }
    }
    recipe.unresolved.sort_by_key(|open| KEYS.iter().position(|key| *key == open.key));
    let is_open = |key: &str| recipe.unresolved.iter().any(|open| open.key == key);
    recipe.settings.retain(|known| !known.value.is_null() && !is_open(&known.key));
    recipe
}

fn is_unresolved(setting: &Setting) -> bool {
    setting.source == Source::Config && setting.value.as_str().is_some_and(|text| text.contains('$'))
}

fn value_of<'a>(settings: &'a [Setting], key: &str) -> &'a Value {
    settings.iter().find(|setting| setting.key == key).map_or(&Value::Null, |setting| &setting.value)
}

fn leave_open(recipe: &mut Recipe, key: &str, cause: &Setting) {
    if recipe.unresolved.iter().all(|open| open.key != key) {
        let mut open = cause.clone();
        open.key = key.to_owned();
        recipe.unresolved.push(open);
    }
}

/// Enough values of a kind to show all that depends on it.
fn candidates(kind: Kind) -> Vec<Value> {
    let words: &[&str] = match kind {
        Kind::Flag => return vec![false.into(), true.into()],
        Kind::Word(words) => words,
        Kind::FloatDtype => &["float32", "bfloat16", "float16"],
        Kind::Autocast => &["none", "bfloat16", "float16"],
        Kind::Optimizer => &["sgd", "adamw"],
        _ => return vec![1.into(), 2.into()],
    };
    words.iter().map(|word| (*word).into()).collect()
}
