//! Rows, in the recipe's order, as padded micro-batches.

use std::borrow::Cow;

use ckpt_audit_sdk::text::grouped;
use ckpt_audit_sdk::{IGNORE_INDEX, Side};

use crate::cut::cut;
use crate::losses::Loss;
use crate::models::Sizes;
use crate::settings::{self, Settings};
use crate::{Error, Marks, Result, Row, Sequence};

/// Attention's work grows with the square of the length. Past this and the model's context, a row is an uncut file.
const LONGEST_ROW: usize = 1 << 16;
/// A step's batches are all made before it starts, at about 25 bytes a token.
const MOST_TOKENS_A_STEP: usize = 1 << 25;

/// Sequences padded on the right to one length, end to end.
#[derive(Default)]
pub struct Tokens {
    pub length: usize,
    pub ids: Vec<u32>,
    pub attended: Vec<bool>,
    /// What each position should predict: the label of the next.
    pub targets: Vec<Option<u32>>,
    /// Rows of the position table, and of the token type table.
    pub positions: Vec<u32>,
    pub types: Vec<u32>,
    /// Under the span loss, in place of the targets: whether an answer starts at each position, and whether one ends.
    pub marks: Option<Vec<[f32; 2]>>,
}

impl Tokens {
    pub fn supervised(&self) -> usize {
        self.marks.as_ref().map_or_else(|| self.targets.iter().flatten().count(), Vec::len)
    }
}

pub struct Batch {
    pub rows: Vec<u64>,
    /// For DPO, each chosen sequence is followed by its rejected one.
    pub tokens: Tokens,
    /// For each sequence, whether it is chosen or labelled desirable.
    pub desirable: Vec<bool>,
    /// For KTO's estimate of the KL term: each prompt with the completion before it.
    pub mismatched: Option<Tokens>,
}

/// Which rows each micro-batch has, going round without end.
pub struct Order<'a> {
    rows: Vec<Cow<'a, Row>>,
    settings: &'a Settings,
}

impl<'a> Order<'a> {
    pub fn new(rows: &'a [Row], settings: &'a Settings) -> Result<Self> {
        let longest = settings.max_length.unwrap_or(usize::MAX);
        let is_supervised = |it: &Sequence| {
            it.marks.is_some() || it.labels.iter().take(longest).skip(1).any(|&label| label != IGNORE_INDEX)
        };
        let kept = |row: &Cow<Row>| !settings.drop_empty || row.sequences.iter().any(is_supervised);
        let wanted = || rows.iter().filter(|row| !settings.drop_rows.contains(&row.number));
        let mut order: Vec<_> =
            wanted().filter_map(|row| cut(row, &settings.cutting).transpose()).collect::<Result<_>>()?;
        let are_all_too_long = order.is_empty();
        order.retain(kept);
        if order.is_empty() {
            return Err(Error::Data(match rows {
                [] => "it has no rows; give --data a file that has some".to_owned(),
                _ if wanted().next().is_none() => "drop_rows leaves no row; drop fewer".to_owned(),
                _ if are_all_too_long => {
                    format!("every row is too long for max_length={longest}, and is dropped; raise it")
                }
                _ => "no row has a supervised token, so drop_empty leaves none; check the labels and max_length".into(),
            }));
        }
        if settings.order == settings::Order::Balanced {
            order = alternate(order);
        }
        Ok(Self { rows: order, settings })
    }

    pub fn rows(&self, index: usize) -> impl Iterator<Item = &Row> {
        let size = self.settings.batch_size;
        (0..size).map(move |at| &*self.rows[(index * size + at) % self.rows.len()])
    }

    /// How many steps it takes to reach all of these rows, leaving aside any that are dropped.
    pub fn steps_to_reach(&self, numbers: &[u64]) -> usize {
        let places = numbers.iter().filter_map(|&number| self.rows.iter().position(|row| row.number == number));
        places.max().map_or(0, |last| last / (self.settings.batch_size * self.settings.grad_accum) + 1)
    }
}

/// An endless run of micro-batches.
pub struct Batches<'a> {
    pub order: Order<'a>,
    settings: &'a Settings,
    sizes: Sizes,
    pad: u32,
}

impl<'a> Batches<'a> {
    pub fn new(rows: &'a [Row], settings: &'a Settings, sizes: Sizes, pad: Option<i64>) -> Result<Self> {
        let pad = pad.filter(|&id| (0..sizes.vocabulary as i64).contains(&id)).unwrap_or(0) as u32;
        Ok(Self { order: Order::new(rows, settings)?, settings, sizes, pad })
    }

