//! A LoRA adapter's settings, and its one scale.

use ckpt_audit_sdk::{Recipe, Setting, Source, Value};

use super::targets::{Patterns, Targets};
use crate::loading::indices;

/// What was saved with an adapter outranks a launch script, which may be another run's. `--set` outranks both.
#[derive(Clone, Debug, Default)]
pub struct LoraConfig {
    saved: Value,
    rank: Option<(f64, String)>,
    alpha: Option<(f64, String)>,
    is_stabilised: bool,
    ranks: Patterns,
    alphas: Patterns,
    pub targets: Targets,
    excluded: Targets,
    modules_to_save: Vec<String>,
    place: String,
    is_planned: bool,
}

impl LoraConfig {
    /// `saved` has the keys of PEFT's config and comes from `place`, or is `Null`.
    pub fn new(saved: &Value, place: &str, recipe: &Recipe) -> Self {
        let deciding = |key: &str, saved_key: &str| -> Option<&Setting> {
            recipe.get(key).filter(|setting| setting.source == Source::CommandLine || !saved.has(saved_key))
        };
        let number = |key, saved_key: &str| match deciding(key, saved_key) {
            Some(setting) => Some((setting.value.as_f64()?, setting.cite())),
            None => Some((saved.get(saved_key).as_f64()?, format!("{place}, {saved_key}"))),
        };
        let value = |key, saved_key| deciding(key, saved_key).map_or(saved.get(saved_key), |setting| &setting.value);
        let planned = |setting: &Setting| Targets::planned(setting.value.items().iter().filter_map(Value::as_str));
        Self {
            rank: number("lora_r", "r"),
            alpha: number("lora_alpha", "lora_alpha"),
            is_stabilised: value("lora_rslora", "use_rslora").as_bool() == Some(true),
            ranks: Patterns::new(saved.get("rank_pattern")),
            alphas: Patterns::new(saved.get("alpha_pattern")),
            targets: deciding("lora_targets", "target_modules")
                .map_or_else(|| Targets::saved(saved.get("target_modules")), planned),
            excluded: Targets::saved(saved.get("exclude_modules")),
            modules_to_save: value("modules_to_save", "modules_to_save").items().iter().map(Value::to_string).collect(),
            is_planned: ["lora_r", "lora_targets"].iter().any(|key| recipe.get(key).is_some()),
            saved: saved.clone(),
            place: place.to_owned(),
        }
    }

    /// One of the saved config's own keys.
    pub fn get(&self, key: &str) -> &Value {
        self.saved.get(key)
    }

    /// Whether the recipe asks for an adapter.
    pub fn is_planned(&self) -> bool {
        self.is_planned
    }

    /// An entry of `alpha_pattern` that cannot be read.
    pub fn invalid_pattern(&self) -> Option<&str> {
        self.alphas.invalid.as_deref()
    }

    /// A module's rank, and where that is said.
    pub fn rank(&self, module: &str) -> Option<(u64, String)> {
        let by_pattern = self.ranks.get(module).map(|rank| (rank, format!("{}, rank_pattern", self.place)));
        by_pattern.or_else(|| self.rank.clone()).map(|(rank, place)| (rank as u64, place))
    }

    pub fn alpha(&self, module: &str) -> Option<(f64, String)> {
        let by_pattern = self.alphas.get(module).map(|alpha| (alpha, format!("{}, alpha_pattern", self.place)));
        by_pattern.or_else(|| self.alpha.clone())
    }

    /// What alpha is divided by to give the scale.
    pub fn divisor(&self, rank: u64) -> f64 {
        if self.is_stabilised { (rank as f64).sqrt() } else { rank as f64 }
    }

    /// Whether a parameter is in one of the `modules_to_save`, of which PEFT trains a copy.
    pub fn saves(&self, parameter: &str) -> bool {
        self.modules_to_save.iter().any(|module| parameter.contains(&format!("{module}.")))
    }

    /// The key of the config that keeps PEFT from adapting a module, if any does.
    pub(crate) fn leaves_out(&self, module: &str) -> Option<&'static str> {
        let is_copied = |name: &String| format!(".{module}.").contains(&format!(".{name}."));
        let layers = self.saved.get("layers_to_transform");
        let layers: Vec<_> = layers.items().iter().chain([layers]).filter_map(Value::as_u64).collect();
        let lists = self.saved.get("layers_pattern");
        let lists: Vec<_> = lists.items().iter().chain([lists]).filter_map(Value::as_str).collect();
        let is_its_list = |list: &str| lists.is_empty() || lists.iter().any(|name| list.ends_with(&format!("{name}.")));
        let layer = indices(module).find(|(list, _)| is_its_list(list)).map(|(_, layer)| layer);
        let is_chosen =
            layers.is_empty() || self.targets.spells_out(module) || layer.is_some_and(|it| layers.contains(&it));
        match () {
            _ if self.excluded.names(module) => Some("exclude_modules"),
            _ if self.modules_to_save.iter().any(is_copied) => Some("modules_to_save"),
            _ if !self.targets.names(module) && self.names_modules() => Some("target_modules"),
            _ => (!is_chosen).then_some("layers_to_transform"),
        }
    }

    /// Whether its targets say which modules are adapted, by their names alone.
    pub(crate) fn names_modules(&self) -> bool {
        !(self.targets.is_empty() || self.targets.is_all_linear || self.targets.is_unclear)
    }
}
