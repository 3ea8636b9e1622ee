//! The shell's strings. Each character remembers its line, so a flag is cited where it was written.

use std::rc::Rc;

use crate::syntax::branches::{Blur, Branch, Question};
use crate::syntax::{MAX_COPIED, Mistake, too_large};

/// Arguments that only running the script would give.
pub(super) const ALL_ARGUMENTS: &str = "$@";

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Piece {
    Char(char),
    Unknown(Rc<Unknown>),
}

/// What comes from the environment, the script's arguments or a command's output.
#[derive(Debug, PartialEq)]
pub(super) struct Unknown {
    /// As it was written. It begins with `$`.
    pub spelling: String,
    /// The same for all that must be equal.
    pub subject: String,
    /// What it is when the user gives nothing.
    pub default: Option<Text>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Text(pub Vec<(usize, Piece)>);

impl Text {
    pub fn new(line: usize, text: &str) -> Self {
        Self(text.chars().map(|c| (line, Piece::Char(c))).collect())
    }

    pub fn unknown(line: usize, spelling: &str, subject: &str, default: Option<Self>) -> Self {
        let unknown = Unknown { spelling: spelling.to_owned(), subject: subject.to_owned(), default };
        Self(vec![(line, Piece::Unknown(Rc::new(unknown)))])
    }

    pub fn join(parts: &[Self]) -> Self {
        let mut joined = Self::default();
        for (index, part) in parts.iter().enumerate() {
            joined.0.extend((index > 0).then(|| (part.line(), Piece::Char(' '))));
            joined.0.extend_from_slice(&part.0);
        }
        joined
    }

    pub fn line(&self) -> usize {
        self.0.first().map_or(0, |(line, _)| *line)
    }

    pub fn known(&self) -> Option<String> {
        self.0.iter().map(|(_, piece)| if let Piece::Char(c) = piece { Some(*c) } else { None }).collect()
    }

    /// The unknown, if that is all that it is.
    pub fn as_unknown(&self) -> Option<&Unknown> {
        if let [(_, Piece::Unknown(unknown))] = &self.0[..] { Some(unknown) } else { None }
    }

    /// Whether it is unknown, and by its name a list of arguments rather than one value.
    pub fn is_list(&self) -> bool {
        const NAMES: &[&str] = &["args", "opts", "flags", "options", "params", "extra", "overrides", "arguments"];
        self.as_unknown().is_some_and(|Unknown { spelling, .. }| {
            let is_named = !spelling.starts_with("$(") && NAMES.iter().any(|it| spelling.to_lowercase().contains(it));
            is_named || ["$@", "$*", "${@", "${*"].iter().any(|it| spelling.starts_with(it)) || spelling.contains("[@]")
        })
    }

    /// Its characters with their lines, an unknown part as it was written.
    pub fn written(&self) -> Vec<(usize, char)> {
        let mut written = Vec::new();
        for (line, piece) in &self.0 {
            match piece {
                Piece::Char(c) => written.push((*line, *c)),
                Piece::Unknown(unknown) => written.extend(unknown.spelling.chars().map(|c| (*line, c))),
            }
        }
        written
    }

    pub fn spelled(&self) -> String {
        self.written().into_iter().map(|(_, c)| c).collect()
    }

    /// What a question about it is about.
    pub fn subject(&self) -> String {
        let subject = |(_, piece): &(usize, Piece)| match piece {
            Piece::Char(c) => c.to_string(),
            Piece::Unknown(unknown) => unknown.subject.clone(),
        };
        self.0.iter().map(subject).collect()
    }

    pub fn split_at_blanks(&self) -> impl Iterator<Item = Self> {
        self.0.split(|(_, piece)| piece.is_blank()).filter(|part| !part.is_empty()).map(|part| Self(part.to_vec()))
    }

    pub fn trimmed(&self) -> Self {
        let start = self.0.iter().take_while(|(_, piece)| piece.is_blank()).count();
        let end = self.0.iter().rposition(|(_, piece)| !piece.is_blank()).map_or(start, |last| last + 1);
        Self(self.0[start..end].to_vec())
    }

    /// With each unknown as the branch's conditions have shown it, or else as its default unless they rule that out.
    pub fn settled(&self, branch: &Branch) -> Self {
        let mut settled = Self::default();
        for (line, piece) in &self.0 {
            let value = if let Piece::Unknown(unknown) = piece { unknown.value(*line, branch) } else { None };
            match value {
                Some(value) => settled.0.extend(value.0),
                None => settled.0.push((*line, piece.clone())),
            }
        }
        settled
    }
}

impl Piece {
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Char(c) if c.is_whitespace())
    }
}

impl Unknown {
    fn value(&self, line: usize, branch: &Branch) -> Option<Text> {
        let default = self.default.as_ref().map(|default| default.settled(branch));
        let is_possible = |it: &Text| branch.answer(&Question::is(&self.subject, &it.spelled(), true)) != Some(false);
        default.filter(is_possible).or_else(|| branch.value_of(&self.subject).map(|value| Text::new(line, value)))
    }
}

/// A variable's value: an array's items with their keys. A string is an array of one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Items(pub Rc<Vec<(String, Text)>>);

impl Items {
    pub fn of(items: impl IntoIterator<Item = Text>) -> Self {
        Self(Rc::new(items.into_iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()))
    }

    pub fn texts(&self) -> Vec<Text> {
        self.0.iter().map(|(_, text)| text.clone()).collect()
    }

    pub fn get(&self, key: &str) -> Option<&Text> {
        self.0.iter().rfind(|(known, _)| known == key).map(|(_, text)| text)
    }

    pub fn push(&mut self, text: Text) {
        let key = self.0.len().to_string();
        Rc::make_mut(&mut self.0).push((key, text));
    }

    pub fn check_size(&self, line: usize) -> Result<(), Mistake> {
        let pieces: usize = self.0.iter().map(|(_, text)| text.0.len() + 1).sum();
        if pieces * size_of::<(usize, Piece)>() > MAX_COPIED { Err(too_large(line)) } else { Ok(()) }
    }

    pub fn set(&mut self, key: String, text: Text) {
        let items = Rc::make_mut(&mut self.0);
        match items.iter_mut().find(|(known, _)| *known == key) {
            Some(item) => item.1 = text,
            None => items.push((key, text)),
        }
    }
}

impl Blur for Items {
    /// A list of flags grows at its end, so the flags that both begin with are kept.
    fn blur(&self, other: &Self) -> Self {
        if self == other {
            return self.clone();
        }
        let words = |items: &Self| Text::join(&items.texts()).split_at_blanks().collect::<Vec<_>>();
        let (ours, theirs) = (words(self), words(other));
        let line = ours.last().or(theirs.last()).map_or(0, Text::line);
        let has_flags = ours.iter().chain(&theirs).any(|word| word.spelled().starts_with("--") || word.is_list());
        let mut shared: Vec<_> = ours.into_iter().zip(theirs).map_while(|(a, b)| (a == b).then_some(a)).collect();
        shared.retain(|word| word.spelled() != "$FLAGS");
        shared.push(Text::unknown(line, if has_flags { "$FLAGS" } else { "$?" }, &format!("blur:{line}"), None));
        if self.0.len() == 1 && other.0.len() == 1 { Self::of([Text::join(&shared)]) } else { Self::of(shared) }
    }
}
