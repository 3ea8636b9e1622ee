//! Walks an unpickled object, naming each tensor by its path and building the metadata tree.

use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::{Role, Value};

use super::modules::{is_module, is_scripted};
use super::numpy;
use super::storage::Blobs;
use super::tensors::Located;
use crate::pickle::{Budget, Id, Instance, Object, Pickle};
use crate::{Checkpoint, Fault, OpenFile, limits};

/// Charged for every node. Shared containers are copied, and the plugins get copies of the tree.
pub(super) const BYTES_PER_NODE: u64 = 192;

pub(super) type Entries = Vec<(String, Value)>;

/// Where a pickle's storages are.
#[derive(Clone, Copy)]
pub(super) struct Stores<'a> {
    pub file: &'a OpenFile,
    pub blobs: &'a Blobs,
    pub big_endian: bool,
}

pub(super) struct Builder<'a> {
    pub pickle: &'a Pickle,
    pub stores: Stores<'a>,
    pub budget: &'a mut Budget,
    pub checkpoint: &'a mut Checkpoint,
    pub path: String,
    /// The role of tensors below this point, where the structure says.
    pub role: Option<Role>,
    pub embedded: HashMap<Id, Located>,
    /// Containers being walked, and instances that have been.
    closed: Vec<bool>,
    depth: usize,
    first_problem: Option<Fault>,
}

/// Adds the pickle's tensors to `checkpoint`, with names under `prefix`, and gives its metadata tree.
pub(super) fn build(
    pickle: &Pickle,
    stores: Stores,
    prefix: &str,
    budget: &mut Budget,
    checkpoint: &mut Checkpoint,
) -> Result<Value, Fault> {
    let before = checkpoint.tensors.len();
    let mut builder = Builder {
        pickle,
        stores,
        budget,
        checkpoint,
        path: prefix.to_owned(),
        role: None,
        embedded: HashMap::new(),
        closed: vec![false; pickle.objects.len()],
        depth: 0,
        first_problem: None,
    };
    let tree = builder.value(pickle.root);
    if let Some(problem) = builder.first_problem {
        checkpoint.observe(problem);
    }
    tree.inspect_err(|_| checkpoint.tensors.truncate(before))
}

impl<'a> Builder<'a> {
    /// Notes a fault that spoils one tensor and leaves the rest readable.
    pub fn problem(&mut self, fault: Fault) {
        self.first_problem.get_or_insert(fault);
    }

    pub fn with_role<T>(&mut self, role: Role, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.role.replace(role);
        let built = build(self);
        self.role = outer;
        built
    }

    pub fn child(&mut self, key: &str, id: Id) -> Result<Value, Fault> {
        self.under(key, |this| this.value(id))
    }

    pub fn under(&mut self, key: &str, build: impl FnOnce(&mut Self) -> Result<Value, Fault>) -> Result<Value, Fault> {
        self.budget.charge(key.len() as u64)?;
        let length = self.path.len();
        self.path.extend([if length > 0 { "/" } else { "" }, key]);
        let value = build(self);
        self.path.truncate(length);
        value
    }

    pub fn value(&mut self, id: Id) -> Result<Value, Fault> {
        // Whoever walks the tree may copy any path, and real ones are short.
        self.budget.charge(BYTES_PER_NODE.max(self.path.len() as u64))?;
        let pickle = self.pickle;
        match pickle.get(id) {
            Object::None | Object::OnDisk(_) => Ok(Value::Null),
            Object::Bool(flag) => Ok(Value::Bool(*flag)),
            Object::Int(integer) => Ok(Value::Int(*integer)),
            Object::Float(number) => Ok(Value::Float(*number)),
            Object::Text(text) | Object::Global(text) => self.text(text),
            Object::Bytes(_) => pickle.text(id).map_or(Ok(Value::Null), |text| self.text(text)),
            Object::List(items) => self.enter(id, |this| this.list(items)),
            Object::Dict(entries) => self.enter(id, |this| this.entries(entries).map(Value::Map)),
            Object::Persistent(_) => Ok(self.tensor(id)?.unwrap_or_default()),
            Object::Instance(instance) => {
                let mut is_opaque = false;
                let value = self.enter(id, |this| match this.tensor(id)? {
                    Some(tensor) => Ok(tensor),
                    None => {
                        is_opaque = instance.state.is_some() && instance.entries.is_empty();
                        this.instance(id, instance)
                    }
                });
                // Objects that point at each other (a module, its parent, its trainer) have exponentially many paths.
                self.closed[id as usize] |= is_opaque;
                value
            }
        }
    }

    fn text(&mut self, text: &str) -> Result<Value, Fault> {
        self.budget.charge(text.len() as u64).map(|()| text.into())
    }

    /// Builds a container, unless it is inside itself.
    pub fn enter(&mut self, id: Id, build: impl FnOnce(&mut Self) -> Result<Value, Fault>) -> Result<Value, Fault> {
        if self.closed[id as usize] {
            return Ok(Value::Null);
        }
        if self.depth >= limits::NESTING {
            return Err(limits::exceeded("the nesting of its pickle", limits::NESTING));
        }
        (self.closed[id as usize], self.depth) = (true, self.depth + 1);
        let value = build(self);
        (self.closed[id as usize], self.depth) = (false, self.depth - 1);
        value
    }

