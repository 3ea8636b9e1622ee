//! Flattens pickled modules, so that their tensors have the names and order of their `state_dict()`.

use ckpt_audit_sdk::{Role, Value};

use super::tree::{BYTES_PER_NODE, Builder, Entries};
use crate::Fault;
use crate::pickle::Id;

type Attributes<'a> = Vec<(&'a str, Id)>;

pub(super) fn is_module(attributes: &[(&str, Id)]) -> bool {
    attributes.iter().any(|&(name, _)| name == "_modules")
}

pub(super) fn is_scripted(class: Option<&str>) -> bool {
    class.is_some_and(|class| class.starts_with("__torch__."))
}

impl<'a> Builder<'a> {
    pub(super) fn module(
        &mut self,
        prefix: &str,
        attributes: &[(&'a str, Id)],
        built: &mut Entries,
    ) -> Result<(), Fault> {
        let pickle = self.pickle;
        let members = |table: &str| {
            let found = attributes.iter().rfind(|(name, _)| *name == table).map(|&(_, id)| pickle.entries(id));
            let found = found.unwrap_or_default().into_iter();
            found.map(|(key, value)| (pickle.text(key).unwrap_or("?"), value)).collect::<Vec<_>>()
        };
        let plain = attributes.iter().filter(|(name, _)| !matches!(*name, "_parameters" | "_buffers" | "_modules"));
        for (role, members) in [
            (Role::Weight, members("_parameters")),
            (Role::Buffer, members("_buffers")),
            (Role::Other, plain.copied().collect()),
        ] {
            for (name, id) in members {
                let key = format!("{prefix}{name}");
                let value = self.with_role(role, |this| this.child(&key, id))?;
                // Every module has a dozen empty tables of hooks.
                if !value.is_null() && value != Value::Map(Vec::new()) {
                    built.push((key, value));
                }
            }
        }
        for (name, id) in members("_modules") {
            let (key, inner) = self.member(prefix, name, id)?;
            if is_module(&inner) {
                self.enter(id, |this| this.module(&format!("{key}."), &inner, built).map(|()| Value::Null))?;
            } else {
                let value = self.child(&key, id)?;
                built.push((key, value));
            }
        }
        Ok(())
    }

    /// TorchScript saves parameters, buffers and submodules alike, as attributes.
    pub(super) fn scripted(
        &mut self,
        prefix: &str,
        attributes: &[(&'a str, Id)],
        built: &mut Entries,
    ) -> Result<(), Fault> {
        for &(name, id) in attributes {
            let (key, inner) = self.member(prefix, name, id)?;
            if is_scripted(self.pickle.call(id).map(|(class, _)| class)) {
                self.enter(id, |this| this.scripted(&format!("{key}."), &inner, built).map(|()| Value::Null))?;
            } else {
                let value = self.child(&key, id)?;
                built.push((key, value));
            }
        }
        Ok(())
    }

    /// A member's key, and its own attributes.
    fn member(&mut self, prefix: &str, name: &str, id: Id) -> Result<(String, Attributes<'a>), Fault> {
        self.budget.charge(BYTES_PER_NODE + (prefix.len() + name.len()) as u64)?;
        let inner = self.pickle.instance(id).map(|instance| self.attributes(instance)).transpose()?;
        Ok((format!("{prefix}{name}"), inner.unwrap_or_default()))
    }
}
