//! One row token by token, so that people can see their mask.

use ckpt_audit_sdk::{Cutting, Fate, IGNORE_INDEX, Side};

use crate::record::{OwnedRow, Tokens};
use crate::text::Tokenizer;

/// A row as the model reads it.
#[derive(Clone, Debug, PartialEq)]
pub struct ShownRow {
    pub number: u64,
    /// The names of its columns.
    pub columns: Vec<String>,
    /// Empty when the row has images, or its columns fit no known layout.
    pub sequences: Vec<ShownSequence>,
}

/// A document, or one side of a preference pair.
#[derive(Clone, Debug, PartialEq)]
pub struct ShownSequence {
    pub side: Side,
    pub tokens: Vec<ShownToken>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ShownToken {
    pub id: i64,
    /// `None` without a tokenizer, or for an id that it lacks.
    pub text: Option<String>,
    /// `None` where the loss ignores it. In a faulty row it differs from the id.
    pub label: Option<i64>,
    /// Whether it has a label that the shift keeps, which the first token's is not. It may still be `cut`.
    pub supervised: bool,
    pub attended: bool,
    /// Whether it is lost to `max_length`, by itself or with its whole row.
    pub cut: bool,
    /// In a span row, whether an answer starts here, and whether one ends.
    pub span: [bool; 2],
}

impl ShownRow {
    pub(crate) fn new(row: OwnedRow, tokenizer: Option<&Tokenizer>, cutting: Cutting) -> Self {
        let fate = cutting.fate(&row.sequences.iter().map(Tokens::as_sequence).collect::<Vec<_>>());
        let show = |(index, tokens): (usize, &Tokens)| {
            let shown = tokens.ids.iter().enumerate().map(|(at, &id)| {
                let is_marked = |marks: &[f32]| marks.get(at).is_some_and(|&mark| mark != 0.0);
                let label = tokens.labels.get(at).copied().filter(|&label| label != IGNORE_INDEX);
                ShownToken {
                    id,
                    text: tokenizer.and_then(|tokenizer| tokenizer.text_of(id)),
                    label,
                    supervised: at > 0 && label.is_some() || tokens.marks.is_some(),
                    attended: tokens.attention.as_ref().is_none_or(|mask| mask.get(at).is_some_and(|&bit| bit != 0)),
                    cut: match &fate {
                        Fate::Cut(parts) => !parts[index].contains(at),
                        other => matches!(other, Fate::Dropped | Fate::Refused),
                    },
                    span: tokens.marks.as_ref().map_or([false; 2], |it| [is_marked(&it.starts), is_marked(&it.ends)]),
                }
            });
            let mut shown: Vec<_> = shown.collect();
            // A span row is mostly padding.
            while tokens.marks.is_some() && shown.pop_if(|last| !last.attended && last.span == [false; 2]).is_some() {}
            ShownSequence { side: tokens.side, tokens: shown }
        };
        let columns = row.fields.entries().iter().map(|(name, _)| name.clone()).collect();
        Self { number: row.number, columns, sequences: row.sequences.iter().enumerate().map(show).collect() }
    }
}
