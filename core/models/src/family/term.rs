//! Evaluates the table's terms over a `config.json`. `None` is a value that the config does not settle.

use ckpt_audit_sdk::Value;
use serde_json::Value as Json;

use super::table::{Family, TermId};

const TIE: &str = "tie_word_embeddings";

/// A config, or one section of it, with the family that it describes.
#[derive(Clone)]
pub(super) struct Scope<'a> {
    pub family: &'static Family,
    pub config: &'a Value,
    /// The sections that lead to it, each with its dot.
    pub path: String,
    /// Whether it is a section that was saved without the keys that have their default.
    pub is_sparse: bool,
}

/// Sizes are whole numbers far below 2^53, so one kind of number serves.
#[derive(Clone, Copy, PartialEq)]
enum Item<'a> {
    Null,
    Number(f64),
    Text(&'a str),
    Tree(&'a Value),
}

impl<'a> From<&'a Value> for Item<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => (*flag).into(),
            Value::Text(text) => Self::Text(text),
            _ => value.as_f64().map_or(Self::Tree(value), Self::Number),
        }
    }
}

impl From<bool> for Item<'_> {
    fn from(truth: bool) -> Self {
        Self::Number(u8::from(truth).into())
    }
}

impl Item<'_> {
    fn number(self) -> Option<f64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    fn is_true(self) -> bool {
        match self {
            Self::Null => false,
            Self::Number(number) => number != 0.0,
            Self::Text(text) => !text.is_empty(),
            Self::Tree(tree) => tree.items().len() + tree.entries().len() > 0,
        }
    }
}

/// The section under `name`. Older configs of vision-language models have the text model's keys at the top.
pub(super) fn section<'a>(config: &'a Value, name: &str) -> (&'a Value, bool) {
    match config.get(name) {
        inner @ Value::Map(_) => (inner, true),
        _ if name == "text_config" => (config, false),
        _ => (&Value::Null, false),
    }
}

impl<'a> Scope<'a> {
    pub fn holds(&self, condition: Option<TermId>, indices: &[u64]) -> Option<bool> {
        let Some(term) = condition else { return Some(true) };
        Some(self.evaluate(&self.family.terms[term], indices, true)?.is_true())
    }

    /// An old config may spell a size another way, so one that is absent is not taken to have its default.
    pub fn size(&self, term: TermId, indices: &[u64]) -> Option<u64> {
        let size = self.evaluate(&self.family.terms[term], indices, false)?.number()?;
        (size.fract() == 0.0 && size < 1e15).then_some(size.max(0.0) as u64)
    }

    /// Whether a condition that is not known is at least the same wherever it stands.
    pub fn is_nameable(&self, term: TermId) -> bool {
        fn has_null(term: &Json) -> bool {
            term.is_null() || term.as_array().is_some_and(|operands| operands.iter().any(has_null))
        }
        !has_null(&self.family.terms[term])
    }

