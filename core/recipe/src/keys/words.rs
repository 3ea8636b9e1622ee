//! Names as whole words, so that `latest` does not hold "test", nor `target` "arg".

/// A name in lower case without its separators, and where its words begin and end.
pub(crate) struct Words {
    letters: String,
    bounds: Vec<usize>,
}

impl Words {
    /// Splits at separators, at digits and as in `SFTConfig`.
    pub fn of(name: &str) -> Self {
        let (mut letters, mut bounds) = (String::new(), Vec::new());
        let bytes = name.as_bytes();
        for (at, byte) in bytes.iter().enumerate().filter(|(_, byte)| byte.is_ascii_alphanumeric()) {
            let before = at.checked_sub(1).map_or(b' ', |before| bytes[before]);
            let leads_word = before.is_ascii_lowercase() || bytes.get(at + 1).is_some_and(u8::is_ascii_lowercase);
            if !before.is_ascii_alphanumeric()
                || before.is_ascii_digit() != byte.is_ascii_digit()
                || byte.is_ascii_uppercase() && leads_word
            {
                bounds.push(letters.len());
            }
            letters.push(byte.to_ascii_lowercase().into());
        }
        bounds.push(letters.len());
        Self { letters, bounds }
    }

    /// Whether one of `wanted`, which spaces set apart, is a word or several in a row.
    pub fn has(&self, wanted: &str) -> bool {
        wanted.split_whitespace().any(|word| {
            let ends_whole = |start: &usize| self.bounds.binary_search(&(start + word.len())).is_ok();
            self.bounds.iter().any(|start| self.letters[*start..].starts_with(word) && ends_whole(start))
        })
    }

    /// What is left without the `unwanted` words.
    pub fn without(&self, unwanted: &str) -> String {
        let words = self.bounds.windows(2).map(|bounds| &self.letters[bounds[0]..bounds[1]]);
        words.filter(|word| !is_among(word, unwanted)).collect()
    }
}

/// Whether `word` is one of `list`, which spaces set apart.
pub(crate) fn is_among(word: &str, list: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}
