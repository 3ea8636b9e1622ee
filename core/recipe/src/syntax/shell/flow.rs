//! Walks the shell's lists, conditions and loops.

use std::rc::Rc;

use brush_parser::ast::{
    AndOr, AndOrList, CaseClauseCommand, CaseItemPostAction, Command, CompoundCommand, CompoundList, ForClauseCommand,
    IfClauseCommand, Pipeline, SourceLocation, WhileOrUntilClauseCommand,
};

use super::expand::computed;
use super::source::{Source, Written};
use super::text::{ALL_ARGUMENTS, Items};
use super::{Outcomes, Shell};
use crate::syntax::Mistake;
use crate::syntax::branches::{Branch, Leave, Split, any_is};

/// A `while` loop whose condition stays true for longer is taken to repeat itself.
const MAX_ROUNDS: usize = 64;

impl Shell {
    /// The outcome is the last command's.
    pub fn list(&mut self, list: &CompoundList, source: &Rc<Source>, branch: &Branch) -> Result<Outcomes, Mistake> {
        let mut outcomes = Vec::new();
        for item in &list.0 {
            let ways = self.leaving.staying(branch);
            outcomes = vec![(branch.clone(), None)];
            for way in &ways {
                let last = self.and_or(&item.0, source, way)?;
                if ways.len() == 1 {
                    outcomes = last;
                }
            }
        }
        Ok(outcomes)
    }

    fn and_or(&mut self, list: &AndOrList, source: &Rc<Source>, branch: &Branch) -> Result<Outcomes, Mistake> {
        let mut outcomes = self.pipeline(&list.first, source, branch)?;
        for next in &list.additional {
            let Split { yes, no } = self.work.split(branch, outcomes);
            let (pipeline, running, skipping) = match next {
                AndOr::And(pipeline) => (pipeline, yes, no),
                AndOr::Or(pipeline) => (pipeline, no, yes),
            };
            outcomes = skipping.into_iter().map(|way| (way, Some(matches!(next, AndOr::Or(_))))).collect();
            for way in running {
                outcomes.extend(self.pipeline(pipeline, source, &way)?);
            }
        }
        Ok(outcomes)
    }

    fn pipeline(&mut self, pipeline: &Pipeline, source: &Rc<Source>, branch: &Branch) -> Result<Outcomes, Mistake> {
        let mut outcomes = vec![(branch.clone(), None)];
        for command in &pipeline.seq {
            let line = source.line_at(command.location().map_or(0, |span| span.start.index));
            outcomes = match command {
                Command::Simple(command) => self.simple(command, line, source, branch)?,
                Command::Compound(command, _) => self.compound(command, line, source, branch)?,
                Command::ExtendedTest(test, _) => self.each(line, branch, |it| it.extended_test(&test.expr, source))?,
                Command::Function(function) => {
                    let body = Rc::new((function.body.0.clone(), source.clone()));
                    self.functions
                        .entry(function.fname.value.clone())
                        .or_default()
                        .write(branch, super::Function(body));
                    vec![(branch.clone(), Some(true))]
                }
            };
        }
        Ok(outcomes.into_iter().map(|(way, outcome)| (way, outcome.map(|is| is != pipeline.bang))).collect())
    }

    pub fn compound(
        &mut self,
        command: &CompoundCommand,
        line: usize,
        source: &Rc<Source>,
        branch: &Branch,
    ) -> Result<Outcomes, Mistake> {
        match command {
            CompoundCommand::BraceGroup(group) => return self.list(&group.list, source, branch),
            CompoundCommand::Subshell(inner) => return self.subshell(|shell| shell.list(&inner.list, source, branch)),
            CompoundCommand::Arithmetic(sum) => {
                let sum = Written::on(line, &sum.expr.value);
                return self.each(line, branch, |it| Ok(it.arithmetic(&sum)?.map(|number| number != 0)));
            }
            CompoundCommand::IfClause(clause) => self.if_clause(clause, source, branch)?,
            CompoundCommand::CaseClause(clause) => self.case(clause, line, source, branch)?,
            CompoundCommand::ForClause(clause) => self.for_loop(clause, line, source, branch)?,
            CompoundCommand::WhileClause(clause) => self.while_loop(clause, true, source, branch)?,
            CompoundCommand::UntilClause(clause) => self.while_loop(clause, false, source, branch)?,
            CompoundCommand::ArithmeticForClause(clause) => {
                if let Some((name, _)) = clause.initializer.as_ref().and_then(|start| start.value.split_once('=')) {
                    self.set(name.trim(), branch, Items::of([computed(line, &format!("${}", name.trim()))]));
                }
                self.round(&clause.body.list, source, branch)?;
            }
            CompoundCommand::Coprocess(_) => {}
        }
        Ok(vec![(branch.clone(), None)])
    }

