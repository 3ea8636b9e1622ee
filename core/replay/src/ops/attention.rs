//! Attention with shared key heads, as transformers' eager code or as `scaled_dot_product_attention`.
//!
//! The two differ in rounding. Eager code stores every result in the model's dtype, so its scores can overflow. The
//! fused kernels keep float32, and round only what goes into a product: the softmax's numerators, and its gradient.

use std::ops::Range;

use ckpt_audit_compute::formulas::{Exponentials, RowDots, Scale, Sum};
use ckpt_audit_compute::{Formula, Precision, Program, Tensor, Unrounded, formula};

use crate::Result;
use crate::places::split;
use crate::tape::{Forward, Var};
use crate::watch::{Seen, Watch};

/// The most positions whose scores are made together. Fewer would skip more of what a causal mask hides, and leave a
/// GPU idle.
const QUERIES_AT_ONCE: usize = 512;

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

formula! {
    /// A query sees the attended keys that lie up to `ahead` after it, and less than `behind` before it.
    Mask { scale: f32, scores: Precision, masked: Precision, hidden: f32, ahead: f32, behind: f32 }
    (raw, attended, query, key) -> [Each, RowMax] {
        let is_seen = attended * key.exceeds(query + ahead).one_minus() * (key + behind).exceeds(query);
        [((raw * scale).round(scores) + is_seen.one_minus() * hidden).round(masked); 2]
    }
}

formula! {
    /// A row whose scores are all at or below `floor` sees nothing, and gets 0.
    Share { floor: f32 } (numerator, total, largest) -> [Each] {
        [numerator / total * largest.exceeds(largest.constant(floor))]
    }
}

formula! { ScoreGradient { scale: f32, scores: Precision } (to_weights, weights, mean) -> [Each] {
    [((to_weights - mean) * weights).round(scores) * scale]
} }

pub fn formulas() -> Vec<Box<dyn Program>> {
    let (scale, scores) = (0.3, Precision::F16);
    vec![
        Mask { scale, scores, masked: Precision::BF16, hidden: -7.0, ahead: 0.0, behind: 1.0 }.program(),
        Share { floor: 0.5 }.program(),
        ScoreGradient { scale, scores }.program(),
    ]
}

/// What the forward and the backward pass share. A head here is one key head of one sequence.
struct Heads {
    /// `[head, query head of that head, position, size]`.
    queries: Tensor,
    /// `[head, position, size]`.
    keys: Tensor,
    values: Tensor,
    /// `[head, position]`.
    attended: Tensor,
    positions: Tensor,
    mask: Mask,
    share: Share,
    is_eager: bool,
    /// The dtype of the products' operands.
    precision: Precision,
    parts: Vec<Part>,
}

/// The scores of some heads, from some positions to others.
struct Part {
    heads: Range<usize>,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Part {
    /// Parts of at most `most` scores, where one query's allow that. They leave out the keys that `skips` hides.
    fn all([heads, group, length, _]: [usize; 4], skips: Sees, most: usize) -> Vec<Self> {
        let at_once = (most / (group * length)).clamp(1, QUERIES_AT_ONCE.min(length));
        let mut parts = Vec::new();
        for queries in split(length, at_once) {
            let keys = match skips {
                Sees::Past(window) => (queries.start + 1).saturating_sub(window.unwrap_or(length))..queries.end,
                Sees::Everything => 0..length,
            };
            let together = (most / (group * queries.len() * keys.len())).max(1);
            parts.extend(split(heads, together).map(|heads| Self {
                heads,
                queries: queries.clone(),
                keys: keys.clone(),
            }));
        }
        parts
    }

    /// Its share of a tensor that is shaped as the queries.
    fn of_queries(&self, tensor: &Tensor) -> Tensor {
        tensor.narrow(0, self.heads.clone()).narrow(2, self.queries.clone())
    }

    /// The same as one matrix for each head.
    fn rows_of(&self, tensor: &Tensor) -> Result<Tensor> {
        let [_, group, _, size] = tensor.sizes();
        Ok(self.of_queries(tensor).reshape(&[self.heads.len(), group * self.queries.len(), size])?)
    }

    fn set_rows(&self, tensor: &Tensor, rows: Unrounded) -> Result<()> {
        let target = self.of_queries(tensor);
        Ok(rows.exact()?.reshape(target.shape())?.copy_to(&target)?)
    }

    fn of_keys(&self, tensor: &Tensor) -> Tensor {
        tensor.narrow(0, self.heads.clone()).narrow(1, self.keys.clone())
    }

    fn add_to_keys(&self, tensor: &Tensor, more: Unrounded) -> Result<()> {
        let target = self.of_keys(tensor);
        Ok(Sum {}.of([&target, &more.exact()?]).round_into(&target)?)
    }
}

impl Heads {
    /// A part's softmax as its numerators, denominators and greatest scores, each one matrix for each head. The watch
    /// sees the scores before they are scaled.
    fn softmax(&self, part: &Part, numerators: Precision, (watch, site): (&mut Watch, &str)) -> Result<[Tensor; 3]> {
        let raw = part.rows_of(&self.queries)?.times(&part.of_keys(&self.keys).t());
        let raw = watch.store(site, Seen::Forward("scores"), raw, self.mask.scores)?;
        let [heads, rows, keys] = raw.sizes();
        let operands = [
            &raw.reshape(&[heads, rows / part.queries.len(), part.queries.len(), keys])?,
            &part.of_keys(&self.attended).unsqueeze(1).unsqueeze(1),
            &self.positions.narrow(0, part.queries.clone()).unsqueeze(1),
            &self.positions.narrow(0, part.keys.clone()),
        ];
        let [masked, largest] = self.mask.all(operands, self.mask.masked)?;
        let (masked, largest) = (masked.reshape(raw.shape())?, largest.reshape(&[heads, rows, 1])?);
        let [numerators, total] = Exponentials {}.all([&masked, &largest], numerators)?;
        Ok([numerators, total, largest])
    }

