//! Turns one entry into settings, or says why it gives none.

use ckpt_audit_sdk::{Setting, Source, Value};

use super::{Entry, Found, NOTHING, Name, Words, is_among};
use crate::frameworks::{ANY_SETTING, MORE_ARGUMENTS, peft};
use crate::layer::setting;
use crate::vocabulary::{Kind, is_plain_optimizer, kind_of_any};

/// Options with which an optimizer keeps updates that half-precision weights would round away.
const COMPENSATING: &str =
    "bf16_stochastic_round=true stochastic_rounding=true use_kahan_summation=true kahan_sum=true";

pub(crate) struct Reader<'a> {
    pub file: &'a str,
    pub source: Source,
    pub found: Found,
}

impl<'a> Reader<'a> {
    pub(super) fn new(file: &'a str, source: Source) -> Self {
        Self { file, source, found: Found::default() }
    }

    fn place(&self, entry: &Entry) -> String {
        if entry.node.line == 0 { self.file.to_owned() } else { format!("{}:{}", self.file, entry.node.line) }
    }

    fn setting(&self, entry: &Entry, key: &str, value: impl Into<Value>) -> Setting {
        setting(key, value, self.source, &self.place(entry), &entry.spelling)
    }

    pub fn set(&mut self, entry: &Entry, key: &str, value: impl Into<Value>) {
        self.found.layer.set(self.setting(entry, key, value));
    }

    pub(super) fn leave_unused(&mut self, entry: &Entry) {
        if word_of(entry) != "none" {
            self.found.layer.unused.push(self.setting(entry, &entry.path(), entry.node.value.clone()));
        }
    }

    /// Reads an entry as each of the `names` that it has.
    pub(super) fn read(&mut self, entry: &Entry, names: &[&Name]) {
        let word = word_of(entry);
        if entry.depth() == 0 && entry.spelling.starts_with('$') {
            return self.leave_open(entry, MORE_ARGUMENTS, &entry.spelling);
        } else if word != "none" && self.read_reference(entry) && names.is_empty() {
            return;
        }
        let by_section = if entry.names_the_optimizer() { Some("optimizer") } else { peft::key_of(entry) };
        let is_used = match (names, by_section) {
            ([], Some(key)) => self.read_as(entry, key, key != "optimizer"),
            ([], None) => self.read_optimizer_arguments(entry, &word),
            _ => {
                let flag = Kind::Flag.normalise(&word.as_str().into()).filter(|_| word != "none");
                let flag = flag.map(|flag| flag.to_string());
                let words: Vec<_> = [word.as_str()].into_iter().chain(flag.as_deref()).collect();
                let is_plain = |list| words.iter().any(|word| is_among(word, list));
                let read = names.iter().filter(|name| self.read_name(entry, name, &words)).count();
                read > 0 && names.iter().all(|name| name.plain.is_none_or(is_plain))
            }
        };
        if !is_used {
            self.leave_unused(entry);
        }
    }

    fn read_name(&mut self, entry: &Entry, name: &Name, words: &[&str]) -> bool {
        if name.meanings.is_empty() {
            return self.read_as(entry, name.key, !name.is_vague && entry.is_in_training());
        }
        // Whatever its config is called, DeepSpeed is on.
        if entry.is_unresolved() && !entry.name.starts_with("deepspeed") {
            return !name.key.is_empty() && self.leave_unresolved(entry, name.key);
        }
        let Some(meaning) = name.meaning_of(words) else { return false };
        if meaning != NOTHING {
            self.set(entry, name.key, kind_of_any(name.key).normalise(&meaning.into()));
        }
        true
    }

