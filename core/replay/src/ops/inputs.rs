//! What every layer takes from a micro-batch, put on the device once a pass.

use std::cell::OnceCell;

use ckpt_audit_compute::{Device, Precision, Tensor};

use super::rope::Rotation;
use crate::Result;
use crate::batch::Tokens;

pub struct Inputs<'a> {
    pub tokens: &'a Tokens,
    /// 1 or 0, as `[line, place]`.
    pub attended: Tensor,
    /// In the same shape, the first and the last place that each token sees under a causal mask.
    pub bounds: [Tensor; 2],
    /// 0, 1, 2 and so on, to a line's length.
    pub places: Tensor,
    /// What an encoder reads, where these tokens are its decoder's.
    pub source: Option<Box<Inputs<'a>>>,
    /// For layers that see everything before them, and for those with a window.
    rotations: [OnceCell<Rotation>; 2],
}

/// The whole numbers below `end`. They are exact in float32 up to 2^24, which no vocabulary or sequence exceeds.
pub fn counting(end: usize, device: &Device) -> Result<Tensor> {
    Ok(device.tensor(&(0..end).map(|at| at as f32).collect::<Vec<_>>(), &[end], Precision::F32)?)
}

impl<'a> Inputs<'a> {
    pub fn new(tokens: &'a Tokens, device: &Device) -> Result<Self> {
        let last = |at: usize| (at % tokens.length).max(tokens.prefixes[at / tokens.length].saturating_sub(1)) as f32;
        let (attended, first) =
            (tokens.attended.iter().map(|&it| it.into()), tokens.starts.iter().map(|&it| it as f32));
        let values: Vec<_> = attended.chain(first).chain((0..tokens.ids.len()).map(last)).collect();
        let tables = device.tensor(&values, &[3, tokens.lines(), tokens.length], Precision::F32)?;
        Ok(Self {
            tokens,
            attended: tables.get(0),
            bounds: [tables.get(1), tables.get(2)],
            places: counting(tokens.length, device)?,
            source: tokens.source.as_ref().map(|source| Self::new(source, device).map(Box::new)).transpose()?,
            rotations: Default::default(),
        })
    }

    /// The first layer of a kind to ask makes it for all.
    pub fn rotation(&self, is_local: bool, make: impl FnOnce() -> Result<Rotation>) -> Result<&Rotation> {
        let kept = &self.rotations[usize::from(is_local)];
        match kept.get() {
            Some(rotation) => Ok(rotation),
            None => make().map(|rotation| kept.get_or_init(|| rotation)),
        }
    }
}
