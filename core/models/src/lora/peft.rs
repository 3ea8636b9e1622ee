//! Whether PEFT would load all of an adapter that has an `adapter_config.json`. It builds the modules that the config
//! names, matches saved keys to them exactly, and passes over the rest with at most a warning.

use std::collections::{BTreeMap, HashMap, HashSet};

use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::text::is_lora;
use ckpt_audit_sdk::{Adapter, Fit, Loading, Origin, Role, Stray, Tensor, Value};

use super::base::module_of;
use super::pairs::Pair;
use super::{LoraConfig, Targets, unsaved};
use crate::family::{Blueprint, Layout, Renamer};
use crate::loading::{Loaded, layout_among};
use crate::names::{self, PEFT_PREFIX, template};
use crate::weights::{Weights, beside_configs};

const TASKS: [(&str, &str); 5] = [
    ("CAUSAL_LM", "AutoModelForCausalLM"),
    ("SEQ_2_SEQ_LM", "AutoModelForSeq2SeqLM"),
    ("SEQ_CLS", "AutoModelForSequenceClassification"),
    ("TOKEN_CLS", "AutoModelForTokenClassification"),
    ("QUESTION_ANS", "AutoModelForQuestionAnswering"),
];

/// PEFT saves the class that it adapted when it was told no task.
fn recorded_class(adapter: &Value) -> Option<&str> {
    adapter.get("auto_mapping").get("base_model_class").as_str()
}

/// The classes that an adapter with this config may be loaded onto, likeliest first. A task needs a head.
pub(crate) fn classes_for<'a>(adapter: &Value, base: &'a Value) -> Vec<Blueprint<'a>> {
    let task = TASKS.iter().find(|(task, _)| adapter.get("task_type").as_str() == Some(task)).map(|(_, auto)| *auto);
    let recorded = recorded_class(adapter);
    let stored = base.get("architectures").items().first().and_then(Value::as_str);
    let mut classes = Blueprint::all(base);
    // A vision-language model's text model can be loaded alone.
    classes.extend(Blueprint::all(base.get("text_config")));
    if classes.iter().any(|class| !class.is_bare()) {
        classes.retain(|class| task.is_none() || !class.is_bare());
    }
    let is_for_task = |class: &Blueprint| task.is_some_and(|auto| class.is_for(auto));
    classes.sort_by_key(|class| (Some(class.name) != recorded, !is_for_task(class), Some(class.name) != stored));
    classes
}

pub(super) fn fit(tables: &Tables, pairs: &[Pair], config: &LoraConfig, adapter: &mut Adapter) {
    let all_weights = beside_configs(tables);
    let is_described = |weights: &&Weights| {
        let is_its = |model: &&ckpt_audit_sdk::Model| model.config == weights.config_file.index;
        weights.config_file.origin == Origin::Base
            && tables.plan.models.iter().find(is_its).is_some_and(|it| !it.class.is_empty())
    };
    let mut loaded_names = HashMap::new();
    if !config.get("layer_replication").is_null() {
        adapter.modules.iter_mut().for_each(|lora| (lora.fit, lora.weight) = (Fit::Unknown, None));
    } else if let Some(base) = all_weights.iter().find(is_described).filter(|base| base.is_whole) {
        onto_class(tables, base, pairs, config, adapter, &mut loaded_names);
    } else {
        onto_names(tables, pairs, config, adapter);
    }

    let targets_parameters = !config.get("target_parameters").items().is_empty();
    for (pair, lora) in pairs.iter().zip(&mut adapter.modules) {
        let is_from_pretrained =
            pair.first().is_some_and(|it| tables.files[it.file].name().starts_with("adapter_model"));
        let inner = pair.name.strip_prefix(PEFT_PREFIX);
        let twice = || inner?.starts_with(PEFT_PREFIX).then(|| PEFT_PREFIX.to_owned());
        let wrapper = names::torch_wrapper(pair.name).or_else(|| names::torch_wrapper(inner?)).or_else(twice);
        let own_name =
            pair.adapter.filter(|name| is_from_pretrained && *name != "default").map(|name| format!("{name}."));
        (lora.fit, lora.detail) = match () {
            _ if let Some(wrapper) = wrapper.or(own_name) => (Fit::Wrapped, wrapper),
            _ if inner.is_none() && is_from_pretrained => (Fit::Unprefixed, PEFT_PREFIX.to_owned()),
            _ if targets_parameters && lora.fit == Fit::NoPlace && loaded_names.is_empty() => {
                (Fit::Unknown, String::new())
            }
            _ if targets_parameters || !matches!(lora.fit, Fit::Fits | Fit::Unknown) => continue,
            // The config may name it as it is loaded, or as it is saved.
            _ if loaded_names.get(lora.name.as_str()).is_some_and(|name| config.leaves_out(name).is_none()) => continue,
            _ if let Some(key) = config.leaves_out(&lora.name) => (Fit::LeftOut, key.to_owned()),
            _ => continue,
        };
    }
    // What a wrong name leaves vacant is the same fault.
    if adapter.modules.iter().any(|lora| !matches!(lora.fit, Fit::Fits | Fit::Unknown))
        || !tables.is_whole(Origin::Subject)
    {
        (adapter.unsaved, adapter.strays, adapter.missing) = Default::default();
    }
}

