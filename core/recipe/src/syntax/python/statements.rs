//! Walks Python's blocks, conditions and loops.

use ruff_python_ast::{ExceptHandler, Expr, Pattern, Stmt, StmtFor, StmtIf, StmtMatch, StmtTry};

use super::Reader;
use super::evaluate::{Evaluator, combine};
use super::object::Object;
use crate::syntax::Mistake;
use crate::syntax::branches::{Branch, Halt, Leave, Split, any_is};

/// A loop over more values than this is read once, as one over unknown values is.
const MAX_ROUNDS: usize = 64;

impl<'a> Reader<'a> {
    pub fn block(&mut self, statements: &'a [Stmt], branch: &Branch) -> Result<(), Mistake> {
        for statement in statements {
            for way in self.leaving.staying(branch) {
                self.statement(statement, &way)?;
            }
        }
        Ok(())
    }

    fn statement(&mut self, statement: &'a Stmt, branch: &Branch) -> Result<(), Mistake> {
        let line = self.line(statement);
        match statement {
            Stmt::Assign(assign) => {
                for (way, value) in self.run(&assign.value, branch)? {
                    assign.targets.iter().try_for_each(|target| self.assign(target, value.clone(), &way))?;
                }
            }
            Stmt::AnnAssign(assign) if let Some(value) = &assign.value => {
                for (way, value) in self.run(value, branch)? {
                    self.assign(&assign.target, value, &way)?;
                }
            }
            Stmt::AugAssign(assign) => {
                self.follow_calls(&assign.value, branch)?;
                let sum = |it: &Evaluator| {
                    Ok(combine(it.value(&assign.target)?, assign.op, it.value(&assign.value)?).checked()?)
                };
                for (way, value) in self.each(line, branch, sum)? {
                    self.assign(&assign.target, value, &way)?;
                }
            }
            Stmt::Expr(expression) => self.bare(&expression.value, branch)?,
            Stmt::Return(returned) => {
                if let Some((value, slot)) = returned.value.as_deref().zip(self.calling.last().map(|call| call.result))
                {
                    self.run(value, branch)?.into_iter().for_each(|(way, value)| self.scope.write(slot, &way, value));
                }
                self.leaving.leave(Leave::Function, branch);
            }
            Stmt::Break(_) => self.leaving.leave(Leave::Loop, branch),
            Stmt::Continue(_) => self.leaving.leave(Leave::Round, branch),
            Stmt::Raise(_) if self.tries == 0 => self.exits.push(branch.clone()),
            Stmt::Global(global) => self.scope.frame().globals.extend(global.names.iter().map(ToString::to_string)),
            Stmt::FunctionDef(function) => self.define(function),
            Stmt::ClassDef(class) => self.define_class(class, branch)?,
            Stmt::If(clause) => self.if_clause(clause, branch)?,
            Stmt::Match(clause) => self.match_clause(clause, branch)?,
            Stmt::For(clause) => self.for_loop(clause, branch)?,
            Stmt::While(clause) => {
                for way in self.split(&clause.test, branch)?.yes {
                    self.open_round(&clause.body, &way)?;
                }
            }
            Stmt::With(clause) => {
                for target in clause.items.iter().filter_map(|item| item.optional_vars.as_deref()) {
                    self.assign(target, Object::computed(line), branch)?;
                }
                self.block(&clause.body, branch)?;
            }
            Stmt::Try(clause) => self.try_clause(clause, branch)?,
            _ => {}
        }
        Ok(())
    }

    fn split(&mut self, test: &'a Expr, branch: &Branch) -> Result<Split, Mistake> {
        self.follow_calls(test, branch)?;
        Ok(self.work.split(branch, self.each(self.line(test), branch, |it| it.decide(test))?))
    }