    fn list(&mut self, items: &[Id]) -> Result<Value, Fault> {
        let values = items.iter().enumerate().map(|(index, &item)| self.child(&index.to_string(), item));
        values.collect::<Result<_, _>>().map(Value::List)
    }

    fn entries(&mut self, entries: &[(Id, Id)]) -> Result<Entries, Fault> {
        let mut built = Vec::with_capacity(entries.len());
        for (index, &(key, value)) in entries.iter().enumerate() {
            let key = self.key(key).unwrap_or_else(|| index.to_string());
            let value = self.child(&key, value)?;
            built.push((key, value));
        }
        Ok(built)
    }

    /// A key as text. One that has no short form, such as a tensor, is named by its place instead.
    fn key(&self, id: Id) -> Option<String> {
        let simple = |id| match self.pickle.get(id) {
            Object::None => Some("None".to_owned()),
            Object::Bool(flag) => Some(if *flag { "True" } else { "False" }.to_owned()),
            Object::Int(integer) => Some(integer.to_string()),
            Object::Float(number) => Some(format!("{number:?}")),
            _ => self.pickle.text(id).or(self.pickle.global(id)).map(str::to_owned),
        };
        simple(id).or_else(|| match self.pickle.list(id) {
            parts @ [_, ..] if parts.len() <= 8 => {
                Some(parts.iter().map(|&p| simple(p)).collect::<Option<Vec<_>>>()?.join(","))
            }
            _ => None,
        })
    }

    fn instance(&mut self, id: Id, instance: &'a Instance) -> Result<Value, Fault> {
        let pickle = self.pickle;
        let (class, args) = match pickle.call(id) {
            Some(("copyreg._reconstructor", [class, _base, contents])) => (
                pickle.global(*class),
                Some(std::slice::from_ref(contents)).filter(|_| !matches!(pickle.get(*contents), Object::None)),
            ),
            Some(("collections.OrderedDict" | "collections.defaultdict", _)) => (None, None),
            Some(("_codecs.encode", _)) => return Ok(Value::Null),
            call => (Some(call.map_or("?", |(class, _)| class)), Some(pickle.list(instance.args))),
        };
        let args = args.unwrap_or_default();
        let is_bare = instance.state.is_none() && instance.entries.is_empty() && instance.keywords.is_none();
        match (args, &instance.items[..]) {
            _ if let Some(scalar) = numpy::scalar(pickle, id) => return Ok(scalar),
            _ if let Some((items, is_one)) = numpy::objects(pickle, id) => {
                return if is_one { self.value(items[0]) } else { self.list(items) };
            }
            // An enum member, a set, a path or a torch.Size is its argument; a named tuple is its arguments.
            ([only], []) if is_bare => return self.value(*only),
            (items @ [_, ..], []) | ([], items @ [_, ..]) if is_bare => return self.list(items),
            _ => {}
        }

        let mut built: Entries =
            class.map(|class| self.text(class)).transpose()?.map(|c| ("__class__".to_owned(), c)).into_iter().collect();
        built.extend(self.entries(&pickle.entries(id))?);
        let attributes = self.attributes(instance)?;
        if is_module(&attributes) {
            self.module("", &attributes, &mut built)?;
        } else if is_scripted(class) {
            self.scripted("", &attributes, &mut built)?;
        } else {
            // An EasyDict holds each entry again as an attribute, and a state dict's `_metadata` only has versions.
            let taken: HashSet<String> = built.iter().map(|(key, _)| key.clone()).collect();
            for (name, value) in
                attributes.into_iter().filter(|(name, _)| !taken.contains(*name) && *name != "_metadata")
            {
                built.push((name.to_owned(), self.child(name, value)?));
            }
        }
        for (index, &item) in instance.items.iter().enumerate() {
            built.push((index.to_string(), self.child(&index.to_string(), item)?));
        }
        let given = [("__args__", Some(instance.args).filter(|_| !args.is_empty())), ("__kwargs__", instance.keywords)];
        for (name, value) in given.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            built.push((name.to_owned(), self.child(name, value)?));
        }
        Ok(Value::Map(built))
    }

    /// An instance's state by name. It is a dict, a dict and the slots, or whatever `__getstate__` chose.
    pub fn attributes(&mut self, instance: &Instance) -> Result<Vec<(&'a str, Id)>, Fault> {
        instance.state.map_or(Ok(Vec::new()), |state| self.named(state))
    }

    pub fn named(&mut self, state: Id) -> Result<Vec<(&'a str, Id)>, Fault> {
        let pickle = self.pickle;
        let parts = match pickle.list(state) {
            [dict, slots] => vec![*dict, *slots],
            _ => vec![state],
        };
        let mut named = Vec::new();
        for part in parts.into_iter().filter(|&part| !matches!(pickle.get(part), Object::None)) {
            let entries = pickle.entries(part);
            self.budget.charge(entries.len() as u64 * 8)?;
            let is_dict = matches!(pickle.get(part), Object::Dict(_)) || !entries.is_empty();
            match entries.iter().map(|&(key, value)| Some((pickle.text(key)?, value))).collect::<Option<Vec<_>>>() {
                Some(entries) if is_dict => named.extend(entries),
                _ => return Ok(vec![("__state__", state)]),
            }
        }
        Ok(named)
    }
}
