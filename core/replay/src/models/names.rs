//! Finds a parameter among saved tensors, whatever wrappers have done to its name.

use std::collections::HashMap;

use ckpt_audit_models::names::plain;
use ckpt_audit_sdk::text;

use crate::Weight;

/// The first parts of names, which a model that was saved without its head lacks.
const BODIES: [&str; 4] = ["model.", "transformer.", "bert.", "roberta."];
/// Other spellings that loading accepts.
const RESPELLINGS: [(&str, &str); 3] = [
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
    ("model.language_model.", "model."),
];
/// peft's parameters that are not a module's `weight`. The adapter's name may follow them.
const BARE: [&str; 3] = [".lora_embedding_A", ".lora_embedding_B", ".lora_magnitude_vector"];

pub struct Names<'a> {
    entries: Vec<Entry<'a>>,
    /// For each way to leave whole parts off the front of a name, the entries that then remain so.
    by_ending: HashMap<String, Vec<usize>>,
}

struct Entry<'a> {
    plain: String,
    weight: &'a Weight,
    taken: bool,
}

fn respelled(name: &str) -> String {
    let name = RESPELLINGS.iter().fold(plain(name).into_owned(), |name, (old, new)| name.replace(old, new));
    BARE.iter().find_map(|bare| Some(name[..name.find(bare)? + bare.len()].to_owned())).unwrap_or(name)
}

impl<'a> Names<'a> {
    pub fn new(weights: impl IntoIterator<Item = &'a Weight>) -> Self {
        // Beside a copy that trains, peft keeps the module as it was, and never runs it.
        let used = weights.into_iter().filter(|weight| !weight.name.contains(".original_module."));
        let entries: Vec<_> =
            used.map(|weight| Entry { plain: respelled(&weight.name), weight, taken: false }).collect();
        let mut by_ending = HashMap::<_, Vec<_>>::new();
        for (index, Entry { plain, .. }) in entries.iter().enumerate() {
            // No model's own names have more parts than this.
            for start in plain.rmatch_indices('.').map(|(at, _)| at + 1).take(12).chain([0]) {
                by_ending.entry(plain[start..].to_owned()).or_default().push(index);
            }
        }
        Self { entries, by_ending }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The tensor with this name, alone or behind a prefix. The error says which ones could be meant.
    pub fn take(&mut self, name: &str) -> Result<Option<&'a Weight>, String> {
        let ending_in = |name: &str| self.by_ending.get(name).into_iter().flatten().copied();
        let named = |name: &str| ending_in(name).filter(|&at| self.entries[at].plain == name).collect::<Vec<_>>();
        let mut found = named(name);
        if found.is_empty() {
            let headless = BODIES.iter().find_map(|body| name.strip_prefix(body));
            found = ending_in(name).chain(headless.map(named).unwrap_or_default()).collect();
        }
        match found[..] {
            [] => Ok(None),
            [only] => {
                self.entries[only].taken = true;
                Ok(Some(self.entries[only].weight))
            }
            _ => Err(format!(
                "{name} could be any of {}; give replay the files of one model",
                text::list(found.iter().map(|&at| &self.entries[at].weight.name), 3)
            )),
        }
    }

    pub fn take_all(&mut self, is_meant: impl Fn(&str) -> bool) {
        self.entries.iter_mut().filter(|entry| is_meant(&entry.plain)).for_each(|entry| entry.taken = true);
    }

    /// The names of the tensors that nothing asked for.
    pub fn left(&self) -> Vec<&str> {
        self.entries.iter().filter(|entry| !entry.taken).map(|entry| entry.weight.name.as_str()).collect()
    }
}
