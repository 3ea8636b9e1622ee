//! Pickles as data. A call in the stream is recorded as an [`Instance`] and never made.

mod budget;
mod globals;
mod input;
mod machine;
mod objects;

use std::sync::Arc;

pub(crate) use budget::Budget;
pub(crate) use globals::observe_globals;
pub(crate) use input::Input;
pub(crate) use machine::parse;
use objects::Objects;

use crate::Blob;

/// An object's place in its [`Pickle`].
pub(crate) type Id = u32;

#[derive(Debug)]
pub(crate) enum Object {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Box<str>),
    Bytes(Arc<[u8]>),
    /// Bytes that were left in the file.
    OnDisk(Box<Blob>),
    /// A list, tuple or set.
    List(Vec<Id>),
    Dict(Vec<(Id, Id)>),
    /// An import, as `module.name`.
    Global(Box<str>),
    /// A reference to something outside the stream.
    Persistent(Id),
    Instance(Box<Instance>),
}

/// The result of a call that was not made, with all that the stream went on to do to it.
#[derive(Debug, Default)]
pub(crate) struct Instance {
    pub callee: Id,
    pub args: Id,
    pub keywords: Option<Id>,
    pub state: Option<Id>,
    pub items: Vec<Id>,
    pub entries: Vec<(Id, Id)>,
}

#[derive(Debug, Default)]
pub(crate) struct Pickle {
    pub objects: Objects,
    pub root: Id,
}

impl Pickle {
    pub fn get(&self, id: Id) -> &Object {
        &self.objects[id]
    }

    pub fn list(&self, id: Id) -> &[Id] {
        if let Object::List(items) = self.get(id) { items } else { &[] }
    }

    /// A string; Python 2 wrote them as bytes.
    pub fn text(&self, id: Id) -> Option<&str> {
        match self.get(id) {
            Object::Text(text) => Some(text),
            Object::Bytes(bytes) if bytes.len() as u64 <= machine::LONGEST_HELD => std::str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        match self.get(id) {
            Object::Global(name) => Some(name),
            // The legacy format wraps a module's class with its source code.
            Object::Persistent(reference) => match self.get(*self.list(*reference).get(1)?) {
                Object::Global(name) => Some(name),
                _ => None,
            },
            _ => None,
        }
    }

    /// An attribute of an object that has a few, whose state is a dict, or `(None, dict)` if it has slots.
    pub fn field(&self, of: Id, name: &str) -> Option<Id> {
        const MOST_FIELDS: usize = 32;
        let state = self.instance(of)?.state?;
        let Object::Dict(fields) = self.get(self.list(state).last().copied().unwrap_or(state)) else { return None };
        fields.iter().take(MOST_FIELDS).find(|&&(key, _)| self.text(key) == Some(name)).map(|&(_, value)| value)
    }

    pub fn instance(&self, id: Id) -> Option<&Instance> {
        if let Object::Instance(instance) = self.get(id) { Some(instance) } else { None }
    }

    /// The name and arguments of a call to a global.
    pub fn call(&self, id: Id) -> Option<(&str, &[Id])> {
        let instance = self.instance(id)?;
        Some((self.global(instance.callee)?, self.list(instance.args)))
    }

    pub fn size(&self, id: Id) -> Option<u64> {
        if let Object::Int(value) = self.get(id) { (*value).try_into().ok() } else { None }
    }

    /// A tuple of sizes, or a `torch.Size`.
    pub fn sizes(&self, id: Id) -> Option<Vec<u64>> {
        let id = if let Some(("torch.Size", [inner])) = self.call(id) { *inner } else { id };
        let Object::List(items) = self.get(id) else { return None };
        (items.len() <= crate::limits::DIMENSIONS).then(|| items.iter().map(|&item| self.size(item)).collect())?
    }

    /// Bytes, which protocol 2 spells as a call on a Latin-1 string.
    fn bytes(&self, id: Id) -> Option<Arc<[u8]>> {
        match (self.get(id), self.call(id)) {
            (Object::Bytes(bytes), _) => Some(bytes.clone()),
            (_, Some(("_codecs.encode", [text, _]))) => {
                self.text(*text)?.chars().map(|c| u8::try_from(c).ok()).collect()
            }
            (_, Some(("builtins.bytes", []))) => Some(Arc::default()),
            _ => None,
        }
    }

    /// A few bytes, at a small cost however many there turn out to be.
    pub fn few_bytes(&self, id: Id) -> Option<Arc<[u8]>> {
        let is_long = matches!(self.call(id), Some((_, [text, _])) if self.text(*text).is_some_and(|t| t.len() > 64));
        if is_long { None } else { self.bytes(id) }
    }

    /// Bytes of any length, wherever they are.
    pub fn blob(&self, id: Id) -> Option<Blob> {
        let spelled = if let Some(("_codecs.encode", [text, _])) = self.call(id) { *text } else { id };
        match self.get(spelled) {
            Object::OnDisk(blob) => Some(Blob::clone(blob)),
            _ => self.bytes(id).map(Blob::memory),
        }
    }

    /// A dict's entries, or those of an instance of a dict's subclass.
    pub fn entries(&self, id: Id) -> Vec<(Id, Id)> {
        match self.get(id) {
            Object::Dict(entries) => entries.clone(),
            Object::Instance(instance) => {
                // Python 2 passes an OrderedDict its items as a list of pairs.
                let given = if let Some(("collections.OrderedDict", [pairs])) = self.call(id) {
                    self.list(*pairs)
                } else {
                    &[]
                };
                let pairs = given.iter().filter_map(|&pair| <[Id; 2]>::try_from(self.list(pair)).ok());
                pairs.map(Into::into).chain(instance.entries.iter().copied()).collect()
            }
            _ => Vec::new(),
        }
    }
}