    /// The keys that a term reads, with their values: `num_attention_heads = 4, head_dim = 8`.
    pub fn cite(&self, term: TermId) -> String {
        fn collect<'t>(term: &'t Json, keys: &mut Vec<&'t str>) {
            match term {
                Json::String(key) if !key.starts_with('#') && !keys.contains(&key.as_str()) => keys.push(key),
                Json::Array(all) if all[0] != "text" => all[1..].iter().for_each(|operand| collect(operand, keys)),
                _ => {}
            }
        }
        let mut keys = Vec::new();
        collect(&self.family.terms[term], &mut keys);
        let cite = |key: &str| {
            let (sections, own) = key.split_at(key.rfind('.').map_or(0, |dot| dot + 1));
            let (name, value) = match self.stated(key) {
                Some((name, value)) => (name, value.to_string()),
                None if own == "num_labels" => (own, self.key(key, true)?.number()?.to_string()),
                None => (own, format!("{}, by default", self.family.defaults.get(key)?)),
            };
            Some(format!("{}{sections}{name} = {value}", self.path))
        };
        keys.into_iter().filter_map(cite).collect::<Vec<_>>().join(", ")
    }

    /// The section that holds a dotted key, whether the config has that section, and the key's last part.
    fn home<'k>(&self, key: &'k str) -> (&'a Value, bool, &'k str) {
        let (sections, own) = key.rsplit_once('.').unwrap_or(("", key));
        let start = (self.config, !self.config.is_null());
        let sections = sections.split_terminator('.');
        let (config, is_there) = sections.fold(start, |(config, _), name| section(config, name));
        (config, is_there, own)
    }

    fn stated<'k>(&self, key: &'k str) -> Option<(&'k str, &'a Value)> {
        let (config, _, own) = self.home(key);
        let aliases = self.family.aliases.get(key).into_iter().flatten().map(String::as_str);
        aliases.chain([own]).find(|name| config.has(name)).map(|name| (name, config.get(name)))
    }

    fn key(&self, key: &str, takes_default: bool) -> Option<Item<'a>> {
        let (config, is_there, own) = self.home(key);
        let stated = self.stated(key).map(|(_, value)| Item::from(value));
        match own {
            "num_labels" if config.has("id2label") => Some(Item::Number(config.get("id2label").entries().len() as f64)),
            "num_labels" if !config.has("_num_labels") => stated.or(is_there.then_some(Item::Number(2.0))),
            // Before transformers 5 it was the text model's section that decided.
            TIE if config.has("text_config") && stated != Some(true.into()) => {
                stated.filter(|_| config.get("text_config").get(TIE).as_bool() != Some(true))
            }
            _ if stated.is_some() => stated,
            _ if is_there
                && (takes_default
                    || self.is_sparse
                    || config.has("model_type") && !std::ptr::eq(config, self.config)) =>
            {
                constant(self.family.defaults.get(key)?).or(Some(Item::Null))
            }
            _ => None,
        }
    }

    fn evaluate(&self, term: &'static Json, indices: &[u64], takes_defaults: bool) -> Option<Item<'a>> {
        let (operator, operands) = match term {
            Json::String(name) => {
                return match name.strip_prefix('#') {
                    Some(depth) => Some(Item::Number(*indices.get(depth.parse::<usize>().ok()?)? as f64)),
                    None => self.key(name, takes_defaults),
                };
            }
            Json::Array(all) => (all.first()?.as_str()?, &all[1..]),
            _ => return constant(term),
        };
        let mut values = operands.iter().map(|operand| self.evaluate(operand, indices, takes_defaults));
        match operator {
            "?" => None,
            "text" => constant(operands.first()?),
            "and" | "or" => {
                let deciding = operator == "or";
                let truths: Vec<_> = values.map(|value| value.map(Item::is_true)).collect();
                let is_decided = truths.contains(&Some(deciding));
                (is_decided || !truths.contains(&None)).then(|| (is_decided == deciding).into())
            }
            _ => self.apply(operator, values.next()??, values.next().unwrap_or(Some(Item::Null))?),
        }
    }

    fn apply(&self, operator: &str, left: Item<'a>, right: Item<'a>) -> Option<Item<'a>> {
        use Item::*;
        // A word that the table has never met may be an old spelling of one that it has.
        let is_known = |word: &str| self.family.words.contains(word);
        Some(match (operator, left, right) {
            ("not", ..) => (!left.is_true()).into(),
            ("null", ..) => (left == Null).into(),
            ("len", Tree(list), _) => Number((list.items().len() + list.entries().len()) as f64),
            ("int", Number(number), _) => Number(number.trunc()),
            ("at", Tree(list), Number(at)) => {
                let at = if at < 0.0 { at + list.items().len() as f64 } else { at };
                list.items().get(at as usize)?.into()
            }
            ("at", Tree(map), Text(key)) if map.has(key) => map.get(key).into(),
            ("in", _, Tree(list @ Value::List(_))) => list.items().iter().any(|item| Item::from(item) == left).into(),
            ("in", Text(part), Text(whole)) => whole.contains(part).into(),
            ("==", Text(a), Text(b)) if is_known(a) && is_known(b) => (a == b).into(),
            (_, Number(a), Number(b)) => match operator {
                "==" => (a == b).into(),
                "<" => (a < b).into(),
                "<=" => (a <= b).into(),
                _ => Number(arithmetic(operator, a, b).filter(|number| number.is_finite())?),
            },
            _ => return None,
        })
    }
}

fn arithmetic(operator: &str, a: f64, b: f64) -> Option<f64> {
    Some(match operator {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "//" => (a / b).floor(),
        "%" => a - (a / b).floor() * b,
        "**" => a.powf(b),
        _ => return None,
    })
}

fn constant(json: &'static Json) -> Option<Item<'static>> {
    let text = json.as_str().map(Item::Text);
    text.or(json.as_f64().map(Item::Number)).or(json.as_bool().map(Item::from))
}
