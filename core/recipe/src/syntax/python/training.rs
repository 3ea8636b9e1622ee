//! The variables as they stand when a training starts, as a tree of settings.

use std::collections::HashSet;

use ruff_python_ast::{Expr, ExprCall};

use super::Reader;
use super::evaluate::Evaluator;
use super::library::{holds_settings, is_optimizer, is_trainer};
use super::object::{CLASS, Kind, Object};
use crate::keys::recipe_key_of;
use crate::syntax::branches::{Branch, Halt};
use crate::syntax::purpose::{Purpose, words};
use crate::syntax::{COMPUTED, Document, Mistake, Node};

/// Words in the names of models that are loaded beside the one that trains.
const FROZEN: &[&str] = &["ref", "reference", "teacher", "vae", "ema", "merged", "judge"];

type Entries = Vec<(String, Object)>;

impl Reader<'_> {
    pub fn train(&mut self, call: &ExprCall, branch: &Branch) -> Result<(), Mistake> {
        self.trainings += 1;
        let Expr::Attribute(method) = &*call.func else { return Ok(()) };
        self.record(self.line(call), Some(&method.value), branch)
    }

    /// Adds a document for each way that the variables can stand. `trainer` is what trains, if that is known.
    pub fn record(&mut self, line: usize, trainer: Option<&Expr>, branch: &Branch) -> Result<(), Mistake> {
        let mut shown: Vec<_> = (0..self.scope.slots.len()).filter(|&slot| self.scope.slots[slot].is_shown).collect();
        self.work.add(self.scope.slots.len());
        // Those that hold settings are read first, so that it is the others that the bound on branches blurs.
        shown.sort_by_cached_key(|&slot| {
            let slot = &self.scope.slots[slot];
            !slot.variable.values().any(|value| has_setting(&slot.name, value))
        });
        let ways = self.each(line, branch, |it| Ok(document(it.variables(&shown, trainer)?)))?;
        let reachable = ways
            .into_iter()
            .filter(|(way, _)| trainer.is_none() && way.is_certain() || !way.avoiding(&self.exits).is_empty());
        let documents: Vec<_> = reachable.map(|(_, document)| document).collect();
        self.documents.extend(documents);
        Ok(())
    }
}

impl Evaluator<'_> {
    /// In the order in which they were written.
    fn variables(&self, shown: &[usize], trainer: Option<&Expr>) -> Result<Entries, Halt> {
        let trainer = trainer.map(|it| self.value(it)).transpose()?.filter(|it| it.class().is_some());
        let mut variables = Vec::new();
        for slot in shown.iter().map(|&slot| &self.reader.scope.slots[slot]) {
            // A variable that nothing is known of in any branch need not split them.
            let is_idle =
                slot.variable.values().all(Object::is_unknown) && recipe_key_of(&slot.name.to_lowercase()).is_none();
            let value = if is_idle {
                slot.variable.values().next().cloned()
            } else {
                slot.variable.read(self.branch, &self.reader.work)?
            };
            self.reader.work.add(value.as_ref().map_or(0, Object::size) + 64);
            variables.extend(value.map(|value| (slot.stamp, slot.name.clone(), value)));
        }
        variables.sort_by_key(|(stamp, ..)| *stamp);
        let mut variables: Entries = variables.into_iter().map(|(_, name, value)| (name, value)).collect();
        if let Some(trainer) = trainer {
            keep_only_its_own(&mut variables, trainer);
        }
        Ok(variables)
    }
}

fn has_setting(name: &str, value: &Object) -> bool {
    let name = name.to_lowercase();
    recipe_key_of(&name).is_some()
        || ["fp16", "bf16"].contains(&name.as_str())
        || value.entries().iter().any(|(key, value)| has_setting(key, value))
}

