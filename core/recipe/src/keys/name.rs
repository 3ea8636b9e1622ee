//! One row of a table of names: what configs call a setting, and how they spell its values.

use super::words::is_among;

/// Stands for every word that the row does not list.
pub(crate) const OTHERWISE: &str = "*";
/// The meaning of a word that changes nothing.
pub(crate) const NOTHING: &str = "";

/// Lists are words with spaces between them.
#[derive(Clone, Copy)]
pub(crate) struct Name {
    /// A recipe's key or a switch.
    pub key: &'static str,
    /// Each is `name`, or `section.name`.
    pub spellings: &'static str,
    /// Words, and the value that they mean. With none, the value is read as it stands.
    pub meanings: &'static [(&'static str, &'static str)],
    /// Whether other things have the name too, so that it counts only at the top or in a section about training.
    pub is_vague: bool,
    /// Whether it counts only in its framework's configs. There it hides every other reading of the name.
    pub is_own: bool,
    /// With any word but these, the setting does not say all that the entry does, and the entry stays unused too.
    pub plain: Option<&'static str>,
}

pub(crate) const fn name(key: &'static str, spellings: &'static str) -> Name {
    Name { key, spellings, meanings: &[], is_vague: false, is_own: false, plain: None }
}

/// Names that in one framework mean something that a recipe has no setting for.
pub(crate) const fn no_setting(spellings: &'static str) -> Name {
    name("", spellings).meaning(&[(OTHERWISE, NOTHING)]).plain_only("").own()
}

impl Name {
    pub const fn meaning(self, meanings: &'static [(&'static str, &'static str)]) -> Self {
        Self { meanings, ..self }
    }

    pub const fn vague(self) -> Self {
        Self { is_vague: true, ..self }
    }

    pub const fn own(self) -> Self {
        Self { is_own: true, ..self }
    }

    pub const fn plain_only(self, words: &'static str) -> Self {
        Self { plain: Some(words), ..self }
    }

    /// What a value means that can be read as any of `words`.
    pub fn meaning_of(&self, words: &[&str]) -> Option<&'static str> {
        let listed = |word: &str| self.meanings.iter().find(|(list, _)| is_among(word, list));
        let otherwise = || listed(OTHERWISE).filter(|_| words != ["none"]);
        words.iter().find_map(|word| listed(word)).or_else(otherwise).map(|(_, meaning)| *meaning)
    }
}
