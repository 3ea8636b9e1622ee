//! What a plugin says of itself, in any language, and what that allows it.

use std::collections::HashSet;

use super::Outcome;
use crate::Value;
use crate::abi::Tables;

/// Reports list input that was left unread under these names, beside the plugins' own.
const RESERVED_PLUGINS: &[&str] = &["read", "recipe"];
/// A rule's table in `audit.toml` has this key beside its options.
const RESERVED_OPTIONS: &[&str] = &["severity"];

#[derive(Clone, Debug)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
pub struct Description {
    pub name: String,
    pub version: String,
    pub summary: String,
    pub abi: (u32, u32),
    pub rules: Vec<RuleInfo>,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
pub struct RuleInfo {
    pub name: String,
    pub summary: String,
    pub explanation: String,
    pub symptom: bool,
    pub options: Vec<OptionInfo>,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
pub struct OptionInfo {
    pub name: String,
    pub summary: String,
    /// A `Float`, a `Bool`, a `Text` or a `List` of texts, which gives the option its type.
    pub default: Value,
}

impl OptionInfo {
    /// `value` as the plugin gets it, or `None` if it is of another type than the default.
    pub fn accept(&self, value: &Value) -> Option<Value> {
        let as_text = |item: &Value| (item.as_str().is_some() || item.as_f64().is_some()).then(|| item.to_string());
        match (&self.default, value) {
            (Value::Float(_) | Value::Int(_), _) => value.as_f64().filter(|number| !number.is_nan()).map(Value::Float),
            (Value::Bool(_), Value::Bool(_)) | (Value::Text(_), Value::Text(_)) => Some(value.clone()),
            (Value::List(_), Value::List(items)) => {
                items.iter().map(as_text).collect::<Option<Vec<_>>>().map(Value::from)
            }
            _ => None,
        }
    }
}

impl Description {
    /// Refuses a bad name or default.
    pub fn checked(mut self) -> Result<Self, String> {
        Self::check_name(&self.name)?;
        check_names("rule", self.rules.iter().map(|rule| rule.name.as_str()), &[])?;
        for rule in &mut self.rules {
            check_names("option", rule.options.iter().map(|option| option.name.as_str()), RESERVED_OPTIONS)?;
            for option in &mut rule.options {
                option.default = option.accept(&option.default).ok_or_else(|| {
                    let name = &option.name;
                    format!("the default of its option {name} must be a number, a boolean, a text or a list of texts")
                })?;
            }
        }
        Ok(self)
    }

    /// Says what is wrong with `name` as a plugin's.
    pub fn check_name(name: &str) -> Result<(), String> {
        check_names("plugin", [name], RESERVED_PLUGINS)
    }

    pub fn rule(&self, name: &str) -> Option<&RuleInfo> {
        self.rules.iter().find(|rule| rule.name == name)
    }

    /// Each rule and option with its value: the one that is `given`, if the plugin accepts it, or else its default.
    pub fn in_effect(&self, given: &[(String, String, Value)]) -> Vec<(String, String, Value)> {
        let declared = self.rules.iter().flat_map(|rule| rule.options.iter().map(move |option| (&rule.name, option)));
        let in_effect = declared.map(|(rule, option)| {
            let given = given.iter().rfind(|(of, name, _)| of == rule && *name == option.name);
            let value = given.and_then(|(.., value)| option.accept(value)).unwrap_or_else(|| option.default.clone());
            (rule.clone(), option.name.clone(), value)
        });
        in_effect.collect()
    }

    /// Takes out what names a rule, a file or a tensor that does not exist, and blames the plugin for it.
    pub fn vet(&self, mut outcome: Outcome, tables: &Tables) -> Outcome {
        let mut faults = Vec::new();
        let mut is_declared = |rule: &str, verb: &str| {
            faults.extend(
                self.rule(rule).is_none().then(|| format!("it {verb} the rule {rule:?}, which it does not declare")),
            );
            self.rule(rule).is_some()
        };
        outcome.findings.retain(|finding| is_declared(&finding.rule, "reported"));
        for passed_over in [&mut outcome.skipped, &mut outcome.inapplicable] {
            passed_over.retain(|(rule, _)| rule.is_empty() || is_declared(rule, "passed over"));
        }
        let misplaced = outcome.findings.extract_if(.., |finding| {
            finding.file.is_some_and(|file| file >= tables.files.len())
                || finding.tensors.iter().any(|&tensor| tensor >= tables.tensors.len())
        });
        faults
            .extend(misplaced.map(|it| format!("its {} finding names a file or tensor that does not exist", it.rule)));
        outcome.failure = outcome.failure.or(faults.into_iter().next());
        outcome
    }
}

fn check_names<'a>(kind: &str, names: impl IntoIterator<Item = &'a str>, reserved: &[&str]) -> Result<(), String> {
    let is_plain = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let mut seen = HashSet::new();
    names.into_iter().try_for_each(|name| match name {
        "" => Err(format!("one {kind} has no name, or its size is not set")),
        _ if !is_plain(name) => Err(format!("the {kind} name {name:?} must be letters and digits, joined by - or _")),
        _ if reserved.contains(&name) => Err(format!("the {kind} name {name:?} is reserved")),
        _ if !seen.insert(name) => Err(format!("it declares the {kind} {name:?} twice")),
        _ => Ok(()),
    })
}
