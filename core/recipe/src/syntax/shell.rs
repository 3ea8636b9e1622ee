//! A launch script, read for the flags of its commands. It knows quoting, variables, arrays and here-documents,
//! and treats what would have to be run, such as `$(...)`, as unknown.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::{COMPUTED, Document, MAX_COPIED, Mistake, Node};

/// Commands whose arguments are not those of a trainer.
const BYSTANDERS: &[&str] = &[
    "echo", "printf", "pip", "pip3", "mkdir", "cp", "mv", "rm", "cd", "git", "source", ".", "set", "module", "cat",
    "tee", "[", "[[", "test", "wget", "curl", "for",
];
const PREFIXES: &[&str] = &["export", "local", "declare", "readonly", "then", "else", "do", "if", "{", "-a"];

#[derive(Clone, Debug, Default)]
struct Word {
    line: usize,
    text: String,
}

pub(super) fn parse(text: &str) -> Result<Document, Mistake> {
    let mut script = Script { chars: text.chars().peekable(), line: 1, variables: HashMap::new(), copied: 0 };
    let mut document = Document::default();
    while script.chars.peek().is_some() {
        let words = script.command()?;
        if words.first().is_some_and(|program| !BYSTANDERS.contains(&program.text.as_str())) {
            add_command(&words, &mut document);
        }
    }
    Ok(document)
}

fn add_command(words: &[Word], document: &mut Document) {
    let is_flag = |word: &Word| word.text.starts_with("--") && word.text.len() > 2;
    let is_program = |word: &Word| word.text.ends_with(".py") || word.text.contains(".cli.");
    let is_key = |text: &str| {
        text.split('.')
            .all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphabetic() || "_+16".contains(c)))
    };
    let mut rest = words;
    while let [word, after @ ..] = rest {
        rest = after;
        let (key, value) = match word.text.split_once('=') {
            Some((key, value)) if is_flag(word) || is_key(key) => (key, Node::leaf(word.line, value)),
            _ if is_flag(word) => {
                let values;
                (values, rest) = rest.split_at(
                    rest.iter()
                        .take_while(|next| !is_flag(next) && !is_program(next) && !next.text.contains('='))
                        .count(),
                );
                let value = match without_extra_flags(&word.text, values) {
                    [] => Node::leaf(word.line, true),
                    [only] => Node::leaf(word.line, only.text.as_str()),
                    _ => Node::list(word.line, values.iter().map(|value| Node::leaf(0, value.text.as_str()))),
                };
                (word.text.as_str(), value)
            }
            // VideoChat2 and detectron take overrides as `optimizer.lr 2e-5`.
            _ if let ([value, after @ ..], true) = (rest, is_override(&word.text)) => {
                rest = after;
                (word.text.as_str(), Node::leaf(word.line, value.text.as_str()))
            }
            _ => {
                document.programs.push((word.line, word.text.clone()));
                continue;
            }
        };
        document.root.children.push(match key.strip_prefix("--no_").or(key.strip_prefix("--no-")) {
            Some(negated) => (format!("--{negated}"), Node::leaf(word.line, false)),
            None => (key.to_owned(), value),
        });
    }
}

/// In `--lr 2e-5 $EXTRA` the unknown word holds more flags. Only after a flag that takes a list may it be a value.
fn without_extra_flags<'a>(flag: &str, values: &'a [Word]) -> &'a [Word] {
    let takes_list = flag.contains("betas") || flag.contains("target");
    match values {
        [_, rest @ ..] if !takes_list && rest.iter().all(|word| word.text == COMPUTED) => &values[..1],
        _ => values,
    }
}

fn is_override(word: &str) -> bool {
    let name = word.rsplit('.').next().unwrap_or_default();
    !word.contains('/') && (crate::keys::recipe_key_of(name).is_some() || matches!(name, "fp16" | "bf16" | "use_lora"))
}

struct Script<'a> {
    chars: Peekable<Chars<'a>>,
    line: usize,
    variables: HashMap<String, Vec<Word>>,
    copied: usize,
}

