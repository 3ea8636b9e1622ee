//! What a check found. These types are the JSON output: fields may be added, never removed or renamed.

use ckpt_audit_sdk::{Severity, Value};
use serde::{Serialize, Serializer};

pub const SCHEMA: u32 = 1;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Worst first, and causes before symptoms.
    pub findings: Vec<Finding>,
    pub skipped: Vec<Skipped>,
    /// What kept the job from being done. Any of these means exit code 2.
    pub errors: Vec<String>,
    pub checkpoints: Vec<Audited>,
    pub device: String,
}

impl Report {
    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    pub(crate) fn skip(&mut self, rule: String, reason: String) {
        let skipped = Skipped { rule, reason };
        if !self.skipped.contains(&skipped) {
            self.skipped.push(skipped);
        }
    }

    pub(crate) fn fail(&mut self, error: String) {
        if !self.errors.contains(&error) {
            self.errors.push(error);
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub rule: String,
    #[serde(serialize_with = "as_text")]
    pub severity: Severity,
    pub message: String,
    pub fix: String,
    pub file: String,
    pub tensors: Vec<String>,
    pub evidence: Json,
    pub change: Json,
    #[serde(skip)]
    pub(crate) is_symptom: bool,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Skipped {
    /// A rule, a plugin, or `read` or `recipe` for input that was left unread.
    pub rule: String,
    pub reason: String,
}

/// What was read of one checkpoint, and what was understood of its training.
#[derive(Debug, Serialize)]
pub struct Audited {
    pub path: String,
    pub files: Vec<String>,
    pub tensors: usize,
    pub bytes: u64,
    pub base: Option<String>,
    pub recipe: Vec<RecipeEntry>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct RecipeEntry {
    pub key: String,
    pub value: Json,
    pub source: &'static str,
    /// The file and line, or the framework.
    pub place: String,
}

/// A value as strict JSON, in which non-finite numbers are the strings `nan`, `inf` and `-inf`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Json(pub Value);

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Borrowed(&self.0).serialize(serializer)
    }
}

struct Borrowed<'a>(&'a Value);

impl Serialize for Borrowed<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Bool(flag) => serializer.serialize_bool(*flag),
            Value::Int(integer) => serializer.serialize_i64(*integer),
            Value::Float(number) if number.is_finite() => serializer.serialize_f64(*number),
            Value::Float(number) => serializer.serialize_str(&number.to_string().to_lowercase()),
            Value::Text(_) | Value::Tensor(_) => serializer.collect_str(self.0),
            Value::List(items) => serializer.collect_seq(items.iter().map(Borrowed)),
            Value::Map(entries) => serializer.collect_map(entries.iter().map(|(key, value)| (key, Borrowed(value)))),
            _ => serializer.serialize_unit(),
        }
    }
}

fn as_text<S: Serializer>(value: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
