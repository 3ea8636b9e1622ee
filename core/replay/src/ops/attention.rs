//! Attention with shared key heads, as transformers' eager code or as `scaled_dot_product_attention`.
//!
//! The two differ in rounding: eager code stores the scores in the model's dtype, where they can overflow.

use candle_core::{D, DType, Tensor};

use crate::kernel::{self, Exponentials, Formula, Product, formula};
use crate::precision::Precision;
use crate::tape::{Forward, Var};
use crate::{Phase, Result};

/// Heads are taken together up to this many scores. None is kept: the backward pass computes them again.
pub const SCORES_AT_ONCE: usize = if cfg!(test) { 200 } else { 1 << 22 };

/// Paddle hides padding from an encoder by adding this to its scores.
const HIDDEN_FROM_ENCODER: f32 = -1e4;

/// Which positions a token attends to.
#[derive(Clone, Copy)]
pub enum Sees {
    /// Itself and those before it, up to this many in all.
    Past(Option<usize>),
    Everything,
}

pub struct Attention {
    pub site: String,
    pub scale: f32,
    pub sees: Sees,
    /// Whether even the eager code keeps scores in float32.
    pub upcasts: bool,
}

formula! { Mask { scale: f32, scores: Precision, masked: Precision } (raw, mask) -> 1 {
    [((raw.round(scores) * scale).round(scores) + mask).round(masked)]
} }

formula! { Share {} (exponential, total, kept) -> 1 { [exponential / total * kept] } }

formula! { ScoreGradient { scale: f32, scores: Precision } (to_weights, weights, mean) -> 1 {
    [(((to_weights - mean) * weights).round(scores) * scale).round(scores)]
} }

/// What the forward and the backward pass share.
struct Heads {
    /// `[sequence, key head, query heads of that key head * position, size]`.
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attended: Vec<bool>,
    sees: Sees,
    eager: bool,
    mask: Mask,
    /// The dtype that the softmax's result is stored in.
    weights: Precision,
}

/// Some key heads of one sequence.
struct Part {
    sequence: usize,
    first: usize,
    count: usize,
}

impl Part {
    fn of(&self, tensor: &Tensor) -> candle_core::Result<Tensor> {
        tensor.get(self.sequence)?.narrow(0, self.first, self.count)
    }
}

impl Heads {
    /// Calls `visit` with each part, its scores before scaling, and its attention weights.
    fn each_part(&self, mut visit: impl FnMut(&Part, &Tensor, &Tensor) -> Result<()>) -> Result<()> {
        let (sequences, heads, length, _) = self.keys.dims4()?;
        let at_once = (SCORES_AT_ONCE / (self.queries.dim(2)? * length)).max(1);
        for sequence in 0..sequences {
            let (mask, kept) = self.mask_of(&self.attended[sequence * length..][..length])?;
            for first in (0..heads).step_by(at_once) {
                let part = Part { sequence, first, count: at_once.min(heads - first) };
                let scores = part.of(&self.queries)?.matmul(&part.of(&self.keys)?.t()?)?;
                let [masked] = self.mask.map([&scores, &mask])?;
                let softmax = Exponentials::of(&masked)?;
                let [weights] = Share {}.map([&softmax.values, &softmax.total, &kept])?;
                visit(&part, &scores, &weights)?;
            }
        }
        Ok(())
    }

    /// The additive mask, and a factor for each position: the fused kernel gives 0 to one that sees nothing.
    fn mask_of(&self, attended: &[bool]) -> Result<(Tensor, Tensor)> {
        let (length, device) = (attended.len(), self.keys.device());
        let Sees::Past(window) = self.sees else {
            let mask = attended.iter().map(|&is_attended| if is_attended { 0.0 } else { HIDDEN_FROM_ENCODER });
            return Ok((
                Tensor::from_iter(mask, device)?.unsqueeze(0)?,
                Tensor::ones((length, 1), DType::F32, device)?,
            ));
        };
        let mut mask = vec![-self.mask.masked.largest(); length * length];
        let mut kept = vec![f32::from(self.eager); length];
        for (query, row) in mask.chunks_mut(length).enumerate() {
            for key in ((query + 1).saturating_sub(window.unwrap_or(length))..=query).filter(|&key| attended[key]) {
                (row[key], kept[query]) = (0.0, 1.0);
            }
        }
        Ok((Tensor::from_vec(mask, (length, length), device)?, Tensor::from_vec(kept, (length, 1), device)?))
    }

