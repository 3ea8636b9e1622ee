//! Rows, in the recipe's order, as padded micro-batches.

mod cut;
mod examples;
mod order;
mod tokens;

use ckpt_audit_sdk::text::grouped;

use crate::losses::Loss;
use crate::models::Sizes;
use crate::settings::Settings;
use crate::{Course, Error, Result, Row};
use examples::{Example, examples};
pub use order::Order;
use tokens::Padder;
pub use tokens::{Answers, Numbering, Target, Tokens};

/// A step's batches are all made before it starts, at about 30 bytes a token.
const MOST_TOKENS_A_STEP: usize = 1 << 25;

pub struct Batch {
    pub rows: Vec<u64>,
    /// Of a pair, the chosen sequence is followed by the rejected one.
    pub tokens: Tokens,
    /// For each line, whether it is chosen or labelled desirable.
    pub desirable: Vec<bool>,
    /// For KTO's estimate of the KL term: each prompt with the completion before it.
    pub mismatched: Option<Tokens>,
}

/// An endless run of steps.
pub struct Batches<'a> {
    pub order: Order<'a>,
    padder: Padder<'a>,
}

impl<'a> Batches<'a> {
    pub fn new(
        (rows, course): (&'a [Row], &Course),
        settings: &'a Settings,
        sizes: Sizes,
        pad: Option<i64>,
    ) -> Result<Self> {
        let pad = pad.filter(|&id| (0..sizes.vocabulary as i64).contains(&id)).unwrap_or(0) as u32;
        Ok(Self { order: Order::new(rows, course, settings)?, padder: Padder { settings, sizes, pad } })
    }

    pub fn of_step(&self, step: usize) -> Result<Vec<Batch>> {
        self.order.step(step).iter().map(|rows| self.of_rows(rows)).collect()
    }

    pub fn of_rows(&self, rows: &[&Row]) -> Result<Batch> {
        let (padder, settings) = (&self.padder, self.padder.settings);
        let (mut lines, mut length) = (Vec::new(), 0);
        for row in rows {
            for line in examples(row, settings.loss)? {
                padder.check(&line).map_err(|problem| Error::Data(format!("row {} {problem}", row.number)))?;
                length = length.max(padder.length_of(&line));
                lines.push(line);
                if (length * lines.len()).saturating_mul(settings.grad_accum) > MOST_TOKENS_A_STEP {
                    return Err(Error::Memory(format!(
                        "a step would hold over {} tokens; lower batch_size, grad_accum or max_length with --set",
                        grouped(MOST_TOKENS_A_STEP as u64)
                    )));
                }
            }
        }
        let mismatched = (settings.loss == Loss::Kto).then(|| {
            let before = lines.iter().cycle().skip(lines.len() - 1);
            let pairs: Vec<_> = lines.iter().zip(before).map(|(one, other)| one.with_answer_of(other)).collect();
            padder.pad(&pairs, padder.sizes.positions)
        });
        Ok(Batch {
            rows: rows.iter().flat_map(|row| row.numbers()).copied().collect(),
            tokens: padder.pad(&lines, None),
            desirable: lines.iter().map(|line: &Example| line.is_desirable).collect(),
            mismatched,
        })
    }
}
