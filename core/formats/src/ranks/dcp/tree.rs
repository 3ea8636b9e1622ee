//! Nests a flattened state dict again.

use std::collections::HashMap;
use std::fmt;

use ckpt_audit_sdk::Value;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Name(String),
    Index(u64),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Index(index) => write!(f, "{index}"),
        }
    }
}

#[derive(Default)]
pub(super) struct Tree {
    value: Value,
    children: Vec<(Key, Tree)>,
    places: HashMap<Key, usize>,
}

impl Tree {
    pub fn set(&mut self, path: &[Key], value: Value) {
        let node = path.iter().fold(self, |node, key| {
            let place = *node.places.entry(key.clone()).or_insert(node.children.len());
            node.children.extend((place == node.children.len()).then(|| (key.clone(), Self::default())));
            &mut node.children[place].1
        });
        node.value = value;
    }

    pub fn into_value(mut self) -> Value {
        if self.children.is_empty() {
            return self.value;
        }
        if (0..self.children.len() as u64).all(|index| self.places.contains_key(&Key::Index(index))) {
            self.children.sort_by_key(|(key, _)| if let Key::Index(index) = key { *index } else { 0 });
            return Value::List(self.children.into_iter().map(|(_, child)| child.into_value()).collect());
        }
        Value::map(self.children.into_iter().map(|(key, child)| (key.to_string(), child.into_value())))
    }
}

/// `flatten_optimizer_state_dict`, which torchtitan sets, saves `state.NAME.exp_avg` and `param_groups.NAME.lr` as single
/// keys. This gives them the paths of an optimizer with one group for each parameter, and lists the groups in `tree`.
pub(super) fn unflatten_optimizers<'a>(paths: impl Iterator<Item = &'a mut Vec<Key>>, tree: &mut Tree) {
    let split = |path: &[Key], table: &str| match path.last()? {
        Key::Name(key) => {
            let (parameter, word) = key.strip_prefix(table)?.rsplit_once('.')?;
            Some(((path[..path.len() - 1].to_vec(), parameter.to_owned()), Key::Name(word.to_owned())))
        }
        Key::Index(_) => None,
    };
    let name = |name: &str| Key::Name(name.to_owned());
    let mut paths: Vec<_> = paths.collect();
    let (mut groups, mut counts) = (HashMap::new(), HashMap::new());
    for path in &mut paths {
        let Some((owner, word)) = split(path, "param_groups.") else { continue };
        let group = groups.entry(owner).or_insert_with_key(|(optimizer, parameter)| {
            let count = counts.entry(optimizer.clone()).or_insert(0);
            let group = [optimizer.clone(), vec![name("param_groups"), Key::Index(*count)]].concat();
            tree.set(&[group.clone(), vec![name("params")]].concat(), vec![parameter.as_str()].into());
            *count += 1;
            group
        });
        **path = [group.clone(), vec![word]].concat();
    }
    for path in paths {
        if let Some(((optimizer, parameter), word)) =
            split(path, "state.").filter(|(owner, _)| groups.contains_key(owner))
        {
            *path = [optimizer, vec![name("state"), Key::Name(parameter), word]].concat();
        }
    }
}
