//! Follows calls into the functions and classes that the file defines.

use ruff_python_ast::visitor::source_order::{SourceOrderVisitor, walk_expr};
use ruff_python_ast::{Expr, ExprCall, Stmt, StmtClassDef, StmtFunctionDef};
use ruff_text_size::Ranged;

use super::evaluate::Evaluator;
use super::object::{CLASS, Kind, Object};
use super::scope::{Frame, dotted, last_name};
use super::{Call, Reader};
use crate::syntax::Mistake;
use crate::syntax::branches::{Branch, Halt, Leave};
use crate::syntax::purpose::{Purpose, only_evaluates};

const MAX_CALLS: usize = 16;
/// What a framework calls, if the file does not.
const ENTRIES: [&str; 2] = ["main", "get_config"];

/// An expression's calls, the innermost first.
struct Calls<'a>(Vec<&'a ExprCall>);

impl<'a> SourceOrderVisitor<'a> for Calls<'a> {
    fn visit_expr(&mut self, expression: &'a Expr) {
        if !expression.is_lambda_expr() {
            walk_expr(self, expression);
        }
        self.0.extend(expression.as_call_expr());
    }
}

fn method<'a>(class: &'a StmtClassDef, name: &str) -> Option<&'a StmtFunctionDef> {
    class.body.iter().filter_map(Stmt::as_function_def_stmt).find(|function| function.name.as_str() == name)
}

impl<'a> Reader<'a> {
    pub fn define(&mut self, function: &'a StmtFunctionDef) {
        self.functions.insert(function.name.as_str(), function);
    }

    pub fn define_class(&mut self, class: &'a StmtClassDef, branch: &Branch) -> Result<(), Mistake> {
        self.scope.frames.push(Frame::default());
        for statement in class.body.iter().filter(|statement| !statement.is_function_def_stmt()) {
            self.block(std::slice::from_ref(statement), branch)?;
        }
        let own = self.scope.frames.pop().unwrap_or_default().own;
        own.iter().for_each(|&slot| self.scope.slots[slot].is_shown = false);
        let line = self.line(&class.name);
        let attributes = self.each(line, branch, |it| {
            let mut entries = Vec::new();
            for base in class.bases() {
                entries.extend(it.value(base)?.entries().to_vec());
            }
            for &slot in &own {
                entries.push((it.reader.scope.slots[slot].name.clone(), it.slot(slot, line)?));
            }
            Ok(Object::empty(line, Kind::Class).updated(entries).checked()?)
        })?;
        // What a subclass inherits is shown there.
        let bases: Vec<_> = class.bases().iter().filter_map(|base| self.scope.find(last_name(base))).collect();
        bases.into_iter().for_each(|slot| self.scope.slots[slot].is_shown = false);
        let slot = self.scope.bind(class.name.as_str());
        attributes.into_iter().for_each(|(way, value)| self.scope.write(slot, &way, value));
        self.classes.push((class, slot));
        Ok(())
    }

    /// An expression's value in each part of `branch`, once its calls have had their effects.
    pub fn run(&mut self, expression: &'a Expr, branch: &Branch) -> Result<Vec<(Branch, Object)>, Mistake> {
        self.follow_calls(expression, branch)?;
        self.each(self.line(expression), branch, |it| it.value(expression))
    }

    pub fn follow_calls(&mut self, expression: &'a Expr, branch: &Branch) -> Result<(), Mistake> {
        let mut calls = Calls(Vec::new());
        calls.visit_expr(expression);
        self.work.add(usize::from(expression.range().len()));
        for call in calls.0 {
            // `fire.Fire(train)` and `mp.spawn(worker)` call what they are given.
            let is_launcher =
                ["Fire", "spawn", "run", "notebook_launcher", "launch", "cli"].contains(&last_name(&call.func));
            let launched = call.arguments.args.first().filter(|_| is_launcher).and_then(|first| self.function(first));
            let result = if let Some(function) = self.function(&call.func) {
                self.enter(function, Some(call), None, branch)?
            } else if let Some((class, slot)) =
                self.class_named(last_name(&call.func)).filter(|_| call.func.is_name_expr())
            {
                self.instantiate(class, slot, Some(call), branch)?
            } else if let Some((function, receiver)) = self.method_called(call) {
                self.enter(function, Some(call), Some(receiver), branch)?
            } else if let Some(function) = launched {
                self.enter(function, None, None, branch)?
            } else {
                self.change_in_place(call, branch)?;
                if self.starts_training(call) {
                    self.train(call, branch)?;
                }
                continue;
            };
            self.results.insert(call.range(), result);
        }
        Ok(())
    }

    pub fn is_defined(&self, call: &ExprCall) -> bool {
        self.results.contains_key(&call.range())
    }

