//! A row as its loss takes it.

use std::borrow::Cow;

use ckpt_audit_sdk::{IGNORE_INDEX, Side};

use crate::losses::Loss;
use crate::{Error, Result, Row, Sequence};

/// One line of a micro-batch.
pub struct Example<'a> {
    /// One, unless the row is packed. None sees another.
    pub documents: Cow<'a, [Sequence]>,
    pub is_desirable: bool,
    /// A classifier's answer.
    pub target: f64,
}

pub fn examples(row: &Row, loss: Loss) -> Result<Vec<Example<'_>>> {
    let line = |documents, is_desirable| Example { documents, is_desirable, target: row.target.unwrap_or(0.0) };
    let alone = |sequence, is_desirable| line(std::slice::from_ref(sequence).into(), is_desirable);
    let side = |side| row.sequences.iter().find(|sequence| sequence.side == side);
    let pair = side(Side::Chosen).zip(side(Side::Rejected));
    let has_marks = row.sequences.iter().any(|sequence| sequence.marks.is_some());
    let wanted = match (loss, pair, side(Side::Single), row.label) {
        (Loss::CausalLm, None, Some(_), _) if !has_marks => return Ok(vec![line((&row.sequences).into(), true)]),
        (Loss::CausalLm, ..) => "causal-lm needs one text or one list of input_ids",
        (Loss::Span, None, Some(_), _) if has_marks => {
            return Ok(row.sequences.iter().map(|window| alone(window, true)).collect());
        }
        (Loss::Span, ..) => {
            "span needs start_positions and end_positions, or a content, prompt and result_list with the model's vocab.txt"
        }
        (Loss::Seq2Seq, None, Some(single), _) => return Ok(vec![alone(single, true)]),
        (Loss::Seq2Seq, ..) => "seq2seq needs a prompt and a completion, or input_ids and labels",
        (Loss::Classes, None, Some(single), _) if row.target.is_some() => return Ok(vec![alone(single, true)]),
        (Loss::Classes, ..) => "classification needs a text or input_ids, and one number as its label",
        (_, Some((chosen, rejected)), ..) => return Ok(vec![alone(chosen, true), alone(rejected, false)]),
        (Loss::Kto | Loss::KtoPair, _, Some(single), Some(label)) => return Ok(vec![alone(single, label)]),
        (Loss::Kto | Loss::KtoPair, ..) => {
            "KTO needs a completion with a true or false label, or a chosen and a rejected one"
        }
        _ => &format!("{} needs a chosen and a rejected sequence", loss.name()),
    };
    let number = row.number;
    Err(Error::Data(format!("row {number} does not fit the loss: {wanted}; fix its columns or use --set loss=NAME")))
}

impl Example<'_> {
    /// Its prompt with the completion of `other`. A completion runs from the first label to the last.
    pub fn with_answer_of(&self, other: &Self) -> Self {
        let (one, other) = (&self.documents[0], &other.documents[0]);
        let is_label = |label: &i64| *label != IGNORE_INDEX;
        let prompt = ..one.labels.iter().position(is_label).unwrap_or(one.labels.len());
        let end = other.labels.iter().rposition(is_label).map_or(0, |last| last + 1);
        let completion = other.labels.iter().position(is_label).unwrap_or(0)..end;
        let join = |one: &[i64], other: &[i64]| [&one[prompt], &other[completion.clone()]].concat();
        let joined = Sequence {
            side: Side::Single,
            input_ids: join(&one.input_ids, &other.input_ids),
            labels: join(&one.labels, &other.labels),
            attention_mask: one.attention_mask.as_ref().map(|it| [&it[prompt], &vec![1; completion.len()]].concat()),
            ..Sequence::default()
        };
        Self { documents: vec![joined].into(), ..*self }
    }
}

impl Row {
    /// The lines of the file that it holds.
    pub fn numbers(&self) -> &[u64] {
        if self.packed.is_empty() { std::slice::from_ref(&self.number) } else { &self.packed }
    }

    /// Each of the file's rows that it holds. Rows that were run together into one sequence stay so.
    pub(crate) fn unpacked(&self) -> Vec<Cow<'_, Self>> {
        if self.packed.len() != self.sequences.len() {
            return vec![Cow::Borrowed(self)];
        }
        let alone = |(&number, sequence): (&u64, &Sequence)| {
            Cow::Owned(Self { number, sequences: vec![sequence.clone()], packed: Vec::new(), ..*self })
        };
        self.packed.iter().zip(&self.sequences).map(alone).collect()
    }

    /// What is left when these rows of the file are dropped.
    pub(super) fn without(&self, dropped: &[u64]) -> Option<Cow<'_, Self>> {
        let is_kept = |row: &Self| !row.numbers().iter().any(|number| dropped.contains(number));
        if is_kept(self) {
            return Some(Cow::Borrowed(self));
        }
        let kept = self.unpacked().into_iter().filter(|row| is_kept(row));
        let (packed, sequences): (Vec<_>, _) = kept.map(|row| (row.number, row.sequences[0].clone())).unzip();
        Some(Cow::Owned(Self { number: *packed.first()?, sequences, packed, ..*self }))
    }

    /// Whether the loss has anything to learn from its first `longest` tokens.
    pub(super) fn is_supervised(&self, loss: Loss, longest: usize) -> bool {
        let shift = usize::from(loss != Loss::Seq2Seq);
        let has_label = |it: &Sequence| it.labels.iter().take(longest).skip(shift).any(|&label| label != IGNORE_INDEX);
        matches!(loss, Loss::Span | Loss::Classes) || self.sequences.iter().any(has_label)
    }
}
