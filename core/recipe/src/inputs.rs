//! The model and the data that the configs name. Neither is opened here.

use std::path::{Path, PathBuf};

use ckpt_audit_sdk::{Setting, Source, Value};
use ckpt_audit_store as store;

use crate::Given;
use crate::frameworks::Framework;
use crate::keys::is_among;
use crate::layer::setting;

/// Most telling first.
const MODEL_KEYS: &str = "model_name_or_path pretrained_model_name_or_path base_model checkpointer.checkpoint_dir \
    pretrain partial_pretrain model.path model_path model_id_or_path model_id model_name model";
const ADAPTER_KEYS: &str = "adapter_name_or_path lora_model_dir adapters";
const DATA_KEYS: &str = "train_file train_files train_data_file train_data train_data_path data_files data_path \
    dataset_path dataset_name prompt_data prompt_dataset train_dataset dataset";
const SUBSET_KEYS: &str = "dataset_config dataset_config_name";
/// Sections about any other model or data than training's.
const OTHERS: &str =
    "ref ref_model reference critic reward reward_model teacher eval evaluation val valid test tokenizer";

/// A path or a Hub id, as a config spells it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Named {
    pub name: String,
    /// Where it says so: `train.yaml:3`.
    pub place: String,
}

/// One data set, with how its rows are to be read.
#[derive(Clone, Debug, Default)]
pub struct NamedData {
    pub source: Named,
    pub subset: Option<String>,
    settings: Vec<Setting>,
}

impl NamedData {
    pub(crate) fn new(name: impl ToString, entry: &Setting) -> Self {
        Self { source: Named { name: name.to_string(), place: entry.place.clone() }, ..Self::default() }
    }

    /// Adds a setting that holds for these rows alone, unless the value is null. `place` says where it is from.
    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>, place: &str) {
        let value = value.into();
        if !value.is_null() {
            self.settings.push(setting(key, value, Source::Config, place, ""));
        }
    }

    /// The same for each of `keys`, from the entry of `section` that is paired with it.
    pub(crate) fn set_from(&mut self, section: &Value, keys: &[(&str, &str)], place: &str) {
        keys.iter().for_each(|(key, theirs)| self.set(key, section.get(theirs).clone(), place));
    }
}

/// The entries of the configs that are no settings.
pub(crate) struct Entries<'a>(&'a Given);

impl<'a> Entries<'a> {
    /// The last entry of the first of these names that there is, in any section about training.
    pub fn get(&self, names: &str) -> Option<&'a Setting> {
        let is_usable = |entry: &&Setting| {
            !entry.value.to_string().contains('$')
                && !matches!(entry.value, Value::Bool(_))
                && !entry.key.rsplit('.').skip(1).any(|section| is_among(section, OTHERS))
        };
        let is_named = |entry: &Setting, name: &str| {
            entry.key.strip_suffix(name).is_some_and(|before| before.is_empty() || before.ends_with('.'))
        };
        let unused = || self.0.layer.unused.iter().filter(is_usable);
        names.split_whitespace().find_map(|name| unused().rfind(|entry| is_named(entry, name)))
    }

    pub fn value(&self, names: &str) -> &'a Value {
        self.get(names).map_or(&Value::Null, |entry| &entry.value)
    }

    /// The entries under a section, as a map.
    pub fn section(&self, name: &str) -> Value {
        let inner = |entry: &'a Setting| Some((entry.key.strip_prefix(name)?.strip_prefix('.')?, entry.value.clone()));
        Value::map(self.0.layer.unused.iter().filter_map(inner))
    }

    pub fn find(&self, name: &str) -> Option<PathBuf> {
        self.0.find(name)
    }

    /// The data sets of a config that only lists them.
    pub fn listed_data(&self) -> Vec<NamedData> {
        let Some(entry) = self.get(DATA_KEYS) else { return Vec::new() };
        let subset = self.value(SUBSET_KEYS).as_str().map(str::to_owned);
        names_in(&entry.value).map(|name| NamedData { subset: subset.clone(), ..NamedData::new(name, entry) }).collect()
    }
}

/// A list's items, or a text's parts between commas.
pub(crate) fn names_in(value: &Value) -> impl Iterator<Item = &str> {
    let texts = value.items().iter().chain([value]).filter_map(Value::as_str).flat_map(|text| text.split(','));
    texts.map(|name| name.trim_matches([' ', '[', ']', '"', '\''])).filter(|name| !name.is_empty())
}

impl Given {
    /// The model that training starts from.
    pub fn model(&self) -> Option<Named> {
        self.named(MODEL_KEYS)
    }

    /// The adapter that it goes on training.
    pub fn adapter(&self) -> Option<Named> {
        self.named(ADAPTER_KEYS)
    }

    pub fn datasets(&self) -> Vec<NamedData> {
        let entries = Entries(self);
        let theirs = Framework::of(&self.layer).map(|framework| (framework.facts().datasets)(&entries));
        theirs.unwrap_or_else(|| entries.listed_data())
    }

    /// The same, with the settings of one data set.
    pub fn for_data(&self, data: &NamedData) -> Self {
        let mut given = self.clone();
        for layer in [&mut given.layer].into_iter().chain(&mut given.others) {
            data.settings.iter().for_each(|setting| layer.imply(setting, &setting.key, setting.value.clone()));
        }
        given
    }

    /// A path that a config gives: from the working directory, as its trainer would take it, or else from the config's
    /// folder or one above, since example configs name paths from the root of their repository.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let at_home = || Some(std::env::home_dir()?.join(name.strip_prefix("~/")?));
        let folders = self.configs.iter().flat_map(|config| config.ancestors().skip(1));
        let near = folders.filter(|folder| *folder != Path::new("/")).map(|folder| folder.join(name));
        at_home().into_iter().chain([name.into()]).chain(near).find(|path| store::is_found(name, path))
    }

    fn named(&self, keys: &str) -> Option<Named> {
        let entry = Entries(self).get(keys)?;
        Some(Named { name: names_in(&entry.value).next()?.to_owned(), place: entry.place.clone() })
    }
}
