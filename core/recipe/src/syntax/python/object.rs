//! What is known of a Python value.

use std::rc::Rc;

use ckpt_audit_sdk::Value;

use crate::syntax::branches::Blur;
use crate::syntax::{COMPUTED, MAX_COPIED, MAX_DEPTH, Mistake, Node, too_large};

pub(super) const CLASS: &str = "__class__";
pub(super) const DTYPE: &str = "torch_dtype";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Kind {
    /// Only running the file would give it. It may still have entries: a function's arguments, or attributes set since.
    #[default]
    Computed,
    Plain,
    List,
    Dict,
    /// A class that the file defines, with its attributes.
    Class,
    Instance,
    /// What `from_pretrained` gives, or what is named and cast as a model is.
    Model,
    /// What has been cast or made of a model, and is not known to be one.
    Derived,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Object {
    pub line: usize,
    pub kind: Kind,
    pub value: Value,
    /// The same in every copy of one instance or model. 0 for anything else.
    pub identity: usize,
    /// A list's have no keys.
    entries: Rc<Vec<(String, Object)>>,
    size: usize,
    depth: usize,
}

impl Object {
    pub fn computed(line: usize) -> Self {
        Self { line, ..Self::default() }
    }

    pub fn plain(line: usize, value: impl Into<Value>) -> Self {
        let value = value.into();
        Self { line, kind: Kind::Plain, size: value.as_str().map_or(0, str::len), value, ..Self::default() }
    }

    pub fn known(line: usize, value: Option<impl Into<Value>>) -> Self {
        value.map_or(Self::computed(line), |value| Self::plain(line, value))
    }

    pub fn list(line: usize, items: impl IntoIterator<Item = Self>) -> Self {
        Self { line, kind: Kind::List, ..Self::default() }
            .with(items.into_iter().map(|it| (String::new(), it)).collect())
    }

    pub fn empty(line: usize, kind: Kind) -> Self {
        Self { line, kind, ..Self::default() }
    }

    /// With these entries in place of its own.
    pub fn with(self, entries: Vec<(String, Self)>) -> Self {
        let size = entries.iter().fold(0usize, |size, (key, it)| size.saturating_add(key.len() + it.size + 16));
        let depth = entries.iter().map(|(_, it)| it.depth + 1).max().unwrap_or_default();
        Self { entries: Rc::new(entries), size, depth, ..self }
    }

    /// With these entries beside its own, or in place of those with the same keys.
    pub fn updated(self, new: impl IntoIterator<Item = (String, Self)>) -> Self {
        let mut entries: Vec<_> = self.entries.iter().cloned().chain(new).collect();
        let mut seen = std::collections::HashSet::new();
        entries.reverse();
        entries.retain(|(key, _)| seen.insert(key.clone()));
        entries.reverse();
        let kind = if matches!(self.kind, Kind::Plain | Kind::List) { Kind::Computed } else { self.kind };
        Self { kind, ..self }
            .with(entries.into_iter().filter(|(key, _)| kind != Kind::Computed || !key.is_empty()).collect())
    }

    /// With `value` at the end of `path`.
    pub fn set(self, path: &[String], value: Self) -> Self {
        let Some((key, rest)) = path.split_first() else { return value };
        let inner = self.get(key).cloned().unwrap_or(Self::computed(value.line)).set(rest, value);
        match self.position(key).filter(|_| self.kind == Kind::List) {
            Some(at) => {
                let mut items = self.entries.to_vec();
                items[at].1 = inner;
                self.with(items)
            }
            None => self.updated([(key.clone(), inner)]),
        }
    }

    /// As `model.to(dtype)` leaves it.
    pub fn cast(self, dtype: Self, kind: Kind) -> Self {
        let others = self.entries.iter().filter(|(key, _)| key != "dtype").cloned().collect();
        Self { kind, ..self.with(others).updated([(DTYPE.to_owned(), dtype)]) }
    }

    pub fn at(self, line: usize) -> Self {
        Self { line, ..self }
    }

    pub fn entries(&self) -> &[(String, Self)] {
        &self.entries
    }

    pub fn items(&self) -> Option<Vec<Self>> {
        (self.kind == Kind::List).then(|| self.entries.iter().map(|(_, item)| item.clone()).collect())
    }

    fn position(&self, key: &str) -> Option<usize> {
        match key.parse::<isize>() {
            Ok(index) if self.kind == Kind::List => {
                let at = if index < 0 { self.entries.len().checked_add_signed(index)? } else { index as usize };
                (at < self.entries.len()).then_some(at)
            }
            _ => self.entries.iter().rposition(|(known, _)| known == key),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.position(key).map(|at| &self.entries[at].1)
    }

    /// The last part of its class's name.
    pub fn class(&self) -> Option<&str> {
        self.get(CLASS)?.value.as_str()?.rsplit('.').next()
    }

    pub fn is_section(&self) -> bool {
        !matches!(self.kind, Kind::List | Kind::Derived) && (self.kind == Kind::Model || !self.entries.is_empty())
    }

    /// Whether nothing at all is known of it.
    pub fn is_unknown(&self) -> bool {
        self.kind == Kind::Derived || self.kind == Kind::Computed && self.entries.is_empty()
    }

    pub fn truth(&self) -> Option<bool> {
        match (self.kind, &self.value) {
            (Kind::Computed | Kind::Derived, _) => None,
            (Kind::Plain, Value::Bool(flag)) => Some(*flag),
            (Kind::Plain, Value::Text(text)) => Some(!text.is_empty()),
            (Kind::Plain, value) => Some(value.as_f64().is_some_and(|number| number != 0.0)),
            (Kind::List | Kind::Dict, _) => Some(!self.entries.is_empty()),
            _ => Some(true),
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn checked(self) -> Result<Self, Mistake> {
        if self.size > MAX_COPIED || self.depth > MAX_DEPTH { Err(too_large(self.line)) } else { Ok(self) }
    }

    /// With the same keys, and no value known.
    fn unresolved(&self) -> Self {
        let entries = self.entries.iter().filter(|_| self.is_section()).map(|(key, it)| (key.clone(), it.unresolved()));
        Self::computed(self.line).with(entries.collect())
    }

    pub fn to_node(&self) -> Node {
        let entries = self.entries.iter().filter(|(key, _)| !key.starts_with('$'));
        match self.kind {
            Kind::Plain => Node::leaf(self.line, self.value.clone()),
            Kind::List => Node::list(self.line, entries.map(|(_, item)| item.to_node())),
            Kind::Derived => Node::leaf(self.line, COMPUTED),
            Kind::Computed | Kind::Model if entries.clone().next().is_none() => Node::leaf(self.line, COMPUTED),
            _ => Node::section(self.line, entries.map(|(key, it)| (key.clone(), it.to_node())).collect()),
        }
    }
}

impl Blur for Object {
    fn blur(&self, other: &Self) -> Self {
        if self == other || self.kind == Kind::Plain && other.kind == Kind::Plain && self.value == other.value {
            return self.clone();
        }
        if !self.is_section() || !other.is_section() {
            return Self::computed(self.line);
        }
        let blurred = |(key, it): &(String, Self)| {
            let both = self.get(key).zip(other.get(key));
            (key.clone(), both.map_or_else(|| it.unresolved(), |(ours, theirs)| ours.blur(theirs)))
        };
        self.clone().updated(other.entries.iter().chain(self.entries.iter()).map(blurred))
    }
}
