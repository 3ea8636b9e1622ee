//! Picks the rows to replay out of a file of any size.

mod listed;
mod packing;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ckpt_audit_data::{Dataset, OwnedRow, Tokens};
use ckpt_audit_replay::{Marks, Row, Sequence, WARMUP};
use ckpt_audit_sdk::{Cutting, Fate, IGNORE_INDEX, Recipe, Value};

use super::ReplayOptions;
use super::course::Sampler;
use crate::Progress;
use listed::visit;
use packing::Packing;

/// What `--rows` asks for.
#[derive(Clone, Debug, PartialEq)]
pub enum RowChoice {
    Numbers(Vec<RangeInclusive<u64>>),
    /// As many of the longest rows as the steps take.
    Longest,
    /// Each row by itself, with no update.
    All,
}

impl FromStr for RowChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "longest" => return Ok(Self::Longest),
            "all" => return Ok(Self::All),
            _ => {}
        }
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (1 <= first && first <= last).then_some(first..=last)
        };
        let ranges: Option<_> = text.split(',').map(range).collect();
        ranges.map(Self::Numbers).ok_or("give line numbers from 1, such as 7,40-43, or the word longest or all")
    }
}

pub struct Rows {
    pub kept: Vec<Row>,
    pub total: u64,
    /// With a sampler, whether they are in its order, or why not.
    pub in_order: Option<Result<(), String>>,
}

pub struct Wanted<'a> {
    choice: Option<&'a RowChoice>,
    /// How many rows the baseline's steps take.
    taken: usize,
    /// More than any run can take, with the steps that judging a fix may add.
    enough: usize,
    cuttings: [Cutting; 2],
    drops_empty: bool,
    sampler: Option<&'a Sampler>,
}

impl<'a> Wanted<'a> {
    /// `recipes` are the baseline's and the fix's.
    pub fn new(options: &'a ReplayOptions, recipes: [&Recipe; 2], sampler: Option<&'a Sampler>) -> Self {
        let size = |recipe: &Recipe, key| recipe.value(key).as_u64().map(|size| size as usize);
        let rows_of = |steps: usize| {
            recipes.map(|recipe| {
                let steps = steps.saturating_add(size(recipe, "warmup").unwrap_or(0));
                ["batch_size", "grad_accum"]
                    .map(|key| size(recipe, key).unwrap_or(1))
                    .into_iter()
                    .fold(steps, usize::saturating_mul)
            })
        };
        let most = rows_of(options.steps.get().saturating_mul(3).saturating_add(WARMUP));
        let dropped = recipes.map(|recipe| recipe.value("drop_rows").items().len());
        Self {
            choice: options.rows.as_ref(),
            taken: rows_of(options.steps.get())[0],
            enough: most[0].max(most[1]).saturating_add(dropped[0].max(dropped[1])),
            cuttings: recipes.map(Cutting::of),
            drops_empty: recipes[0].flag("drop_empty"),
            sampler,
        }
    }

    /// `recipe` is the one that says how they are packed.
    pub fn read(&self, data: &Dataset, recipe: &Recipe, progress: &dyn Progress) -> Result<Rows, String> {
        let is_each_alone = matches!(self.choice, Some(RowChoice::Longest | RowChoice::All));
        let packing = Packing::of(recipe)?.filter(|_| !is_each_alone);
        match packing.is_some() || self.sampler.is_some() {
            true => self.read_listed(data, progress, packing),
            false => self.read_once(data, progress),
        }
    }

    fn is_chosen(&self, number: u64) -> bool {
        match self.choice {
            Some(RowChoice::Numbers(ranges)) => ranges.iter().any(|range| range.contains(&number)),
            _ => true,
        }
    }

    /// Refuses a range of `--rows` that reaches past the `last` row, or that has none of those `found`.
    fn require_chosen(
        &self,
        data: &Dataset,
        last: u64,
        found: impl Iterator<Item = u64> + Clone,
    ) -> Result<(), String> {
        let Some(RowChoice::Numbers(ranges)) = self.choice else { return Ok(()) };
        let is_absent =
            |range: &&RangeInclusive<u64>| *range.end() > last || !found.clone().any(|number| range.contains(&number));
        ranges.iter().find(is_absent).map_or(Ok(()), |range| {
            Err(format!("{}: there is no row {}, and the last is {last}; change --rows", data.info().path, range.end()))
        })
    }

    fn read_once(&self, data: &Dataset, progress: &dyn Progress) -> Result<Rows, String> {
        let (mut kept, mut total, mut last) = (Vec::new(), 0, 0);
        let mut seen_of_kind = HashMap::new();
        visit(data, progress, |row| {
            (total, last) = (total + 1, row.number);
            let is_wanted = match self.choice {
                Some(_) => self.is_chosen(row.number),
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
        })?;

        self.require_chosen(data, last, kept.iter().map(|row| row.number))?;
        if self.choice == Some(&RowChoice::Longest) {
            keep_longest(&mut kept, self.taken);
        }
        Ok(Rows { kept, total, in_order: None })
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
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    let (label, target) = (class_of(&row), ["label", "labels"].iter().find_map(|key| number(row.fields.get(key))));
    let given = row.fields.get("token_type_ids").items().iter().map(Value::as_i64).collect::<Option<Vec<_>>>();
    let given = given.filter(|types| !types.is_empty() && target.is_some());
    let sequences = row.sequences.into_iter().map(|mut tokens| Sequence {
        types: tokens.marks.as_mut().map_or(given.clone(), |marks| marks.types.take()),
        side: tokens.side,
        input_ids: tokens.ids,
        labels: tokens.labels,
        attention_mask: tokens.attention,
        marks: tokens.marks.map(|it| Marks { starts: it.starts, ends: it.ends, positions: it.positions }),
    });
    Row { number: row.number, sequences: sequences.collect(), label, target, ..Row::default() }
}