    /// Reads the value as it stands. Says whether nothing is left of the entry to report as unused.
    fn read_as(&mut self, entry: &Entry, key: &str, is_certain: bool) -> bool {
        let (kind, given, word) = (kind_of_any(key), &entry.node.value, word_of(entry));
        // A regular expression may end with `$`.
        let is_pattern = kind == Kind::Names && word.matches('$').count() == 1 && word.ends_with('$');
        if entry.is_unresolved() && !is_pattern {
            return self.leave_unresolved(entry, key);
        }
        match (key, word.as_str()) {
            ("autocast" | "loss_scale", "none") => {}
            // These keep the framework's default away: no limit, and the dtype as it is stored.
            ("max_length" | "max_grad_norm", "none") if entry.depth() == 0 || Words::of(entry.class).has("config") => {
                self.set(entry, key, Value::Null);
                return true;
            }
            ("dtype", "auto") if self.source == Source::Config => {
                self.set(entry, key, Value::Null);
                return true;
            }
            (_, "none" | "auto") => return true,
            _ => {}
        }
        // A flag takes every word up to the next flag, which may include the name of a script.
        let first = given.items().first().filter(|_| entry.is_flag());
        match kind.normalise(given).or_else(|| kind.normalise(first?)) {
            Some(value) if key == "max_grad_norm" => self.set(entry, key, value.as_f64().map(|norm| norm.max(0.0))),
            Some(value) if key == "optimizer" => {
                let is_fused = Words::of(&given.to_string()).has("fused");
                // Only Trainer's names, which have an underscore, tell that a kernel is not fused.
                if is_fused || word.contains('_') {
                    self.set(entry, "fused", is_fused);
                }
                self.set(entry, key, value);
                return is_plain_optimizer(&first.unwrap_or(given).to_string());
            }
            Some(value) => self.set(entry, key, value),
            // 0 and -1 are how frameworks say "no LoRA" and "no limit".
            None if kind == Kind::Count && Kind::Number.normalise(given).is_some() => match key {
                "lora_r" => self.set(entry, "@lora", false),
                "max_length" => self.set(entry, key, Value::Null),
                _ => {}
            },
            None if kind == Kind::Optimizer && (is_certain || entry.names_the_optimizer()) => {
                self.set(entry, key, word.rsplit('.').next());
            }
            None => {
                let cause = format!("{} takes {}, not {:?}", entry.spelling, kind.expects(), given.to_string());
                match is_certain && given.items().is_empty() {
                    true => _ = self.found.invalid.get_or_insert((entry.node.line, cause)),
                    false => self.found.layer.unread.push(format!("{}: {cause}", self.place(entry))),
                }
                // A loss of another name must not pass for the default one.
                return key != "loss";
            }
        }
        true
    }

    fn read_optimizer_arguments(&mut self, entry: &Entry, word: &str) -> bool {
        if !is_among(&entry.name, "optim_args optimizer_args") {
            return false;
        }
        let arguments = word.replace(" =", "=").replace("= ", "=");
        let arguments: Vec<_> = arguments.split([',', ' ']).filter(|argument| !argument.is_empty()).collect();
        let compensating = arguments.iter().filter(|argument| is_among(argument, COMPENSATING)).count();
        if compensating > 0 {
            self.set(entry, "@compensated", true);
        }
        compensating == arguments.len()
    }

    /// Notes the config that an entry names, and says whether it is such an entry.
    fn read_reference(&mut self, entry: &Entry) -> bool {
        let is_deepspeeds = is_among(&entry.name, "deepspeed deepspeed_config deepspeed_config_file");
        if !is_deepspeeds && !is_among(&entry.name, "config config_file") {
            return false;
        }
        let path = entry.node.value.items().first().unwrap_or(&entry.node.value).to_string();
        let is_file = [".json", ".yaml", ".yml", ".toml"].iter().any(|end| path.ends_with(end));
        if is_deepspeeds && entry.is_unresolved() {
            self.leave_unresolved(entry, "@deepspeed_file");
        } else if !is_file && entry.is_flag() && entry.is_unresolved() {
            self.leave_all_unresolved(entry, &path);
        }
        if is_file {
            self.found.references.push((self.place(entry), path));
        }
        is_file || entry.is_flag() && entry.is_unresolved()
    }

    /// Keeps the text in place of a value, for [`crate::frameworks::resolve`] to see what depends on it.
    fn leave_unresolved(&mut self, entry: &Entry, key: &str) -> bool {
        // A training loop's `loss` is no setting, and a saved config's run is over.
        if entry.name == "loss" && !entry.is_flag() || self.source != Source::Config {
            return true;
        }
        self.set(entry, key, entry.node.value.to_string());
        let hint = if key.starts_with('@') { String::new() } else { format!("; give it with --set {key}=VALUE") };
        let unread = format!("{}: {} is only known when the file runs", self.place(entry), entry.spelling);
        if !self.found.layer.unread.last().is_some_and(|last| last.starts_with(&unread)) {
            self.found.layer.unread.push(unread + &hint);
        }
        true
    }

    /// For an entry that names a config which cannot be read.
    pub fn leave_all_unresolved(&mut self, entry: &Entry, text: &str) {
        self.leave_open(entry, ANY_SETTING, text);
    }

    fn leave_open(&mut self, entry: &Entry, switch: &str, text: &str) {
        self.set(entry, switch, text);
        let (place, name) = (self.place(entry), &entry.spelling);
        self.found.layer.unread.push(format!("{place}: {name} is only known when the file runs, and may set anything"));
    }
}

/// An entry's value in lower case, and `none` for every way to leave it unset.
fn word_of(entry: &Entry) -> String {
    let value = match entry.node.value.items() {
        [first, script, ..] if entry.is_flag() && script.to_string().ends_with(".py") => first,
        _ => &entry.node.value,
    };
    let word = value.to_string().trim().to_lowercase();
    if matches!(word.as_str(), "null" | "~" | "") { "none".to_owned() } else { word }
}