/// For a base that the table does not describe, which shows only the modules that it saves.
fn onto_names(tables: &Tables, pairs: &[Pair], config: &LoraConfig, adapter: &mut Adapter) {
    let adapted: HashSet<_> = adapter.modules.iter().filter_map(|lora| lora.weight).collect();
    let kinds: HashSet<_> =
        adapted.iter().filter_map(|&weight| module_of(&tables.tensors[weight])).map(template).collect();
    let is_by_expression = config.get("target_modules").as_str().is_some();
    // An expression needs a module's whole name, which is known only if the adapter spells it as the base does.
    let is_spelled_alike =
        |lora: &ckpt_audit_sdk::Lora| lora.weight.is_none_or(|it| module_of(&tables.tensors[it]) == Some(&lora.name));
    if !config.names_modules() || is_by_expression && !adapter.modules.iter().all(is_spelled_alike) || pairs.is_empty()
    {
        return;
    }
    let others =
        tables.tensors.iter().filter(|tensor| tensor.origin == Origin::Base && !adapted.contains(&tensor.index));
    let named = others.filter_map(|tensor| Some((module_of(tensor)?, tensor.index)));
    let lacking = named.filter(|(module, _)| kinds.contains(&template(module)) && config.leaves_out(module).is_none());
    adapter.unsaved = lacking.map(|(module, weight)| unsaved(config, module, Some(weight))).collect();
}

/// The saved modules in one class.
struct Placed<'a> {
    blueprint: Blueprint<'a>,
    layout: Layout<'a>,
    /// The place of each one's weight.
    places: Vec<Option<usize>>,
    /// The places of the weights that the config names and that have no saved module.
    vacant: Vec<usize>,
}

impl<'a> Placed<'a> {
    fn new(blueprint: Blueprint<'a>, base: &Weights, modules: &[&str], config: &LoraConfig) -> Option<Self> {
        let layout =
            layout_among(&blueprint, || base.tensors.iter().map(|it| it.key()).chain(modules.iter().copied()))?;
        let rules = blueprint.rules();
        let mut renamer = Renamer::new(&rules);
        let is_stored_bare = Blueprint::named_by(base.config).is_none_or(|class| class.is_bare());
        let stored: HashSet<_> =
            base.tensors.iter().filter(|_| !is_stored_bare).filter_map(|it| module_of(it)).collect();
        let place = |module: &&str| {
            let weight = format!("{module}.weight");
            // An adapter from before transformers 5 has the names that its base is stored under.
            layout.place(&weight).or_else(|| {
                let renamed = renamer.rename(&weight).names.swap_remove(0);
                if stored.contains(module) { layout.find(&renamed) } else { layout.place(&renamed) }
            })
        };
        let places: Vec<_> = modules.iter().map(place).collect();
        let taken: HashSet<_> = places.iter().flatten().collect();
        let is_vacant = |place: &usize| {
            let parameter = &layout.parameters[*place];
            let is_matrix = parameter.shape.as_ref().is_some_and(|shape| shape.len() > 1);
            let module = parameter.name.strip_suffix(".weight").filter(|_| is_matrix && !taken.contains(place));
            let module = module.filter(|module| parameter.exists.unwrap_or_else(|| stored.contains(module)));
            module.is_some_and(|module| config.names_modules() && config.leaves_out(module).is_none())
        };
        let vacant = (0..layout.parameters.len()).filter(is_vacant).collect();
        Some(Self { blueprint, layout, places, vacant })
    }