    fn if_clause(&mut self, clause: &'a StmtIf, branch: &Branch) -> Result<(), Mistake> {
        let others = clause.elif_else_clauses.iter().map(|other| (other.test.as_ref(), &other.body));
        let mut left = vec![branch.clone()];
        for (test, body) in [(Some(&*clause.test), &clause.body)].into_iter().chain(others) {
            for way in std::mem::take(&mut left) {
                let Split { yes, no } = match test {
                    Some(test) => self.split(test, &way)?,
                    None => Split { yes: vec![way], no: Vec::new() },
                };
                yes.iter().try_for_each(|way| self.block(body, way))?;
                left.extend(no);
            }
        }
        Ok(())
    }

    fn match_clause(&mut self, clause: &'a StmtMatch, branch: &Branch) -> Result<(), Mistake> {
        let mut left = vec![branch.clone()];
        for case in &clause.cases {
            for way in std::mem::take(&mut left) {
                let fits = |it: &Evaluator| {
                    any_is(false, [None, case.guard.as_deref()].into_iter().enumerate(), |part| match part {
                        (0, _) => it.fits(&clause.subject, &case.pattern),
                        (_, guard) => guard.map_or(Ok(Some(true)), |guard| it.decide(guard)),
                    })
                };
                let Split { yes, no } = self.work.split(&way, self.each(self.line(case), &way, fits)?);
                yes.iter().try_for_each(|way| self.block(&case.body, way))?;
                left.extend(no);
            }
        }
        Ok(())
    }

    /// A handler may run after any part of the body, which is taken to have run whole.
    fn try_clause(&mut self, clause: &'a StmtTry, branch: &Branch) -> Result<(), Mistake> {
        self.tries += clause.handlers.len();
        self.block(&clause.body, branch)?;
        self.tries -= clause.handlers.len();
        let mut calm = branch.clone();
        for ExceptHandler::ExceptHandler(handler) in &clause.handlers {
            let passes = self.work.new_question();
            self.block(&handler.body, &calm.with(&passes, false))?;
            calm = calm.with(&passes, true);
        }
        self.block(&clause.orelse, &calm)?;
        self.block(&clause.finalbody, branch)
    }

    fn for_loop(&mut self, clause: &'a StmtFor, branch: &Branch) -> Result<(), Mistake> {
        for (mut way, values) in self.run(&clause.iter, branch)? {
            let Some(values) = values.items().filter(|values| values.len() <= MAX_ROUNDS) else {
                self.assign(&clause.target, Object::computed(values.line), &way)?;
                self.open_round(&clause.body, &way)?;
                continue;
            };
            let mark = self.leaving.mark();
            for value in values {
                let (built, trainings) = (self.built, self.trainings);
                for way in self.leaving.staying(&way) {
                    self.assign(&clause.target, value.clone(), &way)?;
                }
                self.block(&clause.body, &way)?;
                self.leaving.resume(mark, Leave::Round);
                // A round that builds a model or its arguments is a run of a sweep, which the next must not hide.
                if self.built > built && self.trainings == trainings {
                    way = way.with(&self.work.new_question(), false);
                }
            }
            self.leaving.resume(mark, Leave::Loop);
        }
        self.block(&clause.orelse, branch)
    }

    /// One round of a loop over what is not known, such as batches.
    fn open_round(&mut self, body: &'a [Stmt], branch: &Branch) -> Result<(), Mistake> {
        let mark = self.leaving.mark();
        self.open_loops += 1;
        self.block(body, branch)?;
        self.open_loops -= 1;
        self.leaving.resume(mark, Leave::Loop);
        Ok(())
    }
}

impl Evaluator<'_> {
    fn fits(&self, subject: &Expr, pattern: &Pattern) -> Result<Option<bool>, Halt> {
        match pattern {
            Pattern::MatchValue(value) => self.equals(subject, &value.value),
            Pattern::MatchOr(any) => any_is(true, &any.patterns, |pattern| self.fits(subject, pattern)),
            Pattern::MatchAs(named) => named.pattern.as_ref().map_or(Ok(Some(true)), |it| self.fits(subject, it)),
            _ => Ok(None),
        }
    }
}
