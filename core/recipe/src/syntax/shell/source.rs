//! Parses a script, and finds the line of each character of its words.

use brush_parser::ast::{Assignment, Program, Word};
use brush_parser::{ParseError, ParserOptions, Token, TokenizerError};

use super::text::Text;
use crate::syntax::Mistake;

/// The parser backtracks over brackets and `case`, in time that doubles with each level.
const MAX_BRACKETS: usize = 12;
const MAX_BLOCKS: usize = 64;
/// It also recurses once for each of these, in ways that no count of levels sees.
const MAX_OPENERS: usize = 20_000;

pub(super) struct Source {
    pub program: Program,
    pub tokens: Vec<Token>,
    chars: Vec<(usize, char)>,
}

/// A word before expansion, with the line of each byte.
pub(super) struct Written<'a> {
    pub text: &'a str,
    lines: Vec<usize>,
}

impl<'a> Written<'a> {
    pub fn on(line: usize, text: &'a str) -> Self {
        Self { text, lines: vec![line] }
    }

    pub fn line(&self, byte: usize) -> usize {
        self.lines.get(byte).or(self.lines.last()).copied().unwrap_or_default()
    }

    /// Its last part, such as an assignment's value.
    pub fn tail<'b>(&self, text: &'b str) -> Written<'b> {
        let skipped = self.text.len().saturating_sub(text.len());
        Written { text, lines: (0..text.len().max(1)).map(|byte| self.line(skipped + byte)).collect() }
    }
}

impl Source {
    pub fn of_file(text: &str) -> Result<Self, Mistake> {
        let mut chars = Vec::new();
        for (index, line) in text.lines().enumerate() {
            // Editors leave spaces after a backslash, and the line is still meant to go on.
            let line = if line.trim_end().ends_with('\\') { line.trim_end() } else { line };
            chars.extend(line.chars().chain(['\n']).map(|c| (index + 1, c)));
        }
        Self::parse(chars)
    }

    /// A string that is run, as by `eval`.
    pub fn of_text(text: &Text) -> Result<Self, Mistake> {
        Self::parse(text.written())
    }

    fn parse(mut chars: Vec<(usize, char)>) -> Result<Self, Mistake> {
        let last = chars.last().map_or(1, |(line, _)| *line);
        chars.push((last, '\n'));
        check_expansions(&chars)?;
        let options = ParserOptions::default();
        let tokenize = |chars: &[(usize, char)]| {
            let text: String = chars.iter().map(|(_, c)| c).collect();
            brush_parser::uncached_tokenize_str(&text, &options.tokenizer_options())
        };
        let mut tokens = tokenize(&chars);
        // The shell lets the end of the file end a here-document.
        if let Err(TokenizerError::UnterminatedHereDocuments(tag, _)) = &tokens {
            chars.extend(brush_parser::unquote_str(tag.trim()).chars().chain(['\n']).map(|c| (last, c)));
            tokens = tokenize(&chars);
        }
        let line = |index: usize| chars.get(index).map_or(last, |(line, _)| *line);
        let invalid = |line, cause: &str| (line, format!("this is not a valid shell script: {cause}"));
        let tokens = tokens.map_err(|error| match error {
            TokenizerError::UnterminatedSingleQuote(at) => (line(at.index), "the quote ' is never closed".to_owned()),
            TokenizerError::UnterminatedDoubleQuote(at) => (line(at.index), "the quote \" is never closed".to_owned()),
            error => invalid(last, &error.to_string()),
        })?;
        check_blocks(&tokens).map_err(|token| too_deep(line(token.location().start.index)))?;
        let program = brush_parser::parse_tokens(&tokens, &options).map_err(|error| match error {
            ParseError::ParsingNear(at) => invalid(line(at.index), "check it with `bash -n`"),
            _ => invalid(last, "it ends before a block or a command does"),
        })?;
        Ok(Self { program, tokens, chars })
    }

    pub fn line_at(&self, index: usize) -> usize {
        self.chars.get(index).or(self.chars.last()).map_or(0, |(line, _)| *line)
    }

    pub fn word<'a>(&self, word: &'a Word) -> Written<'a> {
        self.align(&word.value, word.loc.as_ref().map_or(0, |span| span.start.index))
    }

    /// The items of an array, which the syntax tree gives without their places.
    pub fn items(&self, assignment: &Assignment) -> Vec<Written<'_>> {
        let start = |token: &Token| token.location().start.index;
        let from = self.tokens.iter().position(|token| start(token) == assignment.loc.start.index);
        let after_name = self.tokens.iter().skip(from.map_or(usize::MAX, |from| from + 1));
        let inside = after_name.take_while(|token| !matches!(token, Token::Operator(text, _) if text == ")"));
        inside.filter(|token| matches!(token, Token::Word(..))).map(|it| self.align(it.to_str(), start(it))).collect()
    }

    /// A word is the source from `start` on, without what the parser drops, such as a continued line's end.
    fn align<'a>(&self, text: &'a str, start: usize) -> Written<'a> {
        let (mut rest, mut lines) = (self.chars.iter().skip(start), Vec::new());
        for c in text.chars() {
            let line = rest.find(|(_, found)| *found == c).map_or(self.line_at(start), |(line, _)| *line);
            lines.extend(std::iter::repeat_n(line, c.len_utf8()));
        }
        if lines.is_empty() { Written::on(self.line_at(start), text) } else { Written { text, lines } }
    }
}

fn too_deep(line: usize) -> Mistake {
    (line, "this nests too deeply to be read; give the settings with --set".to_owned())
}

fn check_expansions(chars: &[(usize, char)]) -> Result<(), Mistake> {
    let mut openers = chars.iter().filter(|(_, c)| "({[!&|".contains(*c));
    openers.nth(MAX_OPENERS).map_or(Ok(()), |(line, _)| Err(too_deep(*line)))
}

/// Whether a word or an expression may be given to the parser.
pub(super) fn is_shallow(text: &str) -> bool {
    let mut depth = 0usize;
    text.chars().all(|c| {
        depth = (depth + usize::from("({[".contains(c))).saturating_sub(usize::from(")}]".contains(c)));
        depth <= MAX_BRACKETS / 2
    })
}

/// Gives the token at which the nesting is too deep.
fn check_blocks(tokens: &[Token]) -> Result<(), &Token> {
    let (mut brackets, mut cases, mut blocks, mut begins_command) = (0usize, 0usize, 0usize, true);
    for (index, token) in tokens.iter().enumerate() {
        let (text, is_operator) = (token.to_str(), matches!(token, Token::Operator(..)));
        match text {
            "(" if is_operator => brackets += 1,
            ")" if is_operator => brackets = brackets.saturating_sub(1),
            "case" if begins_command => cases += 1,
            "esac" if begins_command => cases = cases.saturating_sub(1),
            "if" | "do" | "{" if begins_command => blocks += 1,
            "fi" | "done" | "}" if begins_command => blocks = blocks.saturating_sub(1),
            _ => {}
        }
        begins_command = is_operator || begins_command && ["then", "else", "do", "if", "{", "!"].contains(&text);
        // The parser panics on a stream's number that is too large for it.
        let is_redirected = tokens.get(index + 1).is_some_and(|next| {
            next.to_str().starts_with(['<', '>']) && next.location().start.index == token.location().end.index
        });
        let is_no_stream = is_redirected && text.chars().all(|c| c.is_ascii_digit()) && text.parse::<i32>().is_err();
        if brackets + cases > MAX_BRACKETS || blocks > MAX_BLOCKS || is_no_stream {
            return Err(token);
        }
    }
    Ok(())
}
