//! The ways in which PEFT's config names modules.

use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::Value;
use fancy_regex::Regex;

use crate::names::tails;

/// `target_modules` and its like: the ends of names, or one expression for a whole name.
#[derive(Clone, Debug, Default)]
pub struct Targets {
    ends: HashSet<String>,
    expressions: Vec<Regex>,
    pub is_all_linear: bool,
    /// Whether an expression is beyond this reader, so that nothing can be said of what they name.
    pub is_unclear: bool,
}

impl Targets {
    /// As `adapter_config.json` has them: a list of ends, or an expression.
    pub fn saved(value: &Value) -> Self {
        let mut targets = Self { ends: value.items().iter().map(Value::to_string).collect(), ..Self::default() };
        match value.as_str() {
            Some(text) if text.eq_ignore_ascii_case("all-linear") => targets.is_all_linear = true,
            Some(expression) => targets.add_expression(expression),
            None => {}
        }
        targets
    }

    /// As a recipe has them: one list, whichever they are.
    pub fn planned<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut targets = Self::default();
        for name in names {
            match name {
                "all-linear" | "all" => targets.is_all_linear = true,
                // Frameworks have more such words, and a variable may hold anything.
                _ if name.starts_with("all-") || name.starts_with('$') => targets.is_unclear = true,
                _ if name.contains(['*', '(', '[', '\\', '|']) => targets.add_expression(name),
                _ => _ = targets.ends.insert(name.to_owned()),
            }
        }
        targets
    }

    fn add_expression(&mut self, expression: &str) {
        match Regex::new(&format!("^(?:{expression})$")) {
            Ok(regex) => self.expressions.push(regex),
            Err(_) => self.is_unclear = true,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty() && self.expressions.is_empty() && !self.is_all_linear && !self.is_unclear
    }

    /// Whether a name in the list ends the module's.
    pub fn lists(&self, module: &str) -> bool {
        tails(module).any(|tail| self.ends.contains(tail))
    }

    /// Whether the list has the module's whole name.
    pub(crate) fn spells_out(&self, module: &str) -> bool {
        self.ends.contains(module)
    }

    /// Whether the list or an expression names the module. `all-linear` is for the caller, who knows what is linear.
    pub fn names(&self, module: &str) -> bool {
        self.lists(module) || self.expressions.iter().any(|regex| regex.is_match(module).unwrap_or(false))
    }
}

/// `rank_pattern` and `alpha_pattern`: the first expression that matches the end of a module's name decides.
#[derive(Clone, Debug, Default)]
pub(crate) struct Patterns {
    /// Those that are plain names, as there is often one for each module. Each has its place and its value.
    names: HashMap<String, (usize, f64)>,
    expressions: Vec<(usize, Regex, f64)>,
    /// The first that is no expression with a number.
    pub invalid: Option<String>,
}

impl Patterns {
    pub fn new(config: &Value) -> Self {
        let mut patterns = Self::default();
        for (place, (pattern, value)) in config.entries().iter().enumerate() {
            let name = pattern.strip_suffix('$').unwrap_or(pattern).replace(r"\.", ".");
            let is_plain = name.trim_start_matches('^').chars().all(|it| it.is_alphanumeric() || "_.".contains(it));
            let expression = || Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok();
            match value.as_f64() {
                Some(value) if is_plain => _ = patterns.names.entry(name).or_insert((place, value)),
                Some(value) if let Some(regex) = expression() => patterns.expressions.push((place, regex, value)),
                _ => _ = patterns.invalid.get_or_insert_with(|| format!("{pattern}: {value}")),
            }
        }
        patterns
    }

    pub fn get(&self, module: &str) -> Option<f64> {
        let anchored = format!("^{module}");
        let named =
            tails(module).chain([anchored.as_str()]).filter_map(|tail| self.names.get(tail)).min_by_key(|it| it.0);
        let mut earlier = self.expressions.iter().take_while(|(place, ..)| named.is_none_or(|named| *place < named.0));
        let matched = earlier.find(|(_, regex, _)| regex.is_match(module).unwrap_or(false));
        matched.map(|(.., value)| *value).or(named.map(|(_, value)| *value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_pattern_decides_whether_it_is_a_name_or_an_expression() {
        let entries = [("^q", 1), (r"layers\.1\.q", 2), (r"layers\.\d+\.q", 3), ("q", 4), ("layers.2.q", 5)];
        let patterns = Patterns::new(&Value::map(entries.map(|(pattern, value)| (pattern, value.into()))));
        let found = ["q", "m.layers.1.q", "m.layers.2.q", "m.q", "m.xq"].map(|module| patterns.get(module));
        assert_eq!(found, [Some(1.0), Some(2.0), Some(3.0), Some(4.0), None]);
    }
}
