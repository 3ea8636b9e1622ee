//! Carries out one command: an assignment, a builtin, a function or a program.

use std::rc::Rc;

use brush_parser::ast::{
    Assignment, AssignmentName, AssignmentValue, CommandPrefixOrSuffixItem as Item, SimpleCommand, Word,
};

use super::expand::{Expander, computed};
use super::launch::{self, Launch};
use super::source::{Source, Written};
use super::text::{ALL_ARGUMENTS, Items, Text};
use super::{Function, Outcomes, Shell};
use crate::syntax::Mistake;
use crate::syntax::branches::{Branch, Halt, Leave, Variable};

const DECLARING: &[&str] = &["export", "local", "declare", "typeset", "readonly"];
/// Their arguments are no trainer's, and they are taken to succeed.
const QUIET: &[&str] = &[":", "true", "echo", "printf", "cd", "pushd", "popd", "mkdir", "trap", "alias", "sleep"];
/// How deep functions and strings that are run may call each other.
const MAX_CALLS: usize = 16;
const FEW_VALUES: usize = 4;

/// A command in one branch.
#[derive(Default)]
struct Expanded {
    assignments: Vec<(String, Items)>,
    words: Vec<Text>,
    input: Option<Text>,
    function: Option<Function>,
    /// The outcome of a test.
    holds: Option<bool>,
}

impl Shell {
    pub fn simple(
        &mut self,
        command: &SimpleCommand,
        line: usize,
        source: &Rc<Source>,
        branch: &Branch,
    ) -> Result<Outcomes, Mistake> {
        let mut outcomes = Vec::new();
        if self.adds_idle_flags(command) {
            for (way, expanded) in self.each(line, &Branch::default(), |it| it.command(command, source))? {
                self.carry_out(expanded, line, &way)?;
            }
            return Ok(vec![(branch.clone(), Some(true))]);
        }
        let mut assigned = Vec::new();
        for (way, expanded) in self.each(line, branch, |it| it.command(command, source))? {
            assigned.extend(expanded.assignments.iter().map(|(name, _)| name.clone()));
            outcomes.push((way.clone(), self.carry_out(expanded, line, &way)?));
        }
        assigned.iter().for_each(|name| self.variables.get_mut(name).into_iter().for_each(Variable::bound));
        Ok(outcomes)
    }

    /// Each flag that a branch adds to a list doubles its values. Once they are many, flags that hold no setting are
    /// added in every branch.
    fn adds_idle_flags(&self, command: &SimpleCommand) -> bool {
        let items = command.prefix.as_ref().filter(|_| command.word_or_name.is_none()).map(|prefix| &prefix.0[..]);
        let Some([Item::AssignmentWord(assignment, word)]) = items else { return false };
        let name = assignment.name.to_string();
        let value = word.value.split_once('=').map_or("", |(_, value)| value);
        let mut words = value.split([' ', '\n', '"', '\'', '(', ')']).filter(|word| !word.is_empty());
        let appends =
            assignment.append || words.next().is_some_and(|first| first.trim_matches(['$', '{', '}']) == name);
        appends
            && self.variables.get(&name).is_some_and(|variable| variable.values().count() >= FEW_VALUES)
            && launch::hold_no_setting(&words.map(|word| Text::new(0, word)).collect::<Vec<_>>())
    }

    fn carry_out(&mut self, command: Expanded, line: usize, branch: &Branch) -> Result<Option<bool>, Mistake> {
        let Expanded { assignments, words, input, function, holds } = command;
        let name = words.first().map(Text::spelled).unwrap_or_default();
        let arguments = words.get(1..).unwrap_or_default();
        let operands: Vec<_> = arguments.iter().map(Text::spelled).filter(|word| !word.starts_with('-')).collect();
        if let Some(function) = function {
            return self.call(&function, assignments, arguments, line, branch);
        }
        match name.as_str() {
            "" => assignments.into_iter().for_each(|(name, value)| self.assign(&name, value, branch)),
            _ if DECLARING.contains(&name.as_str()) => {
                if name != "export" && name != "readonly" && !arguments.iter().any(|word| word.spelled() == "-g") {
                    assignments.iter().for_each(|(name, _)| self.make_local(name));
                    for name in operands.iter().filter(|_| name == "local") {
                        self.make_local(name);
                        self.set(name, branch, Items::default());
                    }
                }
                assignments.into_iter().for_each(|(name, value)| self.assign(&name, value, branch));
            }
            _ if QUIET.contains(&name.as_str()) => {}
            "false" => return Ok(Some(false)),
            "[" | "test" => return Ok(holds),
            "exit" => self.exits.push(branch.clone()),
            "return" if self.locals.is_empty() => self.exits.push(branch.clone()),
            "return" => self.leaving.leave(Leave::Function, branch),
            "break" => self.leaving.leave(Leave::Loop, branch),
            "continue" => self.leaving.leave(Leave::Round, branch),
            "unset" => operands.iter().for_each(|name| self.set(name, branch, Items::default())),
            "set" if arguments.first().is_some_and(|first| first.spelled() == "--") => {
                self.set(ALL_ARGUMENTS, branch, Items::of(arguments[1..].to_vec()))
            }
            "set" => {}
            "shift" => self.shift(operands.first().and_then(|count| count.parse().ok()).unwrap_or(1), line, branch)?,
            "read" | "getopts" | "mapfile" | "readarray" => {
                self.read(&name, arguments, input, line, branch);
                return Ok(None);
            }
            _ if holds.is_some() => return Ok(holds),
            _ => {
                self.run_program(&words, input, assignments, branch)?;
                if name == "exec" && !arguments.is_empty() {
                    self.exits.push(branch.clone());
                }
                return Ok(None);
            }
        }
        Ok(Some(true))
    }