    /// The gradients of the queries, keys and values, given the output's in the shape of the queries.
    fn differentiate(&self, gradient: &Tensor) -> Result<[Vec<Tensor>; 3]> {
        let [mut to_queries, mut to_keys, mut to_values] = [Vec::new(), Vec::new(), Vec::new()];
        let Mask { scale, scores, .. } = self.mask;
        self.each_part(|part, _, weights| {
            let gradient = part.of(gradient)?;
            to_values.push(kernel::round(weights, self.weights)?.t()?.matmul(&gradient)?);
            let to_weights = kernel::round(&gradient.matmul(&part.of(&self.values)?.t()?)?, self.weights)?;
            let [weighted] = Product {}.map([&to_weights, weights])?;
            let mean = weighted.sum_keepdim(D::Minus1)?;
            let [to_scores] = ScoreGradient { scale, scores }.map([&to_weights, weights, &mean])?;
            to_queries.push(to_scores.matmul(&part.of(&self.keys)?)?);
            to_keys.push(to_scores.t()?.matmul(&part.of(&self.queries)?)?);
            Ok(())
        })?;
        Ok([to_queries, to_keys, to_values])
    }
}

impl Forward<'_> {
    /// Takes heads as `split_heads` gives them, and returns a row for each token. `hidden` is the dtype of the
    /// residual stream, which the mask is made in.
    pub fn attend(&mut self, attention: &Attention, inputs: [&Var; 3], hidden: Precision) -> Result<Var> {
        let &Attention { ref site, scale, sees, upcasts } = attention;
        let precision = self.settings.autocast.unwrap_or(inputs[2].slot.precision);
        let [queries, keys, values] = inputs.map(|input| self.cast(site, input, precision));
        let inputs = [queries?, keys?, values?];
        let (sequences, query_heads, length, size) = inputs[0].tensor.dims4()?;
        let eager = self.settings.eager_attention;
        let scores = if eager && !upcasts { precision } else { Precision::F32 };
        let heads = Heads {
            queries: inputs[0].tensor.reshape((sequences, inputs[1].tensor.dim(1)?, (), size))?,
            keys: inputs[1].tensor.clone(),
            values: inputs[2].tensor.clone(),
            attended: self.tokens.attended.clone(),
            sees,
            eager,
            mask: Mask { scale, scores, masked: scores.promote(hidden) },
            weights: if eager { precision } else { Precision::F32 },
        };

        let mut parts = Vec::new();
        heads.each_part(|part, raw, weights| {
            self.watch.see(Phase::Forward, site, "scores", raw, scores)?;
            parts.push(kernel::round(weights, heads.weights)?.matmul(&part.of(&heads.values)?)?);
            Ok(())
        })?;
        let output = Tensor::cat(&parts, 0)?.reshape((sequences, query_heads, length, size))?;
        let output = output.transpose(1, 2)?.reshape((sequences * length, ()))?;

        let wanted = inputs.iter().any(|input| input.slot.wants_gradient());
        self.output((site, "output"), &output, precision, wanted, move |back, gradient| {
            let gradient = gradient.reshape((sequences, length, query_heads, size))?.transpose(1, 2)?;
            let gradients = heads.differentiate(&gradient.reshape(heads.queries.shape())?)?;
            for (input, parts) in inputs.iter().zip(gradients) {
                back.give(input.slot, Tensor::cat(&parts, 0)?.reshape(input.tensor.shape())?)?;
            }
            Ok(())
        })
    }
}