    fn faults(&self) -> (usize, usize) {
        (self.places.iter().filter(|place| place.is_none()).count(), self.vacant.len())
    }
}

/// Also fills in the name that each saved module has in the loaded model.
fn onto_class<'p>(
    tables: &Tables,
    base: &Weights,
    pairs: &[Pair<'p>],
    config: &LoraConfig,
    adapter: &mut Adapter,
    loaded_names: &mut HashMap<&'p str, String>,
) {
    let modules: Vec<_> = pairs.iter().map(|pair| pair.key().strip_prefix(PEFT_PREFIX).unwrap_or(pair.key())).collect();
    let saved = adapter.config.map_or(&Value::Null, |file| &tables.files[file].metadata);
    let mut best: Option<Placed> = None;
    for placed in
        classes_for(saved, base.config).into_iter().filter_map(|class| Placed::new(class, base, &modules, config))
    {
        best = Some(best.filter(|best| best.faults() <= placed.faults()).unwrap_or(placed));
        let is_settled = |best: &Placed| {
            let (misplaced, vacant) = best.faults();
            misplaced == 0 && (vacant == 0 || recorded_class(saved) == Some(best.blueprint.name))
        };
        if best.as_ref().is_some_and(is_settled) {
            break;
        }
    }
    let Some(Placed { blueprint, layout, places, vacant }) = best else { return };
    let Some(loaded) = Loaded::new(&blueprint, base) else { return };
    let weight = |place: usize| loaded.tensor(loaded.layout.place(&layout.parameters[place].name)?);

    let is_stored_bare = Blueprint::named_by(base.config).is_some_and(|class| class.is_bare());
    // `target_parameters` and attention of PyTorch's own adapt a module's other parameters than a `weight`.
    let holders: HashSet<_> = layout.parameters.iter().filter_map(|it| Some(it.name.rsplit_once('.')?.0)).collect();
    for ((module, place), lora) in modules.iter().zip(&places).zip(&mut adapter.modules) {
        let has_own_weight = lora.weight.is_some_and(|it| tables.tensors[it].origin == Origin::Subject);
        let is_stored_so =
            !is_stored_bare && lora.weight.is_some_and(|it| module_of(&tables.tensors[it]) == Some(module));
        let is_undescribed = layout.unknown.iter().any(|prefix| module.starts_with(prefix));
        match *place {
            Some(place) => {
                lora.fit = Fit::Fits;
                lora.weight = lora.weight.filter(|_| has_own_weight).or(weight(place).map(|tensor| tensor.index));
                let own = layout.parameters[place].name.trim_end_matches(".weight");
                loaded_names.insert(*module, own.to_owned());
            }
            None if is_stored_so || has_own_weight => {}
            None if is_undescribed => lora.fit = Fit::Unknown,
            None if holders.contains(module.trim_end_matches(".base_layer")) => {
                (lora.fit, lora.weight) = (Fit::Fits, None)
            }
            None if layout.find(&format!("{module}.weight")).is_some() && !blueprint.is_bare() => {
                (lora.fit, lora.detail) = (Fit::Unprefixed, format!("{PEFT_PREFIX}{}", blueprint.base_prefix()));
            }
            None => (lora.fit, lora.weight) = (Fit::NoPlace, None),
        }
    }

    // A target may name a module only since transformers renamed it, which no adapter from before then could have had.
    let kinds: HashSet<_> = places.iter().flatten().map(|&place| template(&layout.parameters[place].name)).collect();
    for place in vacant {
        let (name, stored) = (&layout.parameters[place].name, weight(place));
        let module = name.trim_end_matches(".weight");
        if kinds.contains(&template(name))
            || stored.and_then(module_of).is_some_and(|it| config.leaves_out(it).is_none())
        {
            adapter.unsaved.push(unsaved(config, module, stored.map(|tensor| tensor.index)));
        }
    }
    adapter.unsaved.extend(unsaved_parameters(&layout, &modules, config).map(|name| unsaved(config, name, None)));
    beside_the_matrices(tables, &blueprint, &loaded, config, adapter);
}

