//! A Python config or training script, read for its variables as they stand when it trains, in every branch that can
//! run. One that never visibly trains is read to its end.

mod assign;
mod evaluate;
mod functions;
mod library;
mod nesting;
mod object;
mod scope;
mod statements;
mod training;

use std::collections::{HashMap, HashSet};

use ruff_python_ast::{StmtClassDef, StmtFunctionDef};
use ruff_text_size::{Ranged, TextRange};

use super::branches::{Branch, Halt, Leaving, Work};
use super::{Document, Lines, Mistake, Reading};
use evaluate::Evaluator;
use object::Object;
use scope::Scope;

/// A function that is running, and the slot of what it returns.
struct Call<'a> {
    name: &'a str,
    result: usize,
}

#[derive(Default)]
struct Reader<'a> {
    text: &'a str,
    lines: Lines,
    scope: Scope,
    functions: HashMap<&'a str, &'a StmtFunctionDef>,
    /// Each with the slot of its attributes.
    classes: Vec<(&'a StmtClassDef, usize)>,
    calling: Vec<Call<'a>>,
    called: HashSet<&'a str>,
    /// The slot of what each call of the file's own functions last gave.
    results: HashMap<TextRange, usize>,
    leaving: Leaving,
    exits: Vec<Branch>,
    /// How many handlers, and how many loops over unknown values, enclose the statement.
    tries: usize,
    open_loops: usize,
    /// How many models and instances have been named, and how many trainings started.
    built: usize,
    trainings: usize,
    documents: Vec<Document>,
    work: Work,
}

pub(super) fn parse(text: &str) -> Result<Reading, Mistake> {
    let lines = Lines::new(text);
    nesting::check(text)?;
    let parsed = ruff_python_parser::parse_module(text).map_err(|error| {
        (lines.of(error.location.start().into()), format!("this is not valid Python: {}", error.error))
    })?;
    let (mut reader, always) = (Reader { text, lines, ..Reader::default() }, Branch::default());
    let name = reader.scope.bind("__name__");
    reader.scope.write(name, &always, Object::plain(0, "__main__"));
    reader.scope.slots[name].is_shown = false;

    reader.block(&parsed.syntax().body, &always)?;
    if reader.trainings == 0 {
        reader.run_uncalled()?;
    }
    if reader.documents.is_empty() {
        reader.record(1, None, &always)?;
    }
    Ok(Reading { documents: reader.documents, unread: Vec::new() })
}

impl Reader<'_> {
    fn line(&self, node: &impl Ranged) -> usize {
        self.lines.of(node.start().into())
    }

    /// What `evaluate` gives in each part of `branch`.
    fn each<T>(
        &self,
        line: usize,
        branch: &Branch,
        evaluate: impl Fn(&Evaluator) -> Result<T, Halt>,
    ) -> Result<Vec<(Branch, T)>, Mistake> {
        self.work.explore(line, branch, |branch| evaluate(&Evaluator { reader: self, branch }))
    }
}