    fn assign(&mut self, name: &str, value: Items, branch: &Branch) {
        let (subject, text) = (format!("${name}"), value.get("0").cloned().unwrap_or_default());
        let is_option = text.as_unknown().is_some_and(|it| {
            let name = it.spelling.trim_start_matches(['$', '{']);
            it.default.is_none() && (name.starts_with(|c: char| c.is_ascii_digit()) || name.starts_with("OPTARG"))
        });
        let earlier = self.variables.get(name).map(|known| known.read(&Branch::default(), &self.work));
        let (default, branch) = match earlier {
            // `[ -z "$X" ] && X=v` is `X=${X:-v}`.
            None if branch.value_of(&subject) == Some("") && value.0.len() == 1 => (text, branch.without(&subject)),
            // So is `X=v`, and then `X=$2` in the branch that parses an option.
            Some(Ok(Some(earlier))) if is_option && !branch.is_certain() => {
                (earlier.get("0").cloned().unwrap_or_default(), Branch::default())
            }
            _ => return self.set(name, branch, value),
        };
        let either = Text::unknown(default.line(), &subject, &format!("{subject}:-"), Some(default));
        self.set(name, &branch, Items::of([either]));
    }

    fn make_local(&mut self, name: &str) {
        if let Some(locals) = self.locals.last_mut() {
            locals.push((name.to_owned(), self.variables.get(name).cloned()));
        }
    }

    fn shift(&mut self, count: usize, line: usize, branch: &Branch) -> Result<(), Mistake> {
        for (way, arguments) in self.each(line, branch, |it| it.variable(ALL_ARGUMENTS))? {
            let mut rest = arguments.as_ref().map(Items::texts).unwrap_or_default();
            let known = rest.iter().take(count).take_while(|text| !text.is_list()).count();
            if arguments.is_some() {
                self.set(ALL_ARGUMENTS, &way, Items::of(rest.split_off(known)));
            }
            self.shifts = self.shifts.saturating_add(count - known).min(u32::MAX as usize);
        }
        Ok(())
    }

    /// Only a here-document that goes whole into one variable is known.
    fn read(&mut self, builtin: &str, arguments: &[Text], input: Option<Text>, line: usize, branch: &Branch) {
        let words: Vec<_> = arguments.iter().map(Text::spelled).collect();
        let is_name = |word: &&String| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let names: Vec<_> = words.iter().rev().take_while(is_name).collect();
        let is_array = words.iter().any(|word| word.starts_with('-') && word.ends_with('a'));
        for name in &names {
            let value = match input.as_ref().filter(|_| builtin == "read" && names.len() == 1) {
                Some(input) if is_array => Items::of(input.split_at_blanks()),
                Some(input) => Items::of([input.trimmed()]),
                None => Items::of([computed(line, &format!("${name}"))]),
            };
            self.set(name, branch, value);
        }
    }

    fn call(
        &mut self,
        function: &Function,
        assignments: Vec<(String, Items)>,
        arguments: &[Text],
        line: usize,
        branch: &Branch,
    ) -> Result<Option<bool>, Mistake> {
        // A function that calls itself, as one that retries does, has shown what it runs.
        if self.calling.contains(function) || self.calling.len() + self.strings >= MAX_CALLS {
            return Ok(None);
        }
        let mark = self.leaving.mark();
        self.locals.push(Vec::new());
        self.calling.push(function.clone());
        for (name, value) in assignments.into_iter().chain([(ALL_ARGUMENTS.to_owned(), Items::of(arguments.to_vec()))])
        {
            self.make_local(&name);
            self.set(&name, branch, value);
        }
        let outcomes = self.compound(&function.0.0, line, &function.0.1, branch)?;
        let has_returned = self.leaving.mark() > mark;
        self.leaving.resume(mark, Leave::Function);
        self.calling.pop();
        for (name, earlier) in self.locals.pop().into_iter().flatten().rev() {
            match earlier {
                Some(earlier) => self.variables.insert(name, earlier),
                None => self.variables.remove(&name),
            };
        }
        Ok(if let ([(_, only)], false) = (&outcomes[..], has_returned) { *only } else { None })
    }