/// Drops the models, arguments and trainers of other runs, and gives the trainer its own as they now stand.
fn keep_only_its_own(variables: &mut Entries, trainer: Object) {
    let latest = |old: &Object| variables.iter().rfind(|(_, it)| old.identity != 0 && it.identity == old.identity);
    let own = trainer.entries().iter().map(|(key, old)| (key.clone(), latest(old).map_or(old, |(_, new)| new).clone()));
    let trainer = trainer.clone().with(own.collect());
    let is_same = |it: &Object| it.identity == trainer.identity && it.class() == trainer.class();
    let name = variables.iter().rfind(|(_, it)| is_same(it)).map(|(name, _)| name.clone());
    let parts: Vec<_> = trainer.entries().iter().filter(|(key, _)| !is_frozen(key)).map(|(_, part)| part).collect();
    let is_rival = |it: &Object, of: &Object| match (it.class(), of.class()) {
        _ if it.kind == Kind::Model => of.kind == Kind::Model,
        (Some(a), Some(b)) => a == b || is_trainer(a) && is_trainer(b) || is_optimizer(a) && is_optimizer(b),
        _ => false,
    };
    variables.retain(|(_, it)| {
        let is_part = parts.iter().any(|part| it.identity != 0 && it.identity == part.identity);
        is_part || !parts.iter().chain([&&trainer]).any(|part| is_rival(it, part))
    });
    variables.push((name.unwrap_or_else(|| "trainer".to_owned()), trainer));
}

fn is_frozen(name: &str) -> bool {
    words(name).iter().any(|word| FROZEN.contains(&word.as_str()))
}

fn takes_settings(object: &Object) -> bool {
    object.kind == Kind::Model || object.class().is_some_and(holds_settings)
}

fn document(variables: Entries) -> Document {
    let mut entries = Vec::new();
    for (name, value) in variables {
        match value.kind {
            Kind::Class if Purpose::of(&name) == Some(Purpose::Other) => {}
            Kind::Class => entries.extend(value.entries().to_vec()),
            _ => entries.push((name, value)),
        }
    }
    let (mut passed, mut unresolved) = (HashSet::new(), Vec::new());
    let mut entries = tidy(&entries, false, &mut passed, &mut unresolved);
    // A variable is only what some call may be given. What the call was given outranks it.
    entries.retain(|(name, value)| {
        value.is_section() || recipe_key_of(&name.to_lowercase()).is_none_or(|key| !passed.contains(key))
    });
    let mut children: Vec<_> = entries.into_iter().map(|(name, value)| (name, value.to_node())).collect();
    for entry in unresolved {
        if !children.contains(&entry) {
            children.push(entry);
        }
    }
    Document { root: Node::section(0, children), programs: Vec::new() }
}

/// Names each entry for what it is. Notes the settings that are `passed` to a model, a trainer or an optimizer, and
/// their arguments that are `unresolved` as a whole.
fn tidy(
    entries: &[(String, Object)],
    are_passed: bool,
    passed: &mut HashSet<&'static str>,
    unresolved: &mut Vec<(String, Node)>,
) -> Entries {
    let mut tidied = Vec::new();
    for (name, value) in entries {
        let (lower, key) = (name.to_lowercase(), recipe_key_of(&name.to_lowercase()));
        if are_passed && (name.starts_with('$') || name == "args" && value.kind == Kind::Computed) {
            unresolved.push((format!("${}", name.trim_start_matches('$')), Node::leaf(value.line, COMPUTED)));
        }
        let is_other =
            value.class().is_some_and(|class| Purpose::of(class) == Some(Purpose::Other) && !class.contains("Quant"));
        if value.kind == Kind::Model && is_frozen(name) || is_other {
            continue;
        }
        passed.extend(key.filter(|_| are_passed && !value.is_section()));
        let name = match value.class() {
            _ if value.kind == Kind::Model && !lower.contains("model") => "model",
            Some(class) if is_optimizer(class) && !lower.contains("optim") => "optimizer",
            Some("LoraConfig") if !lower.contains("lora") && !lower.contains("peft") => "peft_config",
            _ => name,
        };
        let value = match value.kind {
            // The arguments of `pick_dtype(prefer=...)` are not the dtype.
            Kind::Computed if key.is_some_and(|key| key != "optimizer") => Object::computed(value.line),
            _ if value.is_section() => {
                let is_taken = takes_settings(value) && value.get(CLASS).is_none_or(|_| !lower.contains("quant"));
                value.clone().with(tidy(value.entries(), is_taken, passed, unresolved))
            }
            _ => value.clone(),
        };
        tidied.push((name.to_owned(), value));
    }
    tidied
}