    /// How many micro-batches there are before they repeat, at most.
    pub fn period(&self) -> usize {
        self.order.rows.len()
    }

    pub fn of_step(&self, step: usize) -> Result<Vec<Batch>> {
        let count = self.settings.grad_accum;
        (0..count).map(|index| self.get(step % self.period() * count + index)).collect()
    }

    pub fn get(&self, index: usize) -> Result<Batch> {
        let (mut rows, mut sequences, mut desirable, mut length) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for row in self.order.rows(index) {
            rows.push(row.number);
            for (sequence, is_desirable) in self.examples(row)? {
                self.check(sequence).map_err(|problem| Error::Data(format!("row {} {problem}", row.number)))?;
                sequences.push(sequence);
                length = length.max(sequence.input_ids.len().min(self.settings.max_length.unwrap_or(usize::MAX)));
                if (length * sequences.len()).saturating_mul(self.settings.grad_accum) > MOST_TOKENS_A_STEP {
                    return Err(Error::Memory(format!(
                        "a step would hold over {} tokens; lower batch_size, grad_accum or max_length with --set",
                        grouped(MOST_TOKENS_A_STEP as u64)
                    )));
                }
                desirable.push(is_desirable);
            }
        }
        let mismatched = (self.settings.loss == Loss::Kto).then(|| {
            let before = sequences.iter().cycle().skip(sequences.len() - 1);
            let pairs: Vec<_> = sequences.iter().zip(before).map(|(one, other)| mismatch(one, other)).collect();
            self.pad(&pairs.iter().collect::<Vec<_>>(), self.sizes.positions)
        });
        Ok(Batch { rows, tokens: self.pad(&sequences, None), desirable, mismatched })
    }

