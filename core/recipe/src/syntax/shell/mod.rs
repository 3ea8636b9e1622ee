//! A launch script, read for the arguments of the commands that train, in every branch that can run.

mod conditions;
mod expand;
mod flow;
mod launch;
mod parameter;
mod simple;
mod source;
mod text;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use brush_parser::ast::CompoundCommand;

use super::branches::{Blur, Branch, Halt, Leave, Leaving, Variable, Work};
use super::{Mistake, Reading};
use expand::Expander;
use launch::Launch;
use source::Source;
use text::Items;

const LARGEST_SCRIPT: usize = 1 << 20;

/// Whether a command succeeded in each part of a branch, where that is known.
type Outcomes = Vec<(Branch, Option<bool>)>;

#[derive(Clone)]
struct Function(Rc<(CompoundCommand, Rc<Source>)>);

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Blur for Function {
    fn blur(&self, _: &Self) -> Self {
        self.clone()
    }
}

#[derive(Default)]
struct Shell {
    variables: HashMap<String, Variable<Items>>,
    functions: HashMap<String, Variable<Function>>,
    /// The variables that the script gives flags somewhere.
    flag_lists: HashSet<String>,
    /// For each function that is running, what its local variables hide.
    locals: Vec<Vec<(String, Option<Variable<Items>>)>>,
    calling: Vec<Function>,
    /// How many strings are being run.
    strings: usize,
    /// How many of the script's own arguments have been shifted away.
    shifts: usize,
    leaving: Leaving,
    exits: Vec<Branch>,
    launches: Vec<Launch>,
    work: Work,
}

pub(super) fn parse(text: &str) -> Result<Reading, Mistake> {
    if text.len() > LARGEST_SCRIPT {
        return Err((1, "it is over 1 MiB, too large for a launch script; give the settings with --set".to_owned()));
    }
    let source = Rc::new(Source::of_file(text)?);
    let mut shell = Shell { flag_lists: flag_lists(&source), ..Shell::default() };
    shell.run(&source, &Branch::default())?;
    let documents = Launch::training(&shell.launches);
    if documents.is_empty() {
        return Ok(Reading::of(Launch::strays(&shell.launches)));
    }
    let strays = shell.launches.iter().filter_map(|launch| launch.stray.as_ref());
    let cause = "and what follows it reach no program: a comment, a blank line or a missing \\ ends the command above";
    Ok(Reading { documents, unread: strays.map(|(line, flag)| (*line, format!("{flag} {cause}"))).collect() })
}

fn flag_lists(source: &Source) -> HashSet<String> {
    let assignments = source.tokens.iter().filter_map(|token| token.to_str().split_once('='));
    let of_flags = assignments.filter(|(name, value)| {
        let is_flag = |word: &str| word.trim_start_matches(['"', '\'']).starts_with("--");
        name.ends_with('+') || value.is_empty() || value.split_whitespace().any(is_flag)
    });
    of_flags.map(|(name, _)| name.trim_end_matches('+').to_owned()).collect()
}

impl Shell {
    fn run(&mut self, source: &Rc<Source>, branch: &Branch) -> Result<(), Mistake> {
        source.program.complete_commands.iter().try_for_each(|list| self.list(list, source, branch).map(drop))
    }

    /// What `evaluate` gives in each part of `branch`.
    fn each<T>(
        &mut self,
        line: usize,
        branch: &Branch,
        evaluate: impl Fn(&mut Expander) -> Result<T, Halt>,
    ) -> Result<Vec<(Branch, T)>, Mistake> {
        let ways = self.work.explore(line, branch, |branch| {
            let mut expander = Expander { shell: self, branch, settles: false, assigned: Vec::new(), own: Vec::new() };
            Ok((evaluate(&mut expander)?, expander.assigned))
        })?;
        let store = |(way, (value, assigned)): (Branch, (T, Vec<(String, Items)>))| {
            assigned.into_iter().for_each(|(name, items)| self.set(&name, &way, items));
            (way, value)
        };
        Ok(ways.into_iter().map(store).collect())
    }

    fn set(&mut self, name: &str, branch: &Branch, value: Items) {
        self.variables.entry(name.to_owned()).or_default().write(branch, value);
    }

    /// Runs what cannot change the script's variables, or end it.
    fn subshell<T>(&mut self, run: impl FnOnce(&mut Self) -> T) -> T {
        self.work.add(self.variables.len() * 64);
        let (variables, exits, leaving) = (self.variables.clone(), self.exits.len(), self.leaving.mark());
        let outcome = run(self);
        self.variables = variables;
        self.exits.truncate(exits);
        self.leaving.resume(leaving, Leave::Function);
        outcome
    }
}
