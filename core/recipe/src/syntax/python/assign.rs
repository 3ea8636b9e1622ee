//! Assignments, and the calls that change a variable in place.

use ruff_python_ast::{Expr, ExprCall};

use super::Reader;
use super::evaluate::Evaluator;
use super::library::{holds_settings, name_for, names_model};
use super::object::{DTYPE, Kind, Object};
use super::scope::{dotted, last_name};
use crate::syntax::branches::{Branch, Halt};
use crate::syntax::purpose::Purpose;
use crate::syntax::{MAX_DEPTH, Mistake};

/// A variable's name, and the keys below it.
type Place<'a> = (&'a str, Vec<String>);

impl Evaluator<'_> {
    fn place<'e>(&self, target: &'e Expr) -> Result<Option<Place<'e>>, Halt> {
        let (outer, key) = match target {
            Expr::Name(name) => return Ok(Some((name.id.as_str(), Vec::new()))),
            Expr::Attribute(attribute) => (&attribute.value, Some(attribute.attr.to_string())),
            Expr::Subscript(subscript) => (&subscript.value, self.key(&subscript.slice)?),
            _ => return Ok(None),
        };
        let place = self.place(outer)?.zip(key).filter(|((_, keys), _)| keys.len() < MAX_DEPTH);
        Ok(place.map(|((name, keys), key)| (name, [keys, vec![key]].concat())))
    }
}

impl<'a> Reader<'a> {
    pub fn assign(&mut self, target: &Expr, mut value: Object, branch: &Branch) -> Result<(), Mistake> {
        let line = self.line(target);
        if value.kind == Kind::Derived && names_model(last_name(target)) {
            value.kind = Kind::Model;
        }
        let targets = match target {
            Expr::Name(name) => {
                self.bind(name.id.as_str(), value.at(line), branch);
                return Ok(());
            }
            Expr::Tuple(tuple) => &tuple.elts[..],
            Expr::List(list) => &list.elts[..],
            Expr::Starred(starred) => return self.assign(&starred.value, Object::computed(line), branch),
            _ => return self.change(target, branch, |_, _| Ok(Some(value.clone().at(line)))),
        };
        // What a call gives beside a model, such as its tokenizer, comes after it.
        let items =
            value.items().filter(|items| items.len() == targets.len() || !targets.iter().any(Expr::is_starred_expr));
        let mut items = items.unwrap_or_else(|| Vec::from_iter(value.is_section().then_some(value))).into_iter();
        for target in targets {
            match items.next() {
                Some(item) => self.assign(target, item, branch)?,
                // `model, optimizer, _, _ = deepspeed.initialize(...)` gives the optimizer that was set up before.
                None if last_name(target).contains("optim") => {}
                None => self.assign(target, Object::computed(line), branch)?,
            }
        }
        Ok(())
    }

    fn bind(&mut self, name: &str, value: Object, branch: &Branch) {
        let slot = self.scope.bind(name);
        let is_new = self.scope.slots[slot].variable.values().next().is_none();
        // What a step computes, such as its loss or the size of its batch, is no setting.
        let is_working = value.is_unknown() && (self.open_loops > 0 || name == "loss" || self.is_in_helper());
        if is_working && is_new || !is_working && !self.scope.slots[slot].is_shown && value.is_section() {
            self.scope.slots[slot].is_shown = !is_working;
        }
        self.built += usize::from(matches!(value.kind, Kind::Model | Kind::Instance));
        self.scope.write(slot, branch, value);
    }

    /// Replaces what `target` names with what `new` makes of it, if anything.
    fn change(
        &mut self,
        target: &Expr,
        branch: &Branch,
        new: impl Fn(&Evaluator, Object) -> Result<Option<Object>, Halt>,
    ) -> Result<(), Mistake> {
        let line = self.line(target);
        let changes = self.each(line, branch, |it| {
            let Some((name, keys)) = it.place(target)? else { return Ok(None) };
            let Some(value) = new(it, it.value(target)?)? else { return Ok(None) };
            // A step's own changes, as a scheduler makes to a group's rate, are no settings.
            if value.is_unknown() && it.reader.open_loops > 0 {
                return Ok(None);
            }
            let whole = it.reader.scope.find(name).map_or(Ok(Object::computed(line)), |slot| it.slot(slot, line))?;
            it.reader.work.add(whole.entries().len() * 64);
            Ok(Some((name, whole.set(&keys, value).checked()?)))
        })?;
        let mut changed = None;
        for (way, (name, value)) in changes.into_iter().filter_map(|(way, change)| Some((way, change?))) {
            let slot = self.scope.find(name).unwrap_or_else(|| self.scope.bind(name));
            self.scope.write(slot, &way, value);
            changed = Some(slot);
        }
        changed.into_iter().for_each(|slot| self.scope.slots[slot].variable.bound());
        Ok(())
    }