    fn run_program(
        &mut self,
        words: &[Text],
        input: Option<Text>,
        assignments: Vec<(String, Items)>,
        branch: &Branch,
    ) -> Result<(), Mistake> {
        let script = launch::script_in(words, input).filter(|_| self.calling.len() + self.strings < MAX_CALLS);
        // A string that is only unknown would expand to itself again.
        let script = script.filter(|script| script.as_unknown().is_none());
        let Some(source) = script.and_then(|script| Source::of_text(&script).ok()).map(Rc::new) else {
            self.work.add(self.exits.len() * 256);
            if !branch.avoiding(&self.exits).is_empty() {
                self.launches.extend(Launch::of(words, branch));
            }
            return Ok(());
        };
        self.work.add(source.tokens.len() * 256);
        self.strings += 1;
        let run = |shell: &mut Self| {
            assignments.into_iter().for_each(|(name, value)| shell.set(&name, branch, value));
            shell.run(&source, branch)
        };
        let outcome = if words[0].spelled() == "eval" { run(self) } else { self.subshell(run) };
        self.strings -= 1;
        outcome
    }
}

impl Expander<'_> {
    fn command(&mut self, command: &SimpleCommand, source: &Source) -> Result<Expanded, Halt> {
        let mut expanded = Expanded::default();
        let prefix = command.prefix.iter().flat_map(|prefix| &prefix.0);
        let suffix = || command.suffix.iter().flat_map(|suffix| &suffix.0);
        for item in prefix.clone() {
            if let Item::AssignmentWord(assignment, word) = item {
                let assigned = self.assignment(assignment, word, source)?;
                expanded.assignments.push(assigned);
            }
        }
        let Some(first) = command.word_or_name.as_ref().map(|word| source.word(word)) else { return Ok(expanded) };
        self.own.clear();
        if suffix().next().is_none()
            && let flag = self.string(&first)?
            && let Some(default) = flag.as_unknown().map(|it| it.default.as_ref().map(Text::spelled))
            && default.is_some_and(|default| default == "true" || default == "false")
        {
            // `if $USE_FP16; then`
            expanded.holds = self.equals(&flag, &Text::new(0, "true"))?;
            expanded.words.push(flag);
            return Ok(expanded);
        }
        self.settles = true;
        expanded.words = self.fields(&first)?;
        let name = expanded.words.first().map(Text::spelled).unwrap_or_default();
        if let Some(function) = self.shell.functions.get(&name) {
            expanded.function = function.read(self.branch, &self.shell.work)?;
        }
        let (is_test, declares) = (name == "[" || name == "test", DECLARING.contains(&name.as_str()));
        self.settles = !is_test && !declares && expanded.function.is_none();
        // Of these only `: ${X:=v}` has an effect, and reading their variables would split the branch for nothing.
        let is_idle =
            |word: &Word| expanded.function.is_none() && QUIET.contains(&name.as_str()) && !word.value.contains(":=");
        let mut words = Vec::new();
        for item in prefix.filter(|item| matches!(item, Item::IoRedirect(_))).chain(suffix()) {
            match item {
                Item::AssignmentWord(assignment, word) if declares => {
                    let assigned = self.assignment(assignment, word, source)?;
                    expanded.assignments.push(assigned);
                }
                Item::Word(word) | Item::AssignmentWord(_, word) if is_idle(word) => {}
                Item::Word(word) | Item::AssignmentWord(_, word) => words.extend(self.fields(&source.word(word))?),
                Item::IoRedirect(redirect) => expanded.input = self.input(redirect, source)?.or(expanded.input.take()),
                Item::ProcessSubstitution(..) => words.push(computed(first.line(0), "$?")),
            }
        }
        if is_test {
            expanded.holds = self.test(&words[..words.len().saturating_sub(usize::from(name == "["))])?;
        }
        expanded.words.extend(words);
        Ok(expanded)
    }

    fn assignment(&mut self, assignment: &Assignment, word: &Word, source: &Source) -> Result<(String, Items), Halt> {
        let word = source.word(word);
        let (name, key) = match &assignment.name {
            AssignmentName::VariableName(name) => (name, None),
            AssignmentName::ArrayElementName(name, key) => (name, Some(self.string(&Written::on(word.line(0), key))?)),
        };
        let earlier = if assignment.append || key.is_some() { self.variable(name)? } else { None };
        let mut items = earlier.unwrap_or_default();
        match &assignment.value {
            AssignmentValue::Scalar(value) => {
                let key = key.map_or("0".to_owned(), |key| key.spelled());
                let mut text = items.get(&key).filter(|_| assignment.append).cloned().unwrap_or_default();
                text.0.extend(self.string(&word.tail(&value.value))?.0);
                items.set(key, text);
            }
            AssignmentValue::Array(values) => {
                for ((key, value), written) in values.iter().zip(source.items(assignment)) {
                    match key {
                        Some(key) => {
                            let key = self.string(&Written::on(written.line(0), &key.value))?.spelled();
                            items.set(key, self.string(&written.tail(&value.value))?);
                        }
                        None => self.fields(&written)?.into_iter().for_each(|text| items.push(text)),
                    }
                }
            }
        }
        items.check_size(word.line(0))?;
        self.own.push((name.clone(), items.clone()));
        Ok((name.clone(), items))
    }
}