    /// The row's sequences as the loss takes them, each with whether it is desirable.
    fn examples<'r>(&self, row: &'r Row) -> Result<Vec<(&'r Sequence, bool)>> {
        let side = |side| row.sequences.iter().find(|sequence| sequence.side == side);
        let pair = side(Side::Chosen).zip(side(Side::Rejected));
        let has_marks = row.sequences.iter().any(|sequence| sequence.marks.is_some());
        let wanted = match (self.settings.loss, pair, side(Side::Single), row.label) {
            (loss @ (Loss::CausalLm | Loss::Span), None, Some(_), _) if has_marks == (loss == Loss::Span) => {
                return Ok(row.sequences.iter().map(|it| (it, true)).collect());
            }
            (Loss::Span, ..) => {
                "span needs start_positions and end_positions, or a content, prompt and result_list with the model's vocab.txt"
            }
            (Loss::CausalLm, ..) => "causal-lm needs one text or one list of input_ids",
            (_, Some((chosen, rejected)), ..) => return Ok(vec![(chosen, true), (rejected, false)]),
            (Loss::Dpo, ..) => "dpo needs a chosen and a rejected sequence",
            (_, _, Some(single), Some(label)) => return Ok(vec![(single, label)]),
            _ => "KTO needs a completion with a true or false label, or a chosen and a rejected one",
        };
        let number = row.number;
        Err(Error::Data(format!(
            "row {number} does not fit the loss: {wanted}; fix its columns or use --set loss=NAME"
        )))
    }

    fn check(&self, sequence: &Sequence) -> std::result::Result<(), String> {
        let Sequence { input_ids, labels, attention_mask, .. } = sequence;
        let (count, vocabulary) = (input_ids.len(), self.sizes.vocabulary);
        let marks = sequence.marks.as_ref();
        let [types, positions] = marks.map_or([None; 2], |marks| [marks.types.as_ref(), marks.positions.as_ref()]);
        for (name, length) in [
            ("labels", Some(labels.len())),
            ("attention_mask values", attention_mask.as_ref().map(Vec::len)),
            ("start_positions", marks.map(|marks| marks.starts.len())),
            ("end_positions", marks.map(|marks| marks.ends.len())),
            ("token_type_ids", types.map(Vec::len)),
            ("position_ids", positions.map(Vec::len)),
        ] {
            if let Some(length) = length.filter(|&length| length != count) {
                return Err(format!("has {count} ids and {length} {name}; make them the same length"));
            }
        }
        let length = count.min(self.settings.max_length.unwrap_or(count));
        let mut used = input_ids[..length].iter().chain(labels[..length].iter().filter(|&&id| id != IGNORE_INDEX));
        if let Some(id) = used.find(|id| !(0..vocabulary as i64).contains(id)) {
            return Err(format!("holds {id}, and the embedding has {vocabulary} rows; use this model's tokenizer"));
        }
        if let Some(most) = self.sizes.positions.filter(|&most| length > most) {
            return Err(format!("has {length} tokens for {most} positions; use --set max_length={most}"));
        }
        let context = self.sizes.context;
        if length > context.max(LONGEST_ROW) {
            return Err(format!("has {length} tokens for a context of {context}; use --set max_length={context}"));
        }
        for (name, ids, rows) in
            [("token_type_ids", types, self.sizes.types), ("position_ids", positions, self.sizes.positions)]
        {
            let Some((ids, rows)) = ids.zip(rows) else { continue };
            if let Some(id) = ids[..length].iter().find(|id| !(0..rows as i64).contains(id)) {
                return Err(format!("holds {id} in its {name}, and their table has {rows} rows; correct the row"));
            }
        }
        Ok(())
    }

    fn pad(&self, sequences: &[&Sequence], limit: Option<usize>) -> Tokens {
        let longest = sequences.iter().map(|sequence| sequence.input_ids.len()).max();
        let length = [longest, self.settings.max_length, limit].into_iter().flatten().min().unwrap_or(0).max(1);
        // Ids were checked up to `max_length`. A mismatched pair can bring later ones forward.
        let known = |id: &i64| u32::try_from(*id).ok().filter(|&id| (id as usize) < self.sizes.vocabulary);
        let mut tokens = Tokens { length, ..Tokens::default() };
        for (sequence, at) in sequences.iter().flat_map(|sequence| (0..length).map(move |at| (sequence, at))) {
            let id = sequence.input_ids.get(at).and_then(known);
            tokens.ids.push(id.unwrap_or(self.pad));
            let marks = sequence.marks.as_ref();
            tokens.attended.push(id.is_some_and(|id| match &sequence.attention_mask {
                Some(mask) => mask[at] != 0,
                // With no mask ERNIE hides its pad token, and a decoder hides nothing.
                None => marks.is_none() || id != self.pad,
            }));
            // PaddleNLP's collator pads each of a span row's columns with 0.
            let entry = |ids: &Vec<i64>| ids.get(at).map_or(0, |&id| id as u32);
            tokens.positions.push(marks.and_then(|marks| marks.positions.as_ref()).map_or(at as u32, entry));
            tokens.types.push(marks.and_then(|marks| marks.types.as_ref()).map_or(0, entry));
            if let Some(Marks { starts, ends, .. }) = marks {
                tokens.marks.get_or_insert_default().push([starts, ends].map(|it| it.get(at).copied().unwrap_or(0.0)));
            }
            tokens.targets.push(sequence.labels.get(at + 1).filter(|_| at + 1 < length).and_then(known));
        }
        tokens
    }
}

/// Desirable and undesirable rows in turn. The smaller class repeats, so that every pair has both.
fn alternate(rows: Vec<Cow<Row>>) -> Vec<Cow<Row>> {
    let (good, bad): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.label == Some(true));
    if good.is_empty() || bad.is_empty() {
        return rows;
    }
    (0..good.len().max(bad.len())).flat_map(|at| [good[at % good.len()], bad[at % bad.len()]]).cloned().collect()
}

/// The prompt of `one` with the completion of `other`. A completion runs from the first label to the last.
fn mismatch(one: &Sequence, other: &Sequence) -> Sequence {
    let is_label = |label: &i64| *label != IGNORE_INDEX;
    let prompt = ..one.labels.iter().position(is_label).unwrap_or(one.labels.len());
    let end = other.labels.iter().rposition(is_label).map_or(0, |last| last + 1);
    let completion = other.labels.iter().position(is_label).unwrap_or(0)..end;
    let join = |one: &[i64], other: &[i64]| [&one[prompt], &other[completion.clone()]].concat();
    Sequence {
        side: Side::Single,
        input_ids: join(&one.input_ids, &other.input_ids),
        labels: join(&one.labels, &other.labels),
        attention_mask: one.attention_mask.as_ref().map(|mask| [&mask[prompt], &vec![1; completion.len()]].concat()),
        marks: None,
    }
}