    /// What a method does to the object that it is called on.
    pub fn change_in_place(&mut self, call: &ExprCall, branch: &Branch) -> Result<(), Mistake> {
        let Expr::Attribute(method) = &*call.func else { return Ok(()) };
        // In `model.cuda().half()` it is still `model` that changes.
        let mut receiver = &*method.value;
        while let Expr::Call(inner) = receiver
            && let Expr::Attribute(earlier) = &*inner.func
            && matches!(earlier.attr.as_str(), "to" | "cuda" | "npu" | "cpu" | "train" | "half" | "float" | "bfloat16")
        {
            receiver = &earlier.value;
        }
        let arguments = &call.arguments.args[..];
        match (method.attr.as_str(), arguments) {
            ("half" | "float" | "bfloat16" | "double" | "to" | "type", _) => {
                self.change(receiver, branch, |it, old| {
                    // A part of a model, such as `model.vision_model`, is not the model.
                    let is_named =
                        matches!(dotted(receiver).as_deref(), Some([name] | ["self", name]) if names_model(name));
                    let dtype = if old.kind == Kind::Model || is_named { it.cast_by(call)? } else { None };
                    Ok(dtype.map(|dtype| old.cast(dtype, Kind::Model)))
                })
            }
            ("update", _) => self.change(receiver, branch, |it, old| {
                let positional = arguments.first().map(|first| it.unpacked(first)).transpose()?;
                let entries = positional.into_iter().flatten().chain(it.keywords(call)?);
                Ok((old.kind == Kind::Dict || old.is_section()).then(|| old.updated(entries)))
            }),
            ("setdefault", [key, value]) => self.change(receiver, branch, |it, old| {
                let key = it.key(key)?.filter(|key| old.kind == Kind::Dict && old.get(key).is_none());
                Ok(key.zip(Some(it.value(value)?)).map(|entry| old.updated([entry])))
            }),
            ("pop", [key, ..]) => self.change(receiver, branch, |it, old| {
                let key = it.key(key)?.filter(|_| old.kind == Kind::Dict);
                let without = |key| old.entries().iter().filter(|(known, _)| *known != key).cloned().collect();
                Ok(key.map(|key| old.clone().with(without(key))))
            }),
            (name @ ("append" | "extend"), [added]) => self.change(receiver, branch, |it, old| {
                let added = it.value(added)?;
                let added = if name == "append" { Some(vec![added]) } else { added.items() };
                let longer = |items: Vec<_>| {
                    added.map_or(Object::computed(old.line), |added| Object::list(old.line, [items, added].concat()))
                };
                Ok(old.items().map(longer))
            }),
            _ => Ok(()),
        }
    }

    /// A call that is a statement of its own is kept, under its function's name, if it is about the training.
    pub fn bare(&mut self, expression: &'a Expr, branch: &Branch) -> Result<(), Mistake> {
        self.follow_calls(expression, branch)?;
        let Expr::Call(call) = expression else { return Ok(()) };
        let name = last_name(&call.func);
        if ["exit", "_exit", "quit"].contains(&name) {
            self.exits.push(branch.clone());
        }
        let is_kept = holds_settings(name) && name.starts_with(char::is_uppercase)
            || Purpose::of(name) == Some(Purpose::Trains)
            || ["from_pretrained", "get_peft_model", "add_adapter", "initialize", "main", "run"].contains(&name);
        // `from_pretrained(...).half()`
        let is_chained = matches!(&*call.func, Expr::Attribute(method) if method.value.is_call_expr());
        if !(is_kept || is_chained) || self.is_defined(call) || self.starts_training(call) {
            return Ok(());
        }
        for (way, value) in self.each(self.line(call), branch, |it| it.value(expression))? {
            match value.kind {
                Kind::Model if value.get(DTYPE).is_some() || is_kept => self.bind("model", value, &way),
                _ if is_kept && value.is_section() => {
                    self.bind(&name_for(expression), value, &way);
                    // In a sweep the next call must not hide this one.
                    self.built += 1;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
