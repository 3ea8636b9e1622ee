//! What transformers would build from a `config.json`.

mod expand;
mod renames;
mod table;
mod term;

use ckpt_audit_sdk::Value;
use fancy_regex::Regex;

pub(crate) use expand::{Expected, Layout};
pub(crate) use renames::{Conversion, Renamed, Renamer};

use renames::Rule;
use table::{Class, Nested, Node, family};
use term::{Scope, section};

/// Deeper than any model nests others.
const MOST_DEPTH: usize = 4;

/// One of transformers' classes under one config.
pub(crate) struct Blueprint<'a> {
    pub name: &'static str,
    class: &'static Class,
    scope: Scope<'a>,
}

/// The modules that PEFT adapts in this family when it is told no others.
pub fn default_lora_targets(config: &Value) -> &'static [String] {
    config.get("model_type").as_str().and_then(family).map_or(&[], |family| &family.lora_targets)
}

impl<'a> Blueprint<'a> {
    /// Every class of the config's family.
    pub fn all(config: &'a Value) -> Vec<Self> {
        let Some(family) = config.get("model_type").as_str().and_then(family) else { return Vec::new() };
        let scope = Scope { family, config, path: String::new(), is_sparse: false };
        family.classes.iter().map(|(name, class)| Self { name, class, scope: scope.clone() }).collect()
    }

    /// The class that the config names, if that is one of transformers' own.
    pub fn named_by(config: &'a Value) -> Option<Self> {
        let name = config.get("architectures").items().first()?.as_str()?;
        Self::all(config).into_iter().find(|blueprint| blueprint.name == name)
    }

    /// The class that an auto class, such as `AutoModelForCausalLM`, takes for the config.
    pub fn auto(config: &'a Value, auto_class: &str) -> Option<Self> {
        Self::all(config).into_iter().find(|blueprint| blueprint.is_for(auto_class))
    }

    pub fn is_for(&self, auto_class: &str) -> bool {
        self.scope.family.auto.get(auto_class).is_some_and(|name| name == self.name)
    }

    /// Whether it is a model with no head, whose names lack the prefix that it has under one.
    pub fn is_bare(&self) -> bool {
        self.class.blocks.iter().all(|&block| block > 0) && self.is_for("AutoModel")
    }

    /// The prefix that loading adds to a key, or takes from it, if that makes it fit.
    pub fn base_prefix(&self) -> String {
        if self.class.base.is_empty() { String::new() } else { format!("{}.", self.class.base) }
    }

    /// The rules by which it renames saved keys, those of its nested models included.
    pub fn rules(&self) -> Vec<Rule> {
        let mut lists = Vec::new();
        self.collect_rules("", 0, &mut lists);
        lists.extend(family("legacy").into_iter().flat_map(|legacy| &legacy.rules).map(|rules| (String::new(), rules)));
        let base = self.base_prefix();
        let scopes = |module: &str| match module.strip_prefix(&base).unwrap_or(module) {
            _ if module.is_empty() => vec![String::new()],
            inner => vec![format!("{base}{inner}"), inner.to_owned()],
        };
        let rules = lists.iter().flat_map(|(module, rules)| rules.iter().map(move |rule| (module, rule)));
        rules.filter_map(|(module, rule)| Rule::new(rule, scopes(module))).collect()
    }

    fn collect_rules(&self, prefix: &str, depth: usize, lists: &mut Vec<(String, &'static table::Rules)>) {
        for (module, place) in &self.class.renames {
            let (module, rules) = (dotted(prefix, module), &self.scope.family.rules[*place]);
            if !lists.iter().any(|(outer, same)| module.starts_with(outer) && *same == rules) {
                lists.push((module, rules));
            }
        }
        let mut nodes: Vec<_> = self.blocks().rev().map(|(base, nodes)| (format!("{prefix}{base}"), nodes)).collect();
        while let Some((prefix, siblings)) = nodes.pop() {
            for node in siblings {
                match node {
                    Node::Module(name, children) => nodes.push((dotted(&prefix, name), children)),
                    Node::Part(name, facts) => {
                        if let Some(inner) = facts.model.as_ref().and_then(|nested| self.nested(nested, depth)) {
                            inner.collect_rules(&dotted(&prefix, name), depth + 1, lists);
                        }
                    }
                    Node::List(..) => {}
                }
            }
        }
    }

    /// Its top modules, each after the prefix that it has.
    fn blocks(&self) -> impl DoubleEndedIterator<Item = (String, &'static [Node])> {
        self.class.blocks.iter().map(|&block| {
            let prefix = if block < 0 { self.base_prefix() } else { String::new() };
            (prefix, &self.scope.family.blocks[block.unsigned_abs() as usize - 1][..])
        })
    }

    fn nested(&self, Nested(path, auto_class, usual_type, _): &Nested, depth: usize) -> Option<Self> {
        let start = (self.scope.config, true);
        let (config, is_own) = path.split('.').fold(start, |(config, _), name| section(config, name));
        let stated = config.get("model_type").as_str().filter(|_| is_own);
        // Some outer configs make a section of their own type whatever it says, and older ones say the outer type.
        let stated = stated.filter(|&stated| Some(stated) != self.scope.config.get("model_type").as_str());
        let family = family(stated.unwrap_or(usual_type))?;
        if depth >= MOST_DEPTH || config.is_null() || is_own && config.has("auto_map") {
            return None;
        }
        let (name, class) = family.classes.get_key_value(family.auto.get(auto_class)?)?;
        let path = if is_own { format!("{}{path}.", self.scope.path) } else { self.scope.path.clone() };
        Some(Self { name, class, scope: Scope { family, config, path, is_sparse: stated.is_some() } })
    }

    /// The names that loading does not miss.
    fn may_lack(&self) -> Vec<Regex> {
        self.class.may_lack.iter().filter_map(|pattern| Regex::new(pattern).ok()).collect()
    }
}

fn dotted(prefix: &str, name: &str) -> String {
    if name.is_empty() { prefix.to_owned() } else { format!("{prefix}{name}.") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_parses_and_every_pattern_compiles() {
        for model_type in table::model_types() {
            let family = family(model_type).unwrap();
            for rule in family.rules.iter().flatten() {
                assert!(Rule::new(rule, Vec::new()).is_some(), "{model_type}: {rule:?}");
            }
            let config = Value::map([("model_type", model_type.into())]);
            for blueprint in Blueprint::all(&config) {
                assert_eq!(blueprint.may_lack().len(), blueprint.class.may_lack.len(), "{}", blueprint.name);
                assert!(blueprint.layout(&|_| 1).is_some(), "{}", blueprint.name);
            }
        }
    }
}
