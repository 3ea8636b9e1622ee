//! Reads `audit.toml`. Whatever is not understood is an error: a misspelt key must not loosen a gate.

use std::collections::BTreeMap;
use std::path::Path;

use ckpt_audit_formats::{Fault, OpenFile, text};
use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Severity, Value};
use serde::Deserialize;
use toml::Spanned;
use wildmatch::WildMatch;

use super::{Allowance, Policy};
use crate::{Catalogue, RuleEntry};

type Name = Spanned<String>;
/// The byte at fault, and what is wrong there.
type Mistake = (usize, String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    fail_on: Option<Name>,
    select: Option<Spanned<Vec<Name>>>,
    #[serde(default)]
    ignore: Vec<Name>,
    #[serde(default)]
    require: Vec<Name>,
    #[serde(default)]
    rules: BTreeMap<Name, BTreeMap<Name, toml::Value>>,
    #[serde(default)]
    allow: Vec<Allow>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Allow {
    rule: Name,
    tensors: Option<Spanned<Vec<String>>>,
    files: Option<Spanned<Vec<String>>>,
    reason: Name,
}

pub(super) fn read(path: &Path, catalogue: &Catalogue) -> Result<Policy, String> {
    let text = OpenFile::open(path).map_err(Fault::from).and_then(|file| text::read(&file));
    let text = text.map_err(|fault| format!("{}: cannot read the policy: {fault}", path.display()))?;
    let document = toml::from_str(&text).map_err(|error| {
        let cause = error.message().trim_end().replace(" field `", " key `");
        (error.span().unwrap_or_default().start, cause)
    });
    match document.and_then(|document| interpret(document, catalogue)) {
        Ok(policy) => Ok(Policy { path: Some(path.to_owned()), ..policy }),
        Err((at, cause)) => {
            let line = text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1;
            Err(format!("{}:{line}: {cause}", path.display()))
        }
    }
}

fn at<T>(place: &Spanned<T>) -> impl Fn(String) -> Mistake {
    let start = place.span().start;
    move |cause| (start, cause)
}

fn interpret(document: Document, catalogue: &Catalogue) -> Result<Policy, Mistake> {
    let named = |name: &Name| catalogue.named(name.get_ref()).map_err(at(name));
    let full_names = |names: &[Name]| -> Result<Vec<String>, Mistake> {
        let rules = names.iter().map(named).collect::<Result<Vec<_>, _>>()?;
        Ok(rules.into_iter().flatten().map(|entry| entry.rule.clone()).collect())
    };
    let all = || catalogue.rules().map(|entry| entry.rule.clone());

    let mut policy = Policy::default();
    if let Some(name) = &document.fail_on {
        let severity = severity(name.get_ref()).ok().filter(|&severity| severity > Severity::Note);
        policy.fail_on = Some(severity.ok_or_else(|| at(name)(r#"fail_on is "error" or "warning""#.to_owned()))?);
    }
    if let Some(select) = &document.select {
        let selected = full_names(select.get_ref())?;
        policy.ignored.extend(all().filter(|rule| !selected.contains(rule)));
    }
    policy.ignored.extend(full_names(&document.ignore)?);
    if all().all(|rule| policy.ignored.contains(&rule)) {
        let place = document.ignore.first().map(Spanned::span).or(document.select.map(|select| select.span()));
        return Err((place.unwrap_or_default().start, "this leaves no rule to run; select at least one".to_owned()));
    }
    for name in &document.require {
        policy.require(name.get_ref(), catalogue).map_err(at(name))?;
    }

    let tables = document.rules.iter().map(|(name, table)| Ok((named(name)?, table)));
    let mut tables = tables.collect::<Result<Vec<_>, Mistake>>()?;
    // A rule's own table overrides its plugin's.
    tables.sort_by_key(|(rules, _)| std::cmp::Reverse(rules.len()));
    for (rules, table) in tables {
        for (key, value) in table {
            match key.get_ref().as_str() {
                "severity" => set_severity(&mut policy, &rules, value),
                option => set_option(&mut policy, &rules, option, value),
            }
            .map_err(at(key))?;
        }
    }

    for Allow { rule, tensors, files, reason } in document.allow {
        if reason.get_ref().trim().is_empty() {
            return Err(at(&reason)("give a reason, so that a reader can tell when it no longer holds".to_owned()));
        }
        policy.allowances.push(Allowance {
            rules: full_names(&[rule])?,
            tensors: patterns(tensors)?,
            files: patterns(files)?,
            reason: reason.into_inner(),
        });
    }
    Ok(policy)
}

fn patterns(given: Option<Spanned<Vec<String>>>) -> Result<Vec<WildMatch>, Mistake> {
    match given {
        Some(given) if given.get_ref().is_empty() => {
            Err(at(&given)("an empty list matches nothing; give a pattern, or leave the key out for all".to_owned()))
        }
        _ => Ok(given.iter().flat_map(Spanned::get_ref).map(|pattern| WildMatch::new(pattern)).collect()),
    }
}

fn severity(name: &str) -> Result<Severity, String> {
    Severity::ALL.iter().copied().find(|severity| severity.name() == name).ok_or_else(|| {
        format!(r#"{name:?} is no severity; use "error", "warning" or "note", or list the rule under ignore"#)
    })
}

/// One name leaves notes alone, since a healthy checkpoint has them. A table says what becomes of each severity.
fn set_severity(policy: &mut Policy, rules: &[&RuleEntry], value: &toml::Value) -> Result<(), String> {
    let target = |value: &toml::Value| severity(value.as_str().unwrap_or(value.type_str()));
    let changes = match value.as_table() {
        Some(table) => {
            table.iter().map(|(from, to)| Ok((severity(from)?, target(to)?))).collect::<Result<_, String>>()?
        }
        None => vec![(Severity::Warning, target(value)?), (Severity::Error, target(value)?)],
    };
    for entry in rules {
        policy.severities.extend(changes.iter().map(|&(from, to)| ((entry.rule.clone(), from), to)));
    }
    Ok(())
}

fn set_option(policy: &mut Policy, rules: &[&RuleEntry], name: &str, value: &toml::Value) -> Result<(), String> {
    let options = || rules.iter().flat_map(|entry| entry.options.iter().map(move |option| (entry, option)));
    let owners: Vec<_> = options().filter(|(_, option)| option.name == name).collect();
    let (entry, option) = match owners[..] {
        [only] => only,
        [] => {
            let known = ["severity"].into_iter().chain(options().map(|(_, option)| option.name.as_str()));
            return Err(format!("unknown key `{name}`; this table takes {}", list(known, usize::MAX)));
        }
        _ => {
            let owners = list(owners.iter().map(|(entry, _)| &entry.rule), usize::MAX);
            return Err(format!("`{name}` is an option of {owners}; set it in the table of one rule"));
        }
    };
    let value = option.info.accept(&plain(value)).ok_or_else(|| {
        format!("{name} takes {}; `audit explain {}` shows its default", kind(&option.default.0), entry.rule)
    })?;
    policy.options.insert((entry.rule.clone(), name.to_owned()), value);
    Ok(())
}

fn plain(value: &toml::Value) -> Value {
    match value {
        toml::Value::Boolean(flag) => Value::Bool(*flag),
        toml::Value::Integer(integer) => Value::Int(*integer),
        toml::Value::Float(number) => Value::Float(*number),
        toml::Value::String(text) => Value::Text(text.clone()),
        toml::Value::Array(items) => Value::List(items.iter().map(plain).collect()),
        toml::Value::Datetime(_) | toml::Value::Table(_) => Value::Null,
    }
}

fn kind(default: &Value) -> &'static str {
    match default {
        Value::Bool(_) => "true or false",
        Value::Float(_) => "a number",
        Value::List(_) => "a list",
        _ => "a string",
    }
}