    fn if_clause(&mut self, clause: &IfClauseCommand, source: &Rc<Source>, branch: &Branch) -> Result<(), Mistake> {
        let others = clause.elses.iter().flatten().map(|other| (other.condition.as_ref(), &other.body));
        let mut left = vec![branch.clone()];
        for (condition, body) in [(Some(&clause.condition), &clause.then)].into_iter().chain(others) {
            for way in std::mem::take(&mut left) {
                let outcomes = match condition {
                    Some(condition) => self.list(condition, source, &way)?,
                    None => vec![(way.clone(), Some(true))],
                };
                let Split { yes, no } = self.work.split(&way, outcomes);
                yes.iter().try_for_each(|way| self.list(body, source, way).map(drop))?;
                left.extend(no);
            }
        }
        Ok(())
    }

    fn case(
        &mut self,
        clause: &CaseClauseCommand,
        line: usize,
        source: &Rc<Source>,
        branch: &Branch,
    ) -> Result<(), Mistake> {
        let (mut left, mut matched) = (vec![branch.clone()], Vec::new());
        for item in &clause.cases {
            let untested = left.clone();
            for way in std::mem::take(&mut left) {
                let outcomes = self.each(line, &way, |it| {
                    let value = it.string(&source.word(&clause.value))?;
                    any_is(true, &item.patterns, |pattern| {
                        let pattern = it.string(&source.word(pattern))?;
                        it.fits(&value, &pattern)
                    })
                })?;
                let Split { yes, no } = self.work.split(&way, outcomes);
                matched.extend(yes);
                left.extend(no);
            }
            for (way, body) in matched.iter().filter_map(|way| Some((way, item.cmd.as_ref()?))) {
                self.list(body, source, way)?;
            }
            match item.post_action {
                CaseItemPostAction::ExitCase => matched.clear(),
                CaseItemPostAction::ContinueEvaluatingCases => (left, matched) = (untested, Vec::new()),
                CaseItemPostAction::UnconditionallyExecuteNextCaseItem => {}
            }
        }
        Ok(())
    }

    fn for_loop(
        &mut self,
        clause: &ForClauseCommand,
        line: usize,
        source: &Rc<Source>,
        branch: &Branch,
    ) -> Result<(), Mistake> {
        let words = match &clause.values {
            Some(words) => words.iter().map(|word| source.word(word)).collect(),
            None => vec![Written::on(line, ALL_ARGUMENTS)],
        };
        let lists = self.each(line, branch, |it| {
            it.settles = true;
            words.iter().map(|word| it.fields(word)).collect::<Result<Vec<_>, _>>()
        })?;
        let name = &clause.variable_name;
        for (way, values) in lists {
            let mark = self.leaving.mark();
            for value in values.into_iter().flatten() {
                let is_open = value.as_unknown().is_some() || value.spelled().contains('*');
                let value = if is_open { computed(line, &format!("${name}")) } else { value };
                for way in self.leaving.staying(&way) {
                    self.set(name, &way, Items::of([value.clone()]));
                }
                self.list(&clause.body.list, source, &way)?;
                self.leaving.resume(mark, Leave::Round);
            }
            self.leaving.resume(mark, Leave::Loop);
        }
        Ok(())
    }

    fn while_loop(
        &mut self,
        WhileOrUntilClauseCommand(condition, body, _): &WhileOrUntilClauseCommand,
        runs_on: bool,
        source: &Rc<Source>,
        branch: &Branch,
    ) -> Result<(), Mistake> {
        let mark = self.leaving.mark();
        let is_endless = matches!(condition.to_string().trim(), "true" | ":");
        for _ in 0..MAX_ROUNDS {
            let outcomes = self.list(condition, source, branch)?;
            let Split { yes, no } = self.work.split(branch, outcomes);
            let (entering, passing) = if runs_on { (yes, no) } else { (no, yes) };
            entering.iter().try_for_each(|way| self.list(&body.list, source, way).map(drop))?;
            self.leaving.resume(mark, Leave::Round);
            // Only a loop that is sure to go on is followed further, as one that counts is.
            if is_endless || entering.is_empty() || !passing.is_empty() {
                break;
            }
        }
        self.leaving.resume(mark, Leave::Loop);
        Ok(())
    }

    fn round(&mut self, body: &CompoundList, source: &Rc<Source>, branch: &Branch) -> Result<(), Mistake> {
        let mark = self.leaving.mark();
        self.list(body, source, branch)?;
        self.leaving.resume(mark, Leave::Loop);
        Ok(())
    }
}
