//! Expands words as the shell would in one branch.

use brush_parser::ParserOptions;
use brush_parser::ast::{Command, CommandPrefixOrSuffixItem as Item, IoRedirect};
use brush_parser::word::{self, BraceExpressionMember, BraceExpressionOrText, WordPiece, WordPieceWithSource};

use super::Shell;
use super::source::{Source, Written, is_shallow};
use super::text::{Items, Piece, Text};
use crate::syntax::branches::{Branch, Halt};
use crate::syntax::{MAX_COPIED, too_large};

/// The parser reads a byte in about the time that it takes to copy this many.
const WORK_OF_A_BYTE: usize = 16;
const MAX_BRACE_ITEMS: usize = 64;

pub(super) struct Expander<'a> {
    pub shell: &'a Shell,
    pub branch: &'a Branch,
    /// Whether `${X:-v}` is `v`, as in a program's arguments, or still anything, as in a condition.
    pub settles: bool,
    /// What `${X:=v}` and arithmetic have assigned, to be stored once the statement has its values.
    pub assigned: Vec<(String, Items)>,
    /// What the command's own assignments have given so far, which the next of them sees.
    pub own: Vec<(String, Items)>,
}

/// The words that one written word becomes.
#[derive(Default)]
struct Fields {
    done: Vec<Text>,
    open: Option<Text>,
    size: usize,
}

impl Fields {
    fn push(&mut self, text: Text, splits: bool) {
        self.size += text.0.len() * size_of::<(usize, Piece)>();
        if !splits {
            return self.open.get_or_insert_default().0.extend(text.0);
        }
        for (line, piece) in text.0 {
            match piece.is_blank() {
                true => self.done.extend(self.open.take()),
                false => self.open.get_or_insert_default().0.push((line, piece)),
            }
        }
    }
}

impl Expander<'_> {
    /// A command's or a loop's word, which may be several or none.
    pub fn fields(&mut self, word: &Written) -> Result<Vec<Text>, Halt> {
        let Some(alternatives) = brace_alternatives(word.text) else { return self.expand(word, true, false) };
        let mut fields = Vec::new();
        for alternative in alternatives {
            fields.extend(self.expand(&Written::on(word.line(0), &alternative), true, false)?);
        }
        Ok(fields)
    }

    /// A word that is not split, such as an assignment's value.
    pub fn string(&mut self, word: &Written) -> Result<Text, Halt> {
        Ok(Text::join(&self.expand(word, false, false)?))
    }

    /// What a redirection gives a command to read, if it is in the script.
    pub fn input(&mut self, redirect: &IoRedirect, source: &Source) -> Result<Option<Text>, Halt> {
        Ok(Some(match redirect {
            IoRedirect::HereString(_, word) => self.string(&source.word(word))?,
            IoRedirect::HereDocument(_, here) if here.requires_expansion => {
                Text::join(&self.expand(&source.word(&here.doc), false, true)?)
            }
            IoRedirect::HereDocument(_, here) => literal(&source.word(&here.doc), 0, &here.doc.value),
            _ => return Ok(None),
        }))
    }

    fn expand(&mut self, word: &Written, splits: bool, is_document: bool) -> Result<Vec<Text>, Halt> {
        if !word.text.is_empty() && !word.text.contains(['$', '`', '\\', '"', '\'']) {
            return Ok(vec![literal(word, 0, word.text)]);
        }
        self.shell.work.add(word.text.len() * WORK_OF_A_BYTE);
        let parse = if is_document { word::parse_heredoc } else { word::parse };
        let Some(pieces) = is_shallow(word.text).then(|| parse(word.text, &ParserOptions::default()).ok()).flatten()
        else {
            return Ok(vec![computed(word.line(0), word.text)]);
        };
        let mut fields = Fields::default();
        self.add(word, &pieces, splits, &mut fields)?;
        self.shell.work.add(fields.size / WORK_OF_A_BYTE);
        fields.done.extend(fields.open);
        Ok(fields.done)
    }

    fn add(
        &mut self,
        word: &Written,
        pieces: &[WordPieceWithSource],
        splits: bool,
        to: &mut Fields,
    ) -> Result<(), Halt> {
        for WordPieceWithSource { piece, start_index: start, end_index: end } in pieces {
            let (line, spelling) = (word.line(*start), word.text.get(*start..*end).unwrap_or("$?"));
            let expanded = match piece {
                WordPiece::DoubleQuotedSequence(inner) | WordPiece::GettextDoubleQuotedSequence(inner) => {
                    // Quotes make a word even of nothing, except of an array with no items.
                    if !spelling.contains('@') {
                        to.push(Text::default(), false);
                    }
                    self.add(word, inner, false, to)?;
                    continue;
                }
                WordPiece::ParameterExpansion(expression) => self.parameter(expression, line, spelling)?,
                WordPiece::ArithmeticExpression(sum) => match self.arithmetic(&Written::on(line, &sum.value))? {
                    Some(number) => vec![Text::new(line, &number.to_string())],
                    None => vec![computed(line, spelling)],
                },
                WordPiece::CommandSubstitution(script) | WordPiece::BackquotedCommandSubstitution(script) => {
                    let before = spelling.find(script.as_str()).unwrap_or_default();
                    let output = self.output(&literal(word, start + before, script))?;
                    vec![output.unwrap_or_else(|| computed(line, &format!("$({script})")))]
                }
                plain => {
                    let text = match plain {
                        WordPiece::Text(text) => literal(word, *start, text),
                        WordPiece::SingleQuotedText(text) => literal(word, start + 1, text),
                        WordPiece::AnsiCQuotedText(text) => Text::new(line, &text.replace("\\n", "\n")),
                        WordPiece::EscapeSequence(text) => Text::new(line, text.get(1..).unwrap_or_default()),
                        _ => Text::new(line, spelling),
                    };
                    to.push(text, false);
                    continue;
                }
            };
            for (index, text) in expanded.into_iter().enumerate() {
                if index > 0 {
                    to.done.extend(to.open.take());
                }
                to.push(if self.settles { text.settled(self.branch) } else { text }, splits);
            }
            if to.size > MAX_COPIED {
                return Err(too_large(line).into());
            }
        }
        Ok(())
    }

    /// What `$(echo ...)` and `$(cat <<EOF ...)` give. No other command's output is known.
    fn output(&mut self, script: &Text) -> Result<Option<Text>, Halt> {
        let spelled = script.spelled();
        let is_plain = ["echo ", "cat <<"].iter().any(|start| spelled.trim_start().starts_with(start));
        let Some(source) = is_plain.then(|| Source::of_text(script).ok()).flatten() else { return Ok(None) };
        let [list] = &source.program.complete_commands[..] else { return Ok(None) };
        let [only] = &list.0[..] else { return Ok(None) };
        let ([Command::Simple(command)], []) = (&only.0.first.seq[..], &only.0.additional[..]) else { return Ok(None) };
        let mut output = Vec::new();
        for item in command.suffix.iter().flat_map(|suffix| &suffix.0) {
            match item {
                Item::Word(word) if word.value == "-n" || word.value == "-e" => {}
                Item::Word(word) | Item::AssignmentWord(_, word) => output.extend(self.fields(&source.word(word))?),
                Item::IoRedirect(redirect) => output.extend(self.input(redirect, &source)?),
                Item::ProcessSubstitution(..) => return Ok(None),
            }
        }
        let mut output = Text::join(&output);
        while output.0.pop_if(|(_, piece)| *piece == Piece::Char('\n')).is_some() {}
        Ok(Some(output))
    }
}

