//! The lists of keys beside this file.
//!
//! A list is words, and `#` starts a comment. A word names a key by its last parts, so `enabled` is in any section and
//! `fp8.enabled` in one. `*` at either end stands for anything. What follows the name says when the key has an effect:
//!
//! | Word | Has an effect |
//! |---|---|
//! | `packing` | unless it is off: false, 0, none or empty |
//! | `loss_type=nll,sigmoid` | unless it is unset or one of these, among which may be `off` |
//! | `stage!rm,ppo` | when it is one of these |

use std::collections::HashMap;

use ckpt_audit_sdk::{Setting, Value};

const UNSET: [&str; 5] = ["", "none", "null", "~", "{}"];
const OFF: [&str; 5] = ["false", "no", "off", "0", "disabled"];

#[derive(Clone, Copy)]
enum When {
    On,
    Unless(&'static str),
    Only(&'static str),
}

#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    when: When,
}

pub struct Table {
    exact: HashMap<&'static str, Row>,
    patterns: Vec<Row>,
}

impl Table {
    pub fn new(text: &'static str) -> Self {
        let words = text.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
        let rows = words.map(|word| match (word.split_once('='), word.split_once('!')) {
            (Some((name, values)), _) => Row { name, when: When::Unless(values) },
            (_, Some((name, values))) => Row { name, when: When::Only(values) },
            _ => Row { name: word, when: When::On },
        });
        let (patterns, exact): (Vec<_>, Vec<_>) = rows.partition(|row| row.name.contains('*'));
        Self { exact: exact.into_iter().map(|row| (row.name, row)).collect(), patterns }
    }

    /// The row for a dotted key. A longer name is preferred, and a whole one to a pattern.
    pub fn find(&self, key: &str) -> Option<Row> {
        let endings = || [key].into_iter().chain(key.match_indices('.').map(|(at, _)| &key[at + 1..]));
        let by_pattern = || self.patterns.iter().find(|row| endings().any(|ending| fits(row.name, ending)));
        endings().find_map(|ending| self.exact.get(ending)).or_else(by_pattern).copied()
    }
}

impl Row {
    pub fn has_effect(self, entry: &Setting) -> bool {
        let words = words_of(&entry.value);
        let is_among = |values: &str, word: &str| {
            values.split(',').any(|value| is_same(value, word) || value == "off" && is_off(word))
        };
        let mut words = words.iter().filter(|word| !UNSET.contains(&word.as_str()));
        match self.when {
            When::On if !entry.value.items().is_empty() => words.next().is_some(),
            When::On => words.any(|word| !is_off(word)),
            When::Unless(values) => words.any(|word| !is_among(values, word)),
            When::Only(values) => words.any(|word| is_among(values, word)),
        }
    }
}

fn words_of(value: &Value) -> Vec<String> {
    match value {
        Value::List(items) => items.iter().flat_map(words_of).collect(),
        Value::Map(entries) => entries.iter().map(|(key, _)| key.clone()).collect(),
        _ => vec![value.to_string().trim_matches([' ', '[', ']', '"', '\'']).to_lowercase()],
    }
}

fn is_off(word: &str) -> bool {
    OFF.iter().any(|off| is_same(off, word))
}

fn is_same(listed: &str, word: &str) -> bool {
    fits(listed, word) || listed.parse::<f64>().is_ok_and(|number| word.parse() == Ok(number))
}

fn fits(pattern: &str, text: &str) -> bool {
    let core = pattern.trim_matches('*');
    match (pattern.starts_with('*'), pattern.ends_with('*')) {
        (true, true) => text.contains(core),
        (true, false) => text.ends_with(core),
        (false, true) => text.starts_with(core),
        (false, false) => text == core,
    }
}