/// The `target_parameters` of each module that has fewer saved matrices than those need. Each wraps the one before.
fn unsaved_parameters<'l>(layout: &'l Layout, modules: &[&str], config: &LoraConfig) -> impl Iterator<Item = &'l str> {
    let is_narrowed = ["layers_to_transform", "exclude_modules"].iter().any(|key| !config.get(key).is_null());
    let targets = Targets::saved(if is_narrowed { &Value::Null } else { config.get("target_parameters") });
    let mut saved = HashMap::<_, usize>::new();
    modules.iter().for_each(|module| *saved.entry(module.trim_end_matches(".base_layer")).or_default() += 1);
    let mut named = BTreeMap::<_, Vec<_>>::new();
    for parameter in layout.parameters.iter().filter(|it| it.exists == Some(true) && targets.lists(&it.name)) {
        let module = parameter.name.rsplit_once('.').map_or("", |(module, _)| module);
        named.entry(module).or_default().push(parameter.name.as_str());
    }
    named.retain(|module, parameters| saved.get(module).is_none_or(|&count| count < parameters.len()));
    named.into_values().flatten()
}

/// The whole parameters that an adapter holds, and those that it should.
fn beside_the_matrices(
    tables: &Tables,
    blueprint: &Blueprint,
    base: &Loaded,
    config: &LoraConfig,
    adapter: &mut Adapter,
) {
    let is_whole_parameter = |tensor: &&Tensor| {
        let is_in_adapter =
            tensor.origin == Origin::Subject && tables.files[tensor.file].name().starts_with("adapter_model");
        is_in_adapter
            && tensor.role == Role::Weight
            && !is_lora(tensor.key())
            && !tensor.key().contains("trainable_tokens")
    };
    let keys: Vec<_> = tables.tensors.iter().filter(is_whole_parameter).map(|it| (it.plain_key(), it)).collect();
    let rules = blueprint.rules();
    let mut renamer = Renamer::new(&rules);
    let mut supplied = HashSet::new();
    for (key, tensor) in keys {
        let names = renamer.rename(key).names.into_iter().chain([key.to_owned()]);
        let places: Vec<_> = names.filter_map(|name| base.layout.find(&name)).collect();
        // A head of the trainer's own is in `modules_to_save`, and loads into the trainer's own class.
        let is_elsewhere = config.saves(key) || base.layout.unknown.iter().any(|prefix| key.starts_with(prefix));
        if places.is_empty() && !is_elsewhere && !is_in_another_class(tables, key) {
            let mut stray = Stray::default();
            (stray.tensor, stray.fit) = (tensor.index, Fit::NoPlace);
            adapter.strays.push(stray);
        }
        supplied.extend(places.into_iter().map(|place| base.layout.parameters[place].name.as_str()));
    }
    let is_recorded =
        adapter.config.is_some_and(|file| recorded_class(&tables.files[file].metadata) == Some(blueprint.name));
    let is_its_task = |task: &str| is_recorded || config.get("task_type").as_str() == Some(task);
    let has_new_head = TASKS[2..].iter().any(|(task, auto_class)| is_its_task(task) && blueprint.is_for(auto_class));
    let has_own_head = tables.tensors.iter().filter(is_whole_parameter).any(|it| config.saves(it.plain_key()));
    adapter.missing = base.parameters();
    adapter.missing.retain(|parameter| {
        let is_head = has_new_head && !has_own_head && !parameter.name.starts_with(&blueprint.base_prefix());
        let is_copied = config.saves(&parameter.name) && parameter.loading == Loading::Saved && !has_own_head;
        let is_statistic = parameter.name.contains(".running_");
        !supplied.contains(parameter.name.as_str())
            && !is_statistic
            && (is_copied || is_head && parameter.loading == Loading::Missing)
    });
}

/// The task need not say which head the adapter was trained with.
fn is_in_another_class(tables: &Tables, key: &str) -> bool {
    let configs = tables.plan.models.iter().map(|model| &tables.files[model.config].metadata);
    configs.flat_map(Blueprint::all).any(|class| class.layout(&|_| 0).is_some_and(|layout| layout.find(key).is_some()))
}