impl Script<'_> {
    fn next(&mut self) -> Option<char> {
        self.chars.next().inspect(|&c| self.line += usize::from(c == '\n'))
    }

    fn take_while(&mut self, keep: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.chars.peek().is_some_and(|&c| keep(c)).then(|| self.next())?).collect()
    }

    /// The words of the next command. Assignments before it are stored.
    fn command(&mut self) -> Result<Vec<Word>, Mistake> {
        let mut words: Vec<Word> = Vec::new();
        let mut here_document = None;
        loop {
            self.take_while(|c| c != '\n' && c.is_whitespace());
            match self.chars.peek().copied() {
                None | Some('\n' | ';' | '|' | '&' | '(' | ')') => {
                    if matches!(self.next(), None | Some('\n')) || here_document.is_none() {
                        break;
                    }
                }
                Some('#') => _ = self.take_while(|c| c != '\n'),
                Some('<' | '>') => {
                    let operator = self.take_while(|c| "<>&-".contains(c));
                    self.take_while(|c| c == ' ');
                    let target = self.word()?.pop();
                    here_document = target.filter(|_| operator.trim_end_matches('-') == "<<").or(here_document);
                }
                // The number of a redirected stream, as in `2>&1`.
                Some('0'..='9') if self.chars.clone().nth(1) == Some('>') => _ = self.next(),
                _ if words.is_empty() && self.assignment()? => {}
                _ => {
                    words.extend(self.word()?);
                    if matches!(&words[..], [only] if PREFIXES.contains(&only.text.as_str())) {
                        words.clear();
                    }
                }
            }
        }
        if let Some(end) = here_document {
            let body = self.here_document(&end.text)?;
            if let [command, .., name] = &words[..]
                && command.text == "read"
            {
                self.variables.insert(name.text.clone(), body);
                words.clear();
            }
        }
        Ok(words)
    }

    /// Reads `NAME=value` or `NAME=(words)`, if that is what comes next.
    fn assignment(&mut self) -> Result<bool, Mistake> {
        let name: String = self.chars.clone().take_while(|&c| c.is_ascii_alphanumeric() || c == '_').collect();
        let after: String = self.chars.clone().skip(name.len()).take(2).collect();
        let appends = after == "+=";
        if name.is_empty() || !(appends || after.starts_with('=')) {
            return Ok(false);
        }
        self.chars.nth(name.len() + usize::from(appends));
        let mut words = if appends { self.variables.remove(&name).unwrap_or_default() } else { Vec::new() };
        if self.chars.next_if_eq(&'(').is_some() {
            loop {
                self.take_while(char::is_whitespace);
                match self.chars.peek() {
                    None | Some(')') => break,
                    Some('#') => _ = self.take_while(|c| c != '\n'),
                    Some(';' | '|' | '&' | '(' | '<' | '>') => _ = self.next(),
                    _ => words.extend(self.word()?),
                }
            }
        } else {
            // Variables hold lists of flags, which are split where they are used.
            words.extend(self.word()?);
        }
        self.variables.insert(name, words);
        Ok(true)
    }

    fn here_document(&mut self, end: &str) -> Result<Vec<Word>, Mistake> {
        let mut words = vec![self.blank()];
        while self.chars.peek().is_some() {
            if self.chars.clone().take_while(|&c| c != '\n').collect::<String>().trim() == end {
                self.take_while(|c| c != '\n');
                break;
            }
            while let Some(c) = self.next() {
                self.quoted_char(c, &mut words)?;
                if c == '\n' {
                    break;
                }
            }
        }
        words.retain(|word| !word.text.is_empty());
        Ok(words)
    }

    fn blank(&self) -> Word {
        Word { line: self.line, text: String::new() }
    }

    /// One word of the source. It is split at every space, quoted or not, since quotes often wrap a list of flags.
    fn word(&mut self) -> Result<Vec<Word>, Mistake> {
        let mut words = vec![self.blank()];
        while let Some(c) = self.chars.next_if(|&c| !c.is_whitespace() && !";|&()<>".contains(c)) {
            let line = self.line;
            match c {
                '\'' | '"' => loop {
                    match self.next().ok_or_else(|| (line, format!("the quote {c} is never closed")))? {
                        closing if closing == c => break,
                        inner if c == '"' || inner.is_whitespace() => self.quoted_char(inner, &mut words)?,
                        literal => append(&mut words, &literal.to_string()),
                    }
                },
                _ => self.quoted_char(c, &mut words)?,
            }
        }
        words.retain(|word| !word.text.is_empty());
        Ok(words)
    }

    fn quoted_char(&mut self, c: char, words: &mut Vec<Word>) -> Result<(), Mistake> {
        match c {
            // Editors leave spaces after a backslash, and the line is still meant to go on.
            '\\' if self.chars.clone().find(|&next| next != ' ' && next != '\t') == Some('\n') => {
                self.take_while(|next| next != '\n');
                self.next();
                words.push(self.blank());
            }
            '\\' => append(words, &self.next().map(String::from).unwrap_or_default()),
            '`' => {
                self.take_while(|next| next != '`');
                self.next();
                append(words, COMPUTED);
            }
            '$' => {
                let mut expanded = self.expansion()?.into_iter();
                match (expanded.next().unwrap_or_default(), words.last_mut()) {
                    // A flag is cited where it was written, not where its variable is used.
                    (first, Some(last)) if last.text.is_empty() => *last = first,
                    (first, _) => append(words, &first.text),
                }
                words.extend(expanded);
            }
            _ if c.is_whitespace() => words.push(self.blank()),
            _ => append(words, c.encode_utf8(&mut [0; 4])),
        }
        Ok(())
    }

    /// What follows a `$`.
    fn expansion(&mut self) -> Result<Vec<Word>, Mistake> {
        let line = self.line;
        let inside = match self.chars.peek() {
            Some(&open @ ('{' | '(')) => self.bracketed(open, if open == '{' { '}' } else { ')' }),
            Some('@' | '*') => self.next().into_iter().collect(),
            _ => self.take_while(|c| c.is_ascii_alphanumeric() || c == '_'),
        };
        let inside =
            inside.strip_prefix('{').map_or(inside.as_str(), |braced| braced.strip_suffix('}').unwrap_or(braced));
        let (name, rest) =
            inside.split_at(inside.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(inside.len()));
        let fallback = rest.trim_start_matches(':').strip_prefix(['-', '=']);
        let words = match (self.variables.get(name), fallback) {
            // The script's own arguments, passed on. It is read as if it was given none.
            _ if inside.starts_with(['@', '*']) => Vec::new(),
            (Some(words), _) if fallback.is_some() || matches!(rest, "" | "[@]" | "[*]") => words.clone(),
            (None, Some(fallback)) => fallback
                .trim_matches(['"', '\''])
                .split_whitespace()
                .map(|text| Word { line, text: text.to_owned() })
                .collect(),
            _ => vec![Word { line, text: COMPUTED.to_owned() }],
        };
        if rest.starts_with(":=") {
            self.variables.insert(name.to_owned(), words.clone());
        }
        self.copied += words.iter().map(|word| word.text.len() + 16).sum::<usize>();
        if self.copied > MAX_COPIED {
            Err((line, "its variables expand past the limit of 4 MiB".to_owned()))
        } else {
            Ok(words)
        }
    }

    /// From an opening bracket to the one that closes it.
    fn bracketed(&mut self, open: char, close: char) -> String {
        let (mut text, mut depth) = (String::new(), 0);
        while let Some(c) = self.next() {
            text.push(c);
            depth += i32::from(c == open) - i32::from(c == close);
            if depth == 0 {
                break;
            }
        }
        text
    }
}

fn append(words: &mut [Word], text: &str) {
    words.last_mut().into_iter().for_each(|word| word.text.push_str(text));
}
