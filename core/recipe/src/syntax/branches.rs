//! Follows every way that a script can go, without running it.
//!
//! A condition that cannot be decided is a [`Question`], and a [`Branch`] is a set of answers. A variable remembers
//! the branch of each write. A statement is evaluated as if all were known, and when it needs an answer that its branch
//! lacks it is evaluated again with each. So branches multiply only in the statements that depend on them.

use std::cell::Cell;
use std::rc::Rc;

use super::Mistake;

/// How many ways one statement is followed. Past that, what differs between them is unresolved.
const MAX_WAYS: usize = 256;
/// How many ways may lead into one block, which is read once for each.
const MAX_ENTRIES: usize = 16;
/// Loops and functions multiply, so a short script can spell hours of reading. The unit is about a byte copied.
const MAX_WORK: usize = 1 << 27;
const WORK_OF_A_STATEMENT: usize = 2048;

/// Whether `subject`, which only running the file would give, is `value`.
#[derive(Clone, Debug)]
pub(super) struct Question {
    subject: Rc<str>,
    value: Rc<str>,
    /// The answer that is followed first.
    likely: bool,
}

impl Question {
    pub fn is(subject: &str, value: &str, likely: bool) -> Self {
        Self { subject: subject.into(), value: value.into(), likely }
    }

    pub fn whether(condition: &str) -> Self {
        Self::is(condition, "true", true)
    }
}

/// Why an evaluation gave no value.
pub(super) enum Halt {
    Ask(Question),
    Mistake(Mistake),
}

impl From<Mistake> for Halt {
    fn from(mistake: Mistake) -> Self {
        Self::Mistake(mistake)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Branch {
    answers: Vec<(Question, bool)>,
    /// Whether it may not be split again.
    is_past_bound: bool,
}

impl Branch {
    pub fn with(&self, question: &Question, answer: bool) -> Self {
        Self { answers: [&self.answers[..], &[(question.clone(), answer)]].concat(), is_past_bound: false }
    }

    pub fn without(&self, subject: &str) -> Self {
        let answers = self.answers.iter().filter(|(question, _)| *question.subject != *subject);
        Self { answers: answers.cloned().collect(), is_past_bound: false }
    }

    pub fn is_certain(&self) -> bool {
        self.answers.is_empty()
    }

    pub fn answer(&self, question: &Question) -> Option<bool> {
        let mut about = self.answers.iter().filter(|(known, _)| known.subject == question.subject);
        about.find_map(|(known, is)| if known.value == question.value { Some(*is) } else { is.then_some(false) })
    }

    /// The answer, for which the evaluation may have to begin again. There is none past the bound.
    pub fn ask(&self, question: Question) -> Result<Option<bool>, Halt> {
        match self.answer(&question) {
            None if !self.is_past_bound => Err(Halt::Ask(question)),
            answer => Ok(answer),
        }
    }

    /// What a condition has shown `subject` to be.
    pub fn value_of(&self, subject: &str) -> Option<&str> {
        self.answers.iter().find(|(known, is)| *is && *known.subject == *subject).map(|(known, _)| &*known.value)
    }

    pub fn excludes(&self, other: &Self) -> bool {
        other.answers.iter().any(|(question, is)| self.answer(question) == Some(!is))
    }

    fn open_in<'a>(&self, other: &'a Self) -> impl Iterator<Item = &'a (Question, bool)> {
        other.answers.iter().filter(|(question, _)| self.answer(question).is_none())
    }

    fn implies(&self, other: &Self) -> bool {
        other.answers.iter().all(|(question, is)| self.answer(question) == Some(*is))
    }

    /// The parts of this branch that are in none of `ends`, such as those that have returned. An end that would split
    /// it too finely is left in, so that nothing that can run is lost.
    pub fn avoiding<'a>(&self, ends: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let mut ways = vec![self.clone()];
        for end in ends {
            let mut rest = Vec::new();
            for way in &ways {
                if way.excludes(end) {
                    rest.push(way.clone());
                    continue;
                }
                let mut nearer = way.clone();
                for (question, is) in way.open_in(end) {
                    rest.push(nearer.with(question, !is));
                    nearer = nearer.with(question, *is);
                }
            }
            if rest.len() <= MAX_ENTRIES {
                ways = rest;
            }
        }
        ways
    }
}

/// What `continue`, `break` and `return` leave. Each is inside the next.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Leave {
    Round,
    Loop,
    Function,
}

/// The branches that have left a block which is still being read.
#[derive(Default)]
pub(super) struct Leaving(Vec<(Leave, Branch)>);

impl Leaving {
    pub fn leave(&mut self, block: Leave, branch: &Branch) {
        self.0.push((block, branch.clone()));
    }

    /// The parts of `branch` that have not left.
    pub fn staying(&self, branch: &Branch) -> Vec<Branch> {
        branch.avoiding(self.0.iter().map(|(_, left)| left))
    }

    pub fn mark(&self) -> usize {
        self.0.len()
    }

    /// Takes up again the branches that have left `block` since `mark`.
    pub fn resume(&mut self, mark: usize, block: Leave) {
        self.0.extract_if(mark.., |(left, _)| *left <= block).for_each(drop);
    }
}

/// A value that can stand for several.
pub(super) trait Blur: Clone + PartialEq {
    /// What the two share, with the rest unresolved.
    fn blur(&self, other: &Self) -> Self;
}

