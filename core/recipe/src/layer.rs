use std::collections::{BTreeMap, BTreeSet};

use ckpt_audit_sdk::{Setting, Source, Value};

use crate::frameworks::{ANY_SETTING, Framework, MORE_ARGUMENTS};

/// The settings of one source, or of several laid over each other. Keys that start with `@` are switches whose
/// meaning depends on the framework; they never reach a recipe.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layer {
    pub settings: BTreeMap<String, Setting>,
    pub frameworks: BTreeSet<Framework>,
    pub unread: Vec<String>,
    /// The entries that no setting was read from, each under its dotted name in lower case.
    pub unused: Vec<Setting>,
}

pub(crate) fn setting(key: &str, value: impl Into<Value>, source: Source, place: &str, spelling: &str) -> Setting {
    let mut setting = Setting::default();
    (setting.key, setting.value, setting.source) = (key.to_owned(), value.into(), source);
    (setting.place, setting.spelling) = (place.to_owned(), spelling.to_owned());
    setting
}

impl Layer {
    /// A config that only shows its framework is not: it trains with the defaults.
    pub fn is_empty(&self) -> bool {
        self.frameworks.is_empty() && self.settings.keys().all(|key| key == ANY_SETTING || key == MORE_ARGUMENTS)
    }

    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.settings.get(key)
    }

    pub fn value(&self, key: &str) -> &Value {
        self.get(key).map_or(&Value::Null, |setting| &setting.value)
    }

    /// The switch, if it is on.
    pub fn switch(&self, key: &str) -> Option<Setting> {
        self.get(key).filter(|setting| setting.value == Value::Bool(true)).cloned()
    }

    pub fn set(&mut self, setting: Setting) {
        self.settings.insert(setting.key.clone(), setting);
    }

    /// Sets what `cause` implies, unless a source at least as strong has said otherwise.
    pub fn imply(&mut self, cause: &Setting, key: &str, value: impl Into<Value>) {
        if self.get(key).is_none_or(|known| known.source < cause.source) {
            self.set(setting(key, value, cause.source, &cause.place, &cause.spelling));
        }
    }

    /// Sets what `cause` brings about whatever else its source says. Only a stronger source can say otherwise.
    pub fn overrule(&mut self, cause: &Setting, key: &str, value: impl Into<Value>) {
        self.settings.retain(|known, setting| known != key || setting.source > cause.source);
        self.imply(cause, key, value);
    }

    pub fn cover_with(&mut self, mut upper: Self) {
        // The two switches are one choice, so turning one on turns off the other in the layers below.
        for (on, other) in [("@fp16", "@bf16"), ("@bf16", "@fp16")] {
            if upper.switch(on).is_some() {
                self.settings.remove(other);
            }
        }
        // An adapter is loaded with its own config, whatever a launch script asks of a new one.
        let is_adapters = |key: &str| self.get(key).is_some_and(|known| known.place == "adapter_config.json");
        let has_adapter = is_adapters("lora_r");
        upper.settings.retain(|key, setting| {
            setting.source != Source::Config
                || !(is_adapters(key) || has_adapter && ["lora_rslora", "lora_dora"].contains(&key.as_str()))
        });
        self.settings.append(&mut upper.settings);
        self.frameworks.append(&mut upper.frameworks);
        self.unread.append(&mut upper.unread);
        self.unused.append(&mut upper.unused);
    }
}
