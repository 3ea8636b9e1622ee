//! Picks the rows to replay out of a file of any size.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::{ControlFlow, RangeInclusive};
use std::str::FromStr;

use ckpt_audit_data::{Dataset, OwnedRow, Tokens};
use ckpt_audit_replay::{Marks, Row, Sequence};
use ckpt_audit_sdk::{Cutting, Fate, IGNORE_INDEX, Recipe};

use super::ReplayOptions;
use crate::Progress;

/// What `--rows` asks for.
#[derive(Clone, Debug, PartialEq)]
pub enum RowChoice {
    Numbers(Vec<RangeInclusive<u64>>),
    /// As many of the longest rows as the steps take.
    Longest,
}

impl FromStr for RowChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "longest" {
            return Ok(Self::Longest);
        }
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (1 <= first && first <= last).then_some(first..=last)
        };
        let ranges: Option<_> = text.split(',').map(range).collect();
        ranges.map(Self::Numbers).ok_or("give line numbers from 1, such as 7,40-43, or the word longest")
    }
}

pub struct Rows {
    pub kept: Vec<Row>,
    pub total: u64,
}

pub struct Wanted<'a> {
    choice: Option<&'a RowChoice>,
    /// How many rows the baseline's steps take.
    taken: usize,
    /// More than any run can take, with the steps that judging a fix may add.
    enough: usize,
    cuttings: [Cutting; 2],
}

impl<'a> Wanted<'a> {
    /// `recipes` are the baseline's and the fix's.
    pub fn new(options: &'a ReplayOptions, recipes: [&Recipe; 2]) -> Self {
        let size = |recipe: &Recipe, key| recipe.value(key).as_u64().map(|size| size as usize);
        let taken = recipes.map(|recipe| {
            let factors = ["batch_size", "grad_accum"].map(|key| size(recipe, key).unwrap_or(1));
            factors.into_iter().fold(options.steps.get(), usize::saturating_mul)
        });
        let dropped = recipes.map(|recipe| recipe.value("drop_rows").items().len());
        Self {
            choice: options.rows.as_ref(),
            taken: taken[0],
            enough: taken[0].max(taken[1]).saturating_mul(3).saturating_add(dropped[0].max(dropped[1])),
            cuttings: recipes.map(Cutting::of),
        }
    }

    pub fn read(&self, data: &Dataset, progress: &dyn Progress) -> Result<Rows, String> {
        let path = data.info().path;
        let (mut kept, mut total, mut last) = (Vec::new(), 0, 0);
        let mut seen_of_kind = HashMap::new();
        progress.start(&format!("reading {path}"), data.size());
        let read = data.owned_rows(&|bytes| progress.advance(bytes), &mut |row| {
            (total, last) = (total + 1, row.number);
            let is_wanted = match self.choice {
                Some(RowChoice::Numbers(ranges)) => ranges.iter().any(|range| range.contains(&row.number)),
                Some(RowChoice::Longest) => true,
                // Dropping empty rows and alternating classes reach further into the file, so each kind is kept.
                None => {
                    let seen = seen_of_kind.entry(self.kind_of(&row)).or_insert(0);
                    *seen += 1;
                    *seen <= self.enough
                }
            };
            kept.extend(is_wanted.then(|| owned(row)));
            if self.choice == Some(&RowChoice::Longest) && kept.len() / 2 > self.taken {
                keep_longest(&mut kept, self.taken);
            }
            ControlFlow::Continue(())
        });
        read.map_err(|error| error.to_string())?;

        match self.choice {
            Some(RowChoice::Longest) => keep_longest(&mut kept, self.taken),
            Some(RowChoice::Numbers(ranges)) => {
                let is_absent = |range: &&RangeInclusive<u64>| {
                    *range.end() > last || !kept.iter().any(|row| range.contains(&row.number))
                };
                if let Some(range) = ranges.iter().find(is_absent) {
                    return Err(format!(
                        "{path}: there is no row {}, and the last is {last}; change --rows",
                        range.end()
                    ));
                }
            }
            None => {}
        }
        Ok(Rows { kept, total })
    }

    /// Its class, and whether it keeps a label under each recipe, and has one at all.
    fn kind_of(&self, row: &OwnedRow) -> (Option<bool>, [bool; 3]) {
        let sequences: Vec<_> = row.sequences.iter().map(Tokens::as_sequence).collect();
        let has_label = |labels: &[i64]| labels.iter().skip(1).any(|&label| label != IGNORE_INDEX);
        let is_supervised = |cutting: Cutting| match cutting.fate(&sequences) {
            Fate::Whole => sequences.iter().any(|sequence| has_label(sequence.labels)),
            Fate::Cut(parts) => {
                sequences.iter().zip(parts).any(|(sequence, kept)| has_label(&kept.of(sequence.labels)))
            }
            _ => false,
        };
        (class_of(row), [self.cuttings[0], self.cuttings[1], Cutting::default()].map(is_supervised))
    }
}

fn keep_longest(rows: &mut Vec<Row>, count: usize) {
    // Rows that were padded to one length differ in what they attend to.
    let length = |sequence: &Sequence| {
        (sequence.input_ids.len(), sequence.attention_mask.iter().flatten().filter(|&&bit| bit != 0).count())
    };
    rows.sort_by_cached_key(|row| (Reverse(row.sequences.iter().map(length).max()), row.number));
    rows.truncate(count);
}

fn class_of(row: &OwnedRow) -> Option<bool> {
    let label = row.fields.get("label");
    label.as_bool().or_else(|| label.as_f64().filter(|&number| number == 0.0 || number == 1.0).map(|n| n == 1.0))
}

fn owned(row: OwnedRow) -> Row {
    let (label, target) = (class_of(&row), ["label", "labels"].iter().find_map(|key| row.fields.get(key).as_f64()));
    let sequences = row.sequences.into_iter().map(|tokens| Sequence {
        side: tokens.side,
        input_ids: tokens.ids,
        labels: tokens.labels,
        attention_mask: tokens.attention,
        marks: tokens.marks.map(|it| Marks {
            starts: it.starts,
            ends: it.ends,
            types: it.types,
            positions: it.positions,
        }),
    });
    Row { number: row.number, sequences: sequences.collect(), label, target }
}