/// Every write that some branch can still see, oldest first.
#[derive(Clone, Debug)]
pub(super) struct Variable<T>(Vec<(Branch, T)>);

impl<T> Default for Variable<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Blur> Variable<T> {
    pub fn write(&mut self, branch: &Branch, value: T) {
        self.0.retain(|(earlier, _)| !earlier.implies(branch));
        self.0.push((branch.clone(), value));
    }

    /// Past the bound on its values, makes them one in which what differs is unresolved.
    pub fn bound(&mut self) {
        if self.0.len() > MAX_WAYS / 2 {
            let blurred = self.values().cloned().reduce(|all, value| all.blur(&value));
            self.0 = Vec::from_iter(blurred.map(|value| (Branch::default(), value)));
        }
    }

    /// Its value in some branch, newest first.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().rev().map(|(_, value)| value)
    }

    /// `None` where it is not set.
    pub fn read(&self, branch: &Branch, work: &Work) -> Result<Option<T>, Halt> {
        work.add(self.0.len() * (1 + branch.answers.len()));
        let (mut seen, mut is_set) = (Vec::new(), false);
        for write in self.0.iter().rev().filter(|(written, _)| !branch.excludes(written)) {
            seen.push(write);
            is_set = branch.implies(&write.0);
            if is_set {
                break;
            }
        }
        let Some(((written, newest), older)) = seen.split_first() else { return Ok(None) };
        let is_same = is_set && older.iter().all(|(_, value)| value == newest);
        match branch.open_in(written).next() {
            Some((question, _)) if !is_same && !branch.is_past_bound => Err(Halt::Ask(question.clone())),
            _ => Ok(Some(older.iter().fold(newest.clone(), |all, (_, value)| all.blur(value)))),
        }
    }
}

/// The branches in which a condition holds, and those in which it does not.
#[derive(Default)]
pub(super) struct Split {
    pub yes: Vec<Branch>,
    pub no: Vec<Branch>,
}

/// Counts the work of reading one file.
#[derive(Default)]
pub(super) struct Work {
    done: Cell<usize>,
    questions: Cell<usize>,
}

impl Work {
    pub fn add(&self, amount: usize) {
        self.done.set(self.done.get().saturating_add(amount));
    }

    /// A question that has nothing to do with any other.
    pub fn new_question(&self) -> Question {
        self.questions.set(self.questions.get() + 1);
        Question::whether(&format!("#{}", self.questions.get()))
    }

    /// What `evaluate` gives in each part of `branch`, the likeliest first. It must change nothing.
    pub fn explore<T>(
        &self,
        line: usize,
        branch: &Branch,
        mut evaluate: impl FnMut(&Branch) -> Result<T, Halt>,
    ) -> Result<Vec<(Branch, T)>, Mistake> {
        let mut ways = vec![(branch.clone(), None)];
        while ways.iter().any(|(_, value)| value.is_none()) {
            let mut count = ways.len();
            for (mut way, value) in std::mem::take(&mut ways) {
                self.add(WORK_OF_A_STATEMENT * usize::from(value.is_none()));
                if self.done.get() > MAX_WORK {
                    let cause =
                        "its loops, functions and branches are too many to follow; give the settings with --set";
                    return Err((line, cause.to_owned()));
                }
                way.is_past_bound = count >= MAX_WAYS;
                match value.map_or_else(|| evaluate(&way), Ok) {
                    Ok(value) => ways.push((Branch { is_past_bound: false, ..way }, Some(value))),
                    Err(Halt::Mistake(mistake)) => return Err(mistake),
                    Err(Halt::Ask(question)) => {
                        count += 1;
                        ways.extend([question.likely, !question.likely].map(|is| (way.with(&question, is), None)));
                    }
                }
            }
        }
        Ok(ways.into_iter().filter_map(|(way, value)| Some((way, value?))).collect())
    }

    /// Sorts the parts of `branch` by a condition's outcome in each. One that is not known can be either.
    pub fn split(&self, branch: &Branch, mut outcomes: Vec<(Branch, Option<bool>)>) -> Split {
        if outcomes.len() > 1 && outcomes.iter().all(|(_, outcome)| *outcome == outcomes[0].1) {
            outcomes = vec![(branch.clone(), outcomes[0].1)];
        } else if outcomes.len() > MAX_ENTRIES {
            outcomes = vec![(branch.clone(), None)];
        }
        let (mut split, question) = (Split::default(), self.new_question());
        for (way, outcome) in outcomes {
            match outcome {
                Some(true) => split.yes.push(way),
                Some(false) => split.no.push(way),
                None => {
                    split.yes.push(way.with(&question, true));
                    split.no.push(way.with(&question, false));
                }
            }
        }
        split
    }
}

/// `and` when `decisive` is false and `or` when it is true, where a part may be unknown.
pub(super) fn any_is<T>(
    decisive: bool,
    parts: impl IntoIterator<Item = T>,
    mut decide: impl FnMut(T) -> Result<Option<bool>, Halt>,
) -> Result<Option<bool>, Halt> {
    let mut outcome = Some(!decisive);
    for part in parts {
        match decide(part)? {
            Some(is) if is == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => outcome = None,
        }
    }
    Ok(outcome)
}
