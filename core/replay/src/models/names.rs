//! Finds a parameter among saved tensors, whatever wrappers have done to its name.

use ckpt_audit_models::names::plain;
use ckpt_audit_sdk::text;

use crate::Weight;

pub struct Names<'a> {
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    plain: String,
    weight: &'a Weight,
    taken: bool,
}

impl<'a> Names<'a> {
    pub fn new(weights: impl IntoIterator<Item = &'a Weight>) -> Self {
        // Beside a copy that trains, peft keeps the module as it was, and never runs it.
        let used = weights.into_iter().filter(|weight| !weight.name.contains(".original_module."));
        let entries = used.map(|weight| Entry { plain: plain(&weight.name).into_owned(), weight, taken: false });
        Self { entries: entries.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The tensor with this name, alone or behind a prefix. The error says which ones could be meant.
    pub fn take(&mut self, name: &str) -> Result<Option<&'a Weight>, String> {
        // A model saved without its head lacks the first part of every name.
        let headless = name.strip_prefix("model.").or(name.strip_prefix("transformer."));
        let exact = self.entries.iter().any(|entry| entry.plain == name);
        let fits = |plain: &str| match plain.strip_suffix(name) {
            Some(prefix) => prefix.is_empty() || (!exact && prefix.ends_with('.')),
            None => !exact && Some(plain) == headless,
        };
        match self.entries.iter_mut().filter(|entry| fits(&entry.plain)).collect::<Vec<_>>().as_mut_slice() {
            [] => Ok(None),
            [only] => {
                only.taken = true;
                Ok(Some(only.weight))
            }
            several => Err(format!(
                "{name} could be any of {}; give replay the files of one model",
                text::list(several.iter().map(|entry| &entry.weight.name), 3)
            )),
        }
    }

    /// The names of the tensors that nothing asked for.
    pub fn left(&self) -> Vec<&str> {
        self.entries.iter().filter(|entry| !entry.taken).map(|entry| entry.weight.name.as_str()).collect()
    }
}
