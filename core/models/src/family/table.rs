//! The family table, which `families/generate.py` writes from transformers. Its README gives the format.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{LazyLock, OnceLock};

use serde::Deserialize;
use serde_json::Value as Json;

const TABLE: &str = include_str!("../../families/table.jsonl");

/// A place among a family's terms.
pub(super) type TermId = usize;
/// Each with its sources and its targets.
pub(super) type Rules = Vec<(RuleKind, Vec<String>, Vec<String>)>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Family {
    pub auto: HashMap<String, String>,
    pub lora_targets: Vec<String>,
    pub defaults: HashMap<String, Json>,
    pub aliases: HashMap<String, Vec<String>>,
    pub words: HashSet<String>,
    pub terms: Vec<Json>,
    pub rules: Vec<Rules>,
    pub blocks: Vec<Vec<Node>>,
    pub classes: BTreeMap<String, Class>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum RuleKind {
    Rename,
    Group,
    Convert,
    Stack,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Class {
    pub base: String,
    pub blocks: Vec<i64>,
    pub renames: Vec<(String, usize)>,
    pub may_lack: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub(super) enum Node {
    List(TermId, Vec<Node>),
    Module(String, Vec<Node>),
    Part(String, Facts),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Facts {
    #[serde(rename = "if")]
    pub condition: Option<TermId>,
    /// Each is a condition and then the sizes.
    pub shapes: Vec<Vec<Option<TermId>>>,
    pub ties: Vec<(Option<TermId>, String)>,
    pub buffer: bool,
    pub model: Option<Nested>,
}

/// A model that a section of the config chooses: the section, the auto class, the type by default, and whether the
/// outer model leaves it as it is.
#[derive(Debug, Deserialize)]
pub(super) struct Nested(pub String, pub String, pub String, pub bool);

/// A line is parsed when it is first asked for.
static LINES: LazyLock<HashMap<&str, (&str, OnceLock<Family>)>> = LazyLock::new(|| {
    TABLE.lines().filter_map(|line| Some((line.split('"').nth(3)?, (line, OnceLock::new())))).collect()
});

pub(super) fn family(model_type: &str) -> Option<&'static Family> {
    let (line, family) = LINES.get(model_type)?;
    Some(family.get_or_init(|| serde_json::from_str(line).expect("a test parses every line")))
}

#[cfg(test)]
pub(super) fn model_types() -> impl Iterator<Item = &'static str> {
    LINES.keys().copied()
}