    /// In the shape of the queries.
    fn attend(&self, watch: &mut Watch, site: &str) -> Result<Tensor> {
        let (output, start) = (self.queries.device().blank(self.queries.shape(), Precision::F32)?, watch.mark());
        for part in &self.parts {
            let values = part.of_keys(&self.values);
            let rows = if self.is_eager {
                let softmax = self.softmax(part, Precision::F32, (watch, site))?;
                self.share.of(softmax.each_ref()).rounded(self.precision)?.times(&values)
            } else {
                let [numerators, total, largest] = self.softmax(part, self.precision, (watch, site))?;
                self.share.of([&numerators.times(&values).exact()?, &total, &largest])
            };
            part.set_rows(&output, rows)?;
        }
        watch.join_pieces(start, self.parts.len());
        Ok(output)
    }

    /// The gradients of the queries, keys and values, given the output's in the shape of the queries. Each comes with a
    /// factor that is still to be applied.
    fn differentiate(&self, gradient: &Tensor) -> Result<[(Tensor, f32); 3]> {
        let zeros = |like: &Tensor| like.device().zeros(like.shape(), Precision::F32);
        let [to_queries, to_keys, to_values] = [zeros(&self.queries)?, zeros(&self.keys)?, zeros(&self.values)?];
        let Mask { scale, scores, .. } = self.mask;
        // Eager code scales the scores' gradient, and the fused kernels scale its products.
        let (between, stored, scale, later) = match self.is_eager {
            true => (self.precision, scores, scale, 1.0),
            false => (Precision::F32, self.precision, 1.0, scale),
        };
        for part in &self.parts {
            let softmax = self.softmax(part, Precision::F32, (&mut Watch::blind(), ""))?;
            let (weights, gradient) = (self.share.of(softmax.each_ref()).exact()?, part.rows_of(gradient)?);
            drop(softmax);
            part.add_to_keys(&to_values, weights.rounded(self.precision)?.t().times(&gradient))?;
            let to_weights = gradient.times(&part.of_keys(&self.values).t()).rounded(between)?;
            let mean = RowDots {}.of([&to_weights, &weights]).exact()?;
            let to_scores = ScoreGradient { scale, scores }.of([&to_weights, &weights, &mean]).rounded(stored)?;
            part.set_rows(&to_queries, to_scores.times(&part.of_keys(&self.keys)))?;
            part.add_to_keys(&to_keys, to_scores.t().times(&part.rows_of(&self.queries)?))?;
        }
        Ok([(to_queries, later), (to_keys, later), (to_values, 1.0)])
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
        let ([sequences, query_heads, length, size], key_heads) =
            (inputs[0].tensor.sizes(), inputs[1].tensor.shape()[1]);
        let shape = [sequences * key_heads, query_heads / key_heads, length, size];

        let eager = self.settings.eager_attention;
        let scores = if eager && !upcasts { precision } else { Precision::F32 };
        let masked = scores.promote(hidden);
        let (hidden, ahead, behind) = match sees {
            Sees::Past(window) => (-masked.largest(), 0.0, window.map_or(f32::INFINITY, |window| window as f32)),
            Sees::Everything => (HIDDEN_FROM_ENCODER, f32::INFINITY, f32::INFINITY),
        };
        // Eager code computes the scores that it hides too, and they can overflow. The fused kernel skips them, and
        // gives 0 to a position that sees nothing.
        let (skips, floor) = match (eager, sees) {
            (false, Sees::Past(_)) => (sees, hidden / 2.0),
            _ => (Sees::Everything, f32::NEG_INFINITY),
        };
        let attended = self.inputs.attended.unsqueeze(1).repeat(1, key_heads);
        let heads = Heads {
            queries: inputs[0].tensor.reshape(&shape)?,
            keys: inputs[1].tensor.reshape(&[shape[0], length, size])?,
            values: inputs[2].tensor.reshape(&[shape[0], length, size])?,
            attended: attended.reshape(&[shape[0], length])?,
            positions: self.inputs.positions.clone(),
            mask: Mask { scale, scores, masked, hidden, ahead, behind },
            share: Share { floor },
            is_eager: eager,
            precision,
            parts: Part::all(shape, skips, self.parameters.place.pieces.scores),
        };

        let output = heads.attend(self.watch, site)?.reshape(&[sequences, query_heads, length, size])?;
        let output = output.transpose(1, 2).reshape(&[sequences * length, query_heads * size])?;
        let inputs = inputs.map(|input| (input.slot, input.tensor.sizes::<4>()));
        let wanted = inputs.iter().any(|(slot, _)| slot.wants_gradient());
        self.output((site, "output"), output, precision, wanted, move |back, gradient| {
            let gradient = gradient.reshape(&[sequences, length, query_heads, size])?.transpose(1, 2);
            for ((slot, shape), (gradient, by)) in
                inputs.into_iter().zip(heads.differentiate(&gradient.reshape(&shape)?)?)
            {
                back.give(slot, Scale { by }.of([&gradient.reshape(&shape)?]))?;
            }
            Ok(())
        })
    }
}
