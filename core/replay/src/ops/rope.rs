//! Rotary position embeddings.

use candle_core::{D, Device, Tensor};

use crate::Result;
use crate::kernel::{Formula, formula};
use crate::precision::Precision;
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
            let angles = (0..length).flat_map(|at| self.radians.iter().map(move |radians| at as f32 * radians));
            let values = angles.map(|angle| precision.round(function(angle) * self.amplitude)).collect();
            let half = Tensor::from_vec(values, (length, self.radians.len()), device)?;
            Tensor::cat(&[&(&half * f64::from(first_sign))?, &half], 1)
        };
        Ok(Rotation { cos: table(f32::cos, 1.0)?, sin: table(f32::sin, -1.0)?, precision })
    }
}

formula! { Rotate { direction: f32, precision: Precision } (x, swapped, cos, sin) -> 1 {
    [(x * cos).round(precision) + (swapped * sin).round(precision) * direction]
} }

impl Rotation {
    fn turn(&self, x: &Tensor, direction: f32, precision: Precision) -> Result<Tensor> {
        let rows = x.reshape(((), x.dim(D::Minus1)?))?;
        let half = rows.dim(1)? / 2;
        let swapped =
            Tensor::cat(&[rows.narrow(1, half, half)?.contiguous()?, rows.narrow(1, 0, half)?.contiguous()?], 1)?;
        let [turned] = Rotate { direction, precision }.map([&rows, &swapped, &self.cos, &self.sin])?;
        Ok(turned.reshape(x.shape())?)
    }
}

impl Forward<'_> {
    pub fn rotate(&mut self, site: &str, x: &Var, rotation: &Rotation) -> Result<Var> {
        let (slot, rotation) = (x.slot, rotation.clone());
        let precision = slot.precision.promote(rotation.precision);
        let output = rotation.turn(&x.tensor, 1.0, precision)?;
        self.output((site, "rotated heads"), &output, precision, slot.wants_gradient(), move |back, gradient| {
            back.give(slot, rotation.turn(&gradient, -1.0, precision)?)
        })
    }
}
