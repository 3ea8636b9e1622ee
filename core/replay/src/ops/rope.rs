//! Rotary position embeddings.

use ckpt_audit_compute::{Device, Formula, Precision, Program, Tensor, Unrounded, formula};

use crate::Result;
use crate::tape::{Forward, Var};

/// The angle that each pair of a head's values turns by from one position to the next.
pub struct Frequencies {
    pub radians: Vec<f32>,
    /// A factor on every sine and cosine.
    pub amplitude: f32,
}

/// Cosines and sines as `[position, size]`. The sines carry the sign of transformers' `rotate_half`.
#[derive(Clone)]
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
    precision: Precision,
}

impl Frequencies {
    pub fn rotation(&self, length: usize, precision: Precision, device: &Device) -> Result<Rotation> {
        let table = |function: fn(f32) -> f32, first_sign: f32| {
            let mut values = Vec::new();
            for at in 0..length {
                let half = self.radians.iter().map(|radians| function(at as f32 * radians) * self.amplitude);
                values.extend(half.clone().map(|value| value * first_sign).chain(half));
            }
            device.tensor(&values, &[length, 2 * self.radians.len()], precision)
        };
        Ok(Rotation { cos: table(f32::cos, 1.0)?, sin: table(f32::sin, -1.0)?, precision })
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
        let [.., size] = x.sizes::<4>();
        let swapped = Tensor::join(&[x.narrow(3, size / 2..size), x.narrow(3, 0..size / 2)], 3)?;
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
