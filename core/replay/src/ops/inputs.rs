//! What every layer takes from a micro-batch, put on the device once a pass.

use std::cell::OnceCell;

use ckpt_audit_compute::{Device, Precision, Tensor};

use super::rope::{Frequencies, Rotation};
use crate::Result;
use crate::batch::Tokens;

pub struct Inputs<'a> {
    pub tokens: &'a Tokens,
    /// 1 or 0, as `[sequence, position]`.
    pub attended: Tensor,
    /// 0, 1, 2 and so on, to a sequence's length.
    pub positions: Tensor,
    rotation: OnceCell<Rotation>,
}

/// The whole numbers below `end`. They are exact in float32 up to 2^24, which no vocabulary or sequence exceeds.
pub fn counting(end: usize, device: &Device) -> Result<Tensor> {
    Ok(device.tensor(&(0..end).map(|at| at as f32).collect::<Vec<_>>(), &[end], Precision::F32)?)
}

impl<'a> Inputs<'a> {
    pub fn new(tokens: &'a Tokens, device: &Device) -> Result<Self> {
        let flags: Vec<_> = tokens.attended.iter().copied().map(f32::from).collect();
        let attended = device.tensor(&flags, &[flags.len() / tokens.length, tokens.length], Precision::F32)?;
        Ok(Self { tokens, attended, positions: counting(tokens.length, device)?, rotation: OnceCell::new() })
    }

    /// The first layer to ask makes it for all.
    pub fn rotation(&self, frequencies: impl FnOnce() -> Frequencies, precision: Precision) -> Result<&Rotation> {
        if let Some(rotation) = self.rotation.get() {
            return Ok(rotation);
        }
        let rotation = frequencies().rotation(self.tokens.length, precision, self.positions.device())?;
        Ok(self.rotation.get_or_init(|| rotation))
    }
}