/// Something that may be different each time that it is written.
pub(super) fn computed(line: usize, spelling: &str) -> Text {
    Text::unknown(line, if spelling.starts_with('$') { spelling } else { "$?" }, &format!("{spelling}:{line}"), None)
}

/// `text`, which stands in `word` from byte `start` on. A continued line's end is dropped.
fn literal(word: &Written, start: usize, text: &str) -> Text {
    let continues =
        |at: usize| text[at..].starts_with("\\\n") || text[at..].starts_with('\n') && text[..at].ends_with('\\');
    let kept = text.char_indices().filter(|(at, _)| !continues(*at));
    Text(kept.map(|(at, c)| (word.line(start + at), Piece::Char(c))).collect())
}

/// The words that `{a,b}` and `{1..3}` stand for.
fn brace_alternatives(text: &str) -> Option<Vec<String>> {
    let may_expand = text.contains('{') && (text.contains(',') || text.contains("..")) && is_shallow(text);
    alternatives(&may_expand.then(|| word::parse_brace_expansions(text, &ParserOptions::default()).ok())???)
        .filter(|words| words.len() > 1)
}

fn alternatives(parts: &[BraceExpressionOrText]) -> Option<Vec<String>> {
    let mut words = vec![String::new()];
    for part in parts {
        let mut endings = Vec::new();
        match part {
            BraceExpressionOrText::Text(text) => endings.push(text.clone()),
            BraceExpressionOrText::Expr(members) => {
                for member in members {
                    match member {
                        BraceExpressionMember::Child(child) => endings.extend(alternatives(child)?),
                        BraceExpressionMember::NumberSequence { start, end, increment: 1 }
                            if start <= end && start.abs_diff(*end) < MAX_BRACE_ITEMS as u64 =>
                        {
                            endings.extend((*start..=*end).map(|number| number.to_string()))
                        }
                        _ => endings.push("$?".to_owned()),
                    }
                }
            }
        }
        if words.len() * endings.len() > MAX_BRACE_ITEMS {
            return Some(vec!["$?".to_owned(); 2]);
        }
        words = words.iter().flat_map(|word| endings.iter().map(move |ending| format!("{word}{ending}"))).collect();
    }
    Some(words)
}
