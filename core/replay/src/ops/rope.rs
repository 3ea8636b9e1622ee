//! Rotary position embeddings.

use ckpt_audit_compute::{Device, Formula, Precision, Program, Tensor, Unrounded, formula};

use crate::Result;
use crate::batch::Tokens;
use crate::tape::{Forward, Var};

/// The angle that each pair of a head's values turns by from one position to the next.
pub struct Frequencies {
    pub radians: Vec<f32>,
    /// A factor on every sine and cosine.
    pub amplitude: f32,
}

/// Which of a head's values turn together. Any beyond the pairs stay as they are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pairing {
    /// Each of the first half with its place in the second.
    Halves,
    Neighbours,
    /// ChatGLM-6B's: one half of the head turns with the position, and the other with the position in the answer. It
    /// makes the angles in the model's dtype, from float16 frequencies.
    TwoPositions,
}

/// Cosines and sines as `[line or 1, 1, place, size]`. The sines carry the sign of transformers' `rotate_half`.
#[derive(Clone)]
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
    pairing: Pairing,
    pairs: usize,
    precision: Precision,
}

impl Frequencies {
    /// For heads of `size` values.
    pub fn rotation(
        &self,
        tokens: &Tokens,
        (pairing, size): (Pairing, usize),
        precision: Precision,
        device: &Device,
    ) -> Result<Rotation> {
        let (length, pairs) = (tokens.length, self.radians.len());
        let is_like_first = |line: &[u32]| line == &tokens.positions[..length];
        let are_alike = pairing != Pairing::TwoPositions && tokens.positions.chunks(length).all(is_like_first);
        let lines = if are_alike { 1 } else { tokens.lines() };
        let angle = |at: usize, column: usize| {
            let (pair, is_first) = match pairing {
                Pairing::Neighbours => (column / 2, column.is_multiple_of(2)),
                _ => (column % pairs, (column / pairs).is_multiple_of(2)),
            };
            let angle = match pairing {
                Pairing::TwoPositions => {
                    let position = [&tokens.positions, &tokens.answer_positions][column / (2 * pairs)][at];
                    precision.round(precision.round(position as f32) * Precision::F16.round(self.radians[pair]))
                }
                _ if column >= 2 * pairs => return None,
                _ => tokens.positions[at] as f32 * self.radians[pair],
            };
            Some((angle, is_first))
        };
        let table = |function: fn(f32) -> f32, first_sign: f32| {
            let value = |index: usize| match angle(index / size, index % size) {
                Some((angle, is_first)) => function(angle) * self.amplitude * if is_first { first_sign } else { 1.0 },
                None => function(0.0),
            };
            let values: Vec<_> = (0..lines * length * size).map(value).collect();
            device.tensor(&values, &[lines, 1, length, size], precision)
        };
        Ok(Rotation { cos: table(f32::cos, 1.0)?, sin: table(f32::sin, -1.0)?, pairing, pairs, precision })
    }
}

formula! { Rotate { direction: f32, precision: Precision } (x, swapped, cos, sin) -> [Each] {
    [(x * cos).round(precision) + (swapped * sin).round(precision) * direction]
} }

pub fn formulas() -> Vec<Box<dyn Program>> {
    vec![Rotate { direction: -1.0, precision: Precision::BF16 }.program()]
}

impl Rotation {
    fn turn(&self, x: &Tensor, direction: f32, precision: Precision) -> Result<Unrounded> {
        let ([.., size], pairs) = (x.sizes::<4>(), self.pairs);
        let swapped = if self.pairing == Pairing::Neighbours {
            let all = x.reshape(&[x.count() / 2, 2])?;
            Tensor::join(&[all.narrow(1, 1..2), all.narrow(1, 0..1)], 1)?.reshape(x.shape())?
        } else {
            let runs: &[usize] = if self.pairing == Pairing::Halves { &[1, 0] } else { &[1, 0, 3, 2] };
            let rest = Some(runs.len() * pairs..size).filter(|rest| !rest.is_empty());
            let runs = runs.iter().map(|run| run * pairs..(run + 1) * pairs).chain(rest);
            Tensor::join(&runs.map(|run| x.narrow(3, run)).collect::<Vec<_>>(), 3)?
        };
        Ok(Rotate { direction, precision }.of([x, &swapped, &self.cos, &self.sin]))
    }
}

impl Forward<'_> {
    pub fn rotate(&mut self, site: &str, x: &Var, rotation: &Rotation) -> Result<Var> {
        let (slot, rotation) = (x.slot, rotation.clone());
        let precision = slot.precision.promote(rotation.precision);
        let output = rotation.turn(&x.tensor, 1.0, precision)?;
        self.output((site, "rotated heads"), output, precision, slot.wants_gradient(), move |back, gradient| {
            back.give(slot, rotation.turn(&gradient, -1.0, precision)?)
        })
    }
}
