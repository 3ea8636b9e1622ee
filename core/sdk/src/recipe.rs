use crate::{Dtype, Value};

coded_enum! {
    /// Where a setting came from. A later variant overrides an earlier one.
    Source {
        /// Nobody gave it: it is what a plain PyTorch loop does.
        Default = 0 "default",
        /// Nobody gave it: it is what the recognised framework does.
        Framework = 1 "framework",
        /// The checkpoint's own files.
        Checkpoint = 2 "checkpoint",
        /// A `--config` file.
        Config = 3 "config",
        /// `--set` or `--fix`.
        CommandLine = 4 "command-line",
    }
}

/// One value of the recipe.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Setting {
    /// The key, as `--set` spells it.
    pub key: String,
    /// The value, in its normal form.
    pub value: Value,
    /// What kind of place it came from.
    pub source: Source,
    /// The place itself: `train.sh:4`, a file's name or a framework's. Empty for the command line and for defaults.
    pub place: String,
    /// How that place spells the key: `--torch_dtype`.
    pub spelling: String,
}

impl Setting {
    /// Where the value came from, for a message: `train.sh:4, --torch_dtype`.
    pub fn cite(&self) -> String {
        match self.source {
            Source::Default => "assumed".to_owned(),
            Source::Framework => format!("{}'s default", self.place),
            Source::CommandLine => format!("--set {}", self.key),
            _ if self.spelling.is_empty() => self.place.clone(),
            _ => format!("{}, {}", self.place, self.spelling),
        }
    }
}

/// How the model is to be trained, in the vocabulary of `--set`.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Recipe {
    /// Whether there is optimizer state or any training setting.
    pub training: bool,
    /// Every setting that was given or has a default.
    pub settings: Vec<Setting>,
    /// The settings that only running a config would give, such as `$DTYPE`. Each value is the text as written.
    pub unresolved: Vec<Setting>,
}

impl Recipe {
    /// The setting, whether given or a default.
    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.settings.iter().find(|setting| setting.key == key)
    }

    /// The setting, unless it is only a guess at a plain PyTorch loop.
    pub fn known(&self, key: &str) -> Option<&Setting> {
        self.get(key).filter(|setting| setting.source != Source::Default)
    }

    /// The setting's value, or `Null`.
    pub fn value(&self, key: &str) -> &Value {
        self.get(key).map_or(&Value::Null, |setting| &setting.value)
    }

    /// Whether the setting is this word.
    pub fn is(&self, key: &str, word: &str) -> bool {
        self.value(key).as_str() == Some(word)
    }

    /// Whether the setting is `true`.
    pub fn flag(&self, key: &str) -> bool {
        self.value(key).as_bool() == Some(true)
    }

    /// The setting as a dtype; `None` when it is absent or `none`.
    pub fn dtype(&self, key: &str) -> Option<Dtype> {
        Dtype::parse(self.value(key).as_str()?)
    }

    /// Where the setting came from, for a message.
    pub fn cite(&self, key: &str) -> String {
        self.get(key).map_or_else(|| "not set".to_owned(), Setting::cite)
    }
}