    fn function(&self, name: &Expr) -> Option<&'a StmtFunctionDef> {
        self.functions.get(name.as_name_expr()?.id.as_str()).copied()
    }

    fn class_named(&self, name: &str) -> Option<(&'a StmtClassDef, usize)> {
        self.classes.iter().rfind(|(class, _)| class.name.as_str() == name).copied()
    }

    fn method_called(&self, call: &ExprCall) -> Option<(&'a StmtFunctionDef, usize)> {
        let Expr::Attribute(attribute) = &*call.func else { return None };
        let slot = match &*attribute.value {
            Expr::Call(made) => *self.results.get(&made.range())?,
            receiver => self.scope.find(receiver.as_name_expr()?.id.as_str())?,
        };
        let (class, _) = self.class_named(self.scope.slots[slot].variable.values().next()?.class()?)?;
        Some((method(class, attribute.attr.as_str())?, slot))
    }

    /// Gives the slot of the new instance.
    fn instantiate(
        &mut self,
        class: &'a StmtClassDef,
        class_slot: usize,
        call: Option<&'a ExprCall>,
        branch: &Branch,
    ) -> Result<usize, Mistake> {
        let (line, constructor) =
            (call.map_or(self.line(&class.name), |call| self.line(call)), method(class, "__init__"));
        let is_trainer = class.bases().iter().any(|base| super::library::is_trainer(last_name(base)));
        let instances = self.each(line, branch, |it| {
            let mut entries = it.slot(class_slot, line)?.entries().to_vec();
            entries.push((CLASS.to_owned(), Object::plain(line, class.name.as_str())));
            // A subclass of Trainer passes its arguments on.
            if let Some(call) = call.filter(|_| constructor.is_none() || is_trainer) {
                let positional = ["model", "args"].iter().zip(&call.arguments.args).filter(|_| is_trainer);
                for (key, argument) in positional {
                    entries.push(((*key).to_owned(), it.value(argument)?));
                }
                entries.extend(it.keywords(call)?);
            }
            Ok(Object::empty(line, Kind::Instance).updated(entries).checked()?)
        })?;
        let slot = self.scope.new_slot(class.name.as_str(), false);
        instances.into_iter().for_each(|(way, value)| self.scope.write(slot, &way, value));
        self.scope.slots[class_slot].is_shown = false;
        for (function, call) in [(constructor, call), (method(class, "__post_init__"), None)] {
            if let Some(function) = function {
                self.enter(function, call, Some(slot), branch)?;
            }
        }
        Ok(slot)
    }

    /// Gives the slot of what it returns. With no `call`, its parameters have their defaults.
    fn enter(
        &mut self,
        function: &'a StmtFunctionDef,
        call: Option<&'a ExprCall>,
        receiver: Option<usize>,
        branch: &Branch,
    ) -> Result<usize, Mistake> {
        let name = function.name.as_str();
        let result = self.scope.new_slot(name, false);
        if self.calling.len() >= MAX_CALLS || only_evaluates(name) || self.calling.iter().any(|call| call.name == name)
        {
            return Ok(result);
        }
        self.called.insert(name);
        let frame = self.pass_arguments(function, call, receiver, branch)?;
        let (mark, trainings) = (self.leaving.mark(), self.trainings);
        self.scope.frames.push(frame);
        self.calling.push(Call { name, result });
        self.block(&function.body, branch)?;
        self.calling.pop();
        self.leaving.resume(mark, Leave::Function);
        let own = self.scope.frames.pop().unwrap_or_default().own;
        // What a helper makes counts where its result is used, and a run that has ended leaves nothing to the next.
        let gives_result = call.is_some()
            && self.scope.slots[result]
                .variable
                .values()
                .any(|it| !it.is_unknown() && (it.kind != Kind::Plain || !ENTRIES.contains(&name)));
        if gives_result && !ENTRIES.contains(&name)
            || Purpose::of(name) == Some(Purpose::Other)
            || self.trainings > trainings
        {
            own.into_iter().for_each(|slot| self.scope.slots[slot].is_shown = false);
        }
        Ok(result)
    }

    fn pass_arguments(
        &mut self,
        function: &'a StmtFunctionDef,
        call: Option<&'a ExprCall>,
        receiver: Option<usize>,
        branch: &Branch,
    ) -> Result<Frame, Mistake> {
        let (mut frame, line) = (Frame::default(), self.line(&function.name));
        let mut parameters = function.parameters.iter_non_variadic_params();
        if let Some((receiver, first)) = receiver.and_then(|receiver| Some((receiver, parameters.next()?))) {
            frame.names.insert(first.name().to_string(), receiver);
            frame.borrowed.push(first.name().to_string());
        }
        let parameters: Vec<_> = parameters.collect();
        for (position, parameter) in parameters.iter().enumerate() {
            let name = parameter.name().as_str();
            let given = call.and_then(|call| call.arguments.find_argument_value(name, position));
            if let Some(slot) = given.and_then(Expr::as_name_expr).and_then(|it| self.scope.find(it.id.as_str())) {
                frame.names.insert(name.to_owned(), slot);
                frame.borrowed.push(name.to_owned());
                continue;
            }
            let value = |it: &Evaluator| {
                let unpacked =
                    call.filter(|_| given.is_none()).map(|call| it.keywords(call)).transpose()?.unwrap_or_default();
                let is_open = unpacked.iter().any(|(key, _)| key.starts_with('$'))
                    || call.is_some_and(|call| call.arguments.args.iter().any(Expr::is_starred_expr));
                match (
                    unpacked.into_iter().rfind(|(key, _)| key == name),
                    given.or(parameter.default().filter(|_| !is_open)),
                ) {
                    (Some((_, value)), _) => Ok(value),
                    (None, Some(expression)) => it.value(expression),
                    (None, None) => Ok(Object::computed(line)),
                }
            };
            frame.names.insert(name.to_owned(), self.parameter(name, line, branch, value)?);
        }
        if let Some(rest) = &function.parameters.kwarg {
            let value = |it: &Evaluator| {
                let Some(call) = call else { return Ok(Object::computed(line)) };
                let mut entries = it.keywords(call)?;
                entries.retain(|(key, _)| parameters.iter().all(|parameter| parameter.name().as_str() != key));
                Ok(Object::empty(line, Kind::Dict).updated(entries).checked()?)
            };
            frame.names.insert(rest.name.to_string(), self.parameter(rest.name.as_str(), line, branch, value)?);
        }
        Ok(frame)
    }

    fn parameter(
        &mut self,
        name: &str,
        line: usize,
        branch: &Branch,
        value: impl Fn(&Evaluator) -> Result<Object, Halt>,
    ) -> Result<usize, Mistake> {
        let slot = self.scope.new_slot(name, false);
        for (way, value) in self.each(line, branch, value)? {
            self.scope.slots[slot].is_shown |= value.is_section() && value.kind != Kind::Dict;
            self.scope.frame().own.push(slot);
            self.scope.write(slot, &way, value);
        }
        Ok(slot)
    }

    /// Runs what the file leaves to others: its entry points, and the constructors of its config classes.
    pub fn run_uncalled(&mut self) -> Result<(), Mistake> {
        let always = Branch::default();
        let trains = self.called.is_empty().then_some("train");
        for name in ENTRIES.into_iter().chain(trains) {
            if let Some(function) = self.functions.get(name).filter(|_| !self.called.contains(name)) {
                let result = self.enter(function, None, None, &always)?;
                let is_config = self.scope.slots[result].variable.values().any(Object::is_section);
                self.scope.slots[result].is_shown = is_config;
            }
        }
        for (class, slot) in self.classes.clone() {
            let is_module =
                ["forward", "__getitem__", "__call__", "__iter__"].iter().any(|it| method(class, it).is_some());
            if self.scope.slots[slot].is_shown && method(class, "__init__").is_some() && !is_module {
                let instance = self.instantiate(class, slot, None, &always)?;
                for (way, value) in self.each(self.line(class), &always, |it| it.slot(instance, 0))? {
                    let attributes = value.entries().iter().filter(|(key, _)| key != CLASS).cloned().collect();
                    self.scope.write(slot, &way, Object::empty(value.line, Kind::Class).with(attributes));
                }
                self.scope.slots[slot].is_shown = true;
            }
        }
        Ok(())
    }

    /// Whether the running function is one whose variables are its own business.
    pub fn is_in_helper(&self) -> bool {
        self.calling
            .last()
            .is_some_and(|call| !ENTRIES.contains(&call.name) && Purpose::of(call.name) != Some(Purpose::Trains))
    }

    /// `trainer.train()`, `trainer.fit(...)` or `optimizer.step()`.
    pub fn starts_training(&self, call: &ExprCall) -> bool {
        let Expr::Attribute(method) = &*call.func else { return false };
        let name = match &*method.value {
            Expr::Call(made) => last_name(&made.func),
            receiver => last_name(receiver),
        };
        let slot = dotted(&method.value).and_then(|path| self.scope.find(path[0]).filter(|_| path.len() == 1));
        let classes =
            slot.into_iter().flat_map(|slot| self.scope.slots[slot].variable.values()).filter_map(Object::class);
        let mut names = classes.chain([name]).map(str::to_lowercase);
        match method.attr.as_str() {
            "train" | "fit" => names.any(|name| name.ends_with("trainer")),
            "step" => {
                names.any(|name| name.contains("optim") || name == "scaler" || super::library::is_optimizer(&name))
            }
            _ => false,
        }
    }
}
