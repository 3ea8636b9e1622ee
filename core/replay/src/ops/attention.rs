//! Attention with shared key heads, as transformers' eager code or as `scaled_dot_product_attention`.
//!
//! The two differ in rounding. Eager code stores every result in the model's dtype, so its scores can overflow. The
//! fused kernels keep float32, and round only what goes into a product: the softmax's numerators, and its gradient.

use std::ops::Range;

use ckpt_audit_compute::formulas::{Exponentials, RowDots, Scale, Sum};
use ckpt_audit_compute::{Formula, Precision, Program, Tensor, Unrounded, formula};

use super::Inputs;
use super::basic::{Cap, CapGradient, Capped};
use crate::Result;
use crate::places::split;
use crate::tape::{Forward, Var};
use crate::watch::{Seen, Watch};

/// The most positions whose scores are made together. Fewer would skip more of what a causal mask hides, and leave a
/// GPU idle.
const QUERIES_AT_ONCE: usize = 512;

/// Which positions a token attends to.
#[derive(Clone, Copy)]
pub enum Sees {
    /// Itself and those before it in its document, up to this many in all, and all of its line's prefix.
    Past(Option<usize>),
    Everything,
}

/// Where even the eager code goes over to float32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Upcast {
    Never,
    InSoftmax,
    BeforeScaling,
    BeforeProduct,
}

pub struct Attention {
    pub site: String,
    pub scale: f32,
    pub sees: Sees,
    pub upcast: Upcast,
    /// The soft cap on the scaled scores.
    pub cap: Option<f32>,
    /// What is added to the scores that are hidden, unless it is the least value of their dtype.
    pub hides_with: Option<f32>,
}

impl Attention {
    pub fn new(site: String, scale: f32, sees: Sees) -> Self {
        Self { site, scale, sees, upcast: Upcast::Never, cap: None, hides_with: None }
    }
}

/// What one call attends with.
pub struct Attended<'a> {
    /// The queries, keys and values, as `split_heads` gives them.
    pub heads: [&'a Var; 3],
    /// The tokens that the keys are of.
    pub keys_of: &'a Inputs<'a>,
    /// Added to unscaled scores, as `[head, query, key]`.
    pub bias: Option<&'a Var>,
    /// The dtype that the mask is made in.
    pub mask_precision: Precision,
}

formula! {
    /// A query sees the attended keys from `first` to `ahead` after `last`, of those less than `behind` before `last`.
    Mask { scale: f32, scores: Precision, masked: Precision, hidden: f32, ahead: f32, behind: f32 }
    (raw, attended, first, last, key) -> [Each, RowMax] {
        let is_outside = key.exceeds(last + ahead) + first.exceeds(key);
        let is_seen = attended * is_outside.one_minus() * (key + behind).exceeds(last);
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
    /// `[head, position]`, of the keys and then of the queries.
    attended: Tensor,
    bounds: [Tensor; 2],
    places: Tensor,
    bias: Option<Tensor>,
    /// The dtype of the products of queries and keys.
    raw: Precision,
    /// That of the softmax, as its own backward pass reads it.
    softmax: Precision,
    cap: Option<Cap>,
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
    /// Parts of at most `most` scores, where one query's allow that. They leave out the keys that `seen` does not give,
    /// and their heads stay within a run of `run`.
    fn all(
        [heads, group, length, _]: [usize; 4],
        seen: impl Fn(&Range<usize>) -> Range<usize>,
        run: usize,
        most: usize,
    ) -> Vec<Self> {
        let at_once = (most / (group * seen(&(0..length)).len())).clamp(1, QUERIES_AT_ONCE.min(length));
        let mut parts = Vec::new();
        for queries in split(length, at_once) {
            let keys = seen(&queries);
            let together = (most / (group * queries.len() * keys.len())).max(1);
            for first in (0..heads).step_by(run) {
                parts.extend(split(run, together).map(|heads| Self {
                    heads: first + heads.start..first + heads.end,
                    queries: queries.clone(),
                    keys: keys.clone(),
                }));
            }
        }
        parts
    }

    /// Its share of a tensor that is shaped as the bias.
    fn of_bias(&self, tensor: &Tensor) -> Tensor {
        let first = self.heads.start % tensor.shape()[0];
        tensor.narrow(0, first..first + self.heads.len()).narrow(1, self.queries.clone()).narrow(2, self.keys.clone())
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
    /// A part's scores before they are scaled, as one matrix for each head.
    fn raw_scores(&self, part: &Part, watch: &mut Watch, site: &str) -> Result<Tensor> {
        let mut raw = part.rows_of(&self.queries)?.times(&part.of_keys(&self.keys).t());
        if let Some(bias) = &self.bias {
            raw = Sum {}.of([&raw.rounded(self.raw)?, &part.of_bias(bias)]);
        }
        watch.store(site, Seen::Forward("scores"), raw, self.raw)
    }

    /// A part's softmax as its numerators, denominators and greatest scores.
    fn softmax(&self, part: &Part, raw: &Tensor, numerators: Precision) -> Result<[Tensor; 3]> {
        let raw = self.cap.map_or(Ok(raw.clone()), |by| Capped { by }.of([raw]).rounded(by.precision))?;
        let [heads, rows, keys] = raw.sizes();
        let of_queries = |bound: &Tensor| bound.narrow(0, part.heads.clone()).narrow(1, part.queries.clone());
        let [first, last] = self.bounds.each_ref().map(|bound| of_queries(bound).unsqueeze(1).unsqueeze(3));
        let operands = [
            &raw.reshape(&[heads, rows / part.queries.len(), part.queries.len(), keys])?,
            &part.of_keys(&self.attended).unsqueeze(1).unsqueeze(1),
            &first,
            &last,
            &self.places.narrow(0, part.keys.clone()),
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
            let (values, raw) = (part.of_keys(&self.values), self.raw_scores(part, watch, site)?);
            let rows = if self.is_eager {
                let softmax = self.softmax(part, &raw, Precision::F32)?;
                self.share.of(softmax.each_ref()).rounded(self.precision)?.times(&values)
            } else {
                let [numerators, total, largest] = self.softmax(part, &raw, self.precision)?;
                self.share.of([&numerators.times(&values).exact()?, &total, &largest])
            };
            part.set_rows(&output, rows)?;
        }
        watch.join_pieces(start, self.parts.len());
        Ok(output)
    }

    /// The gradients of the queries, keys and values, given the output's in the shape of the queries. Each comes with a
    /// factor that is still to be applied. That of the bias is added to `to_bias`.
    fn differentiate(&self, gradient: &Tensor, to_bias: Option<&Tensor>) -> Result<[(Tensor, f32); 3]> {
        let zeros = |like: &Tensor| like.device().zeros(like.shape(), Precision::F32);
        let [to_queries, to_keys, to_values] = [zeros(&self.queries)?, zeros(&self.keys)?, zeros(&self.values)?];
        let Mask { scale, scores, .. } = self.mask;
        // Eager code scales the scores' gradient, and the fused kernels scale its products.
        let (between, stored, scale, later) = match self.is_eager {
            true => (self.precision, self.raw, scale, 1.0),
            false => (Precision::F32, self.precision, 1.0, scale),
        };
        for part in &self.parts {
            let raw = self.raw_scores(part, &mut Watch::blind(), "")?;
            let (softmax, capped) = (self.softmax(part, &raw, Precision::F32)?, self.cap.map(|by| (by, raw)));
            let (weights, gradient) =
                (self.share.of(softmax.each_ref()).rounded(self.softmax)?, part.rows_of(gradient)?);
            drop(softmax);
            part.add_to_keys(&to_values, weights.rounded(self.precision)?.t().times(&gradient))?;
            let to_weights = gradient.times(&part.of_keys(&self.values).t()).rounded(between)?;
            let mean = RowDots {}.of([&to_weights, &weights]).exact()?;
            let mut to_scores = ScoreGradient { scale, scores }.of([&to_weights, &weights, &mean]);
            if let Some((by, raw)) = capped {
                to_scores = CapGradient { by }.of([&to_scores.exact()?, &raw]);
            }
            let to_scores = to_scores.rounded(stored)?;
            if let Some(target) = to_bias.map(|whole| part.of_bias(whole)) {
                Sum {}.of([&target, &to_scores]).round_into(&target)?;
            }
            part.set_rows(&to_queries, to_scores.times(&part.of_keys(&self.keys)))?;
            part.add_to_keys(&to_keys, to_scores.t().times(&part.rows_of(&self.queries)?))?;
        }
        Ok([(to_queries, later), (to_keys, later), (to_values, 1.0)])
    }
}

impl Forward<'_> {
    /// Attends among the pass's own tokens.
    pub fn attend(&mut self, attention: &Attention, heads: [&Var; 3], mask_precision: Precision) -> Result<Var> {
        self.attend_with(attention, Attended { heads, keys_of: self.inputs, bias: None, mask_precision })
    }

    /// Returns a row for each token.
    pub fn attend_with(&mut self, attention: &Attention, attended: Attended) -> Result<Var> {
        let site = &attention.site;
        let precision = self.settings.autocast.unwrap_or(attended.heads[2].slot.precision);
        let [queries, keys, values] = attended.heads.map(|input| self.cast(site, input, precision));
        let inputs = [queries?, keys?, values?];
        let heads = self.heads(attention, &Attended { heads: inputs.each_ref(), ..attended })?;
        let [sequences, query_heads, length, size] = inputs[0].tensor.sizes();

        let output = heads.attend(self.watch, site)?.reshape(&[sequences, query_heads, length, size])?;
        let output = output.transpose(1, 2).reshape(&[sequences * length, query_heads * size])?;
        let inputs = inputs.map(|input| (input.slot, input.tensor.sizes::<4>()));
        let bias = attended.bias.filter(|bias| bias.slot.wants_gradient()).map(|it| (it.slot, it.tensor.sizes::<3>()));
        let wanted = bias.is_some() || inputs.iter().any(|(slot, _)| slot.wants_gradient());
        self.output((site, "output"), output, precision, wanted, move |back, gradient| {
            let gradient = gradient.reshape(&[sequences, length, query_heads, size])?.transpose(1, 2);
            let to_bias = bias.map(|(_, shape)| gradient.device().zeros(&shape, Precision::F32)).transpose()?;
            let gradients = heads.differentiate(&gradient.reshape(heads.queries.shape())?, to_bias.as_ref())?;
            for ((slot, shape), (gradient, by)) in inputs.into_iter().zip(gradients) {
                back.give(slot, Scale { by }.of([&gradient.reshape(&shape)?]))?;
            }
            bias.zip(to_bias).map_or(Ok(()), |((slot, _), gradient)| back.give(slot, gradient))
        })
    }

    fn heads(&self, attention: &Attention, attended: &Attended) -> Result<Heads> {
        let &Attention { scale, sees, upcast, cap, hides_with, .. } = attention;
        let &Attended { heads: [queries, keys, values], keys_of, bias, mask_precision } = attended;
        let ([sequences, query_heads, length, size], [_, key_heads, key_length, _]) =
            (queries.tensor.sizes(), keys.tensor.sizes());
        let shape = [sequences * key_heads, query_heads / key_heads, length, size];

        let (eager, precision) = (self.settings.eager_attention, values.slot.precision);
        let narrow_if = |is_narrow: bool| if eager && is_narrow { precision } else { Precision::F32 };
        let (raw, scores) = (
            narrow_if(upcast != Upcast::BeforeProduct),
            narrow_if(matches!(upcast, Upcast::Never | Upcast::InSoftmax)),
        );
        let masked = scores.promote(mask_precision);
        let hidden = hides_with.unwrap_or(-masked.largest());
        let (ahead, window) = match sees {
            Sees::Past(window) => (0.0, window),
            Sees::Everything => (f32::INFINITY, None),
        };
        // Eager code computes the scores that it hides too, and they can overflow. The fused kernel skips them, and
        // gives 0 to a position that sees nothing.
        let skips = !eager && matches!(sees, Sees::Past(_));
        let prefix = self.inputs.tokens.prefixes.iter().copied().max().unwrap_or(0);
        let seen = |queries: &Range<usize>| match skips {
            true => (queries.start + 1).saturating_sub(window.unwrap_or(length))..queries.end.max(prefix),
            false => 0..key_length,
        };
        let for_each_head =
            |lines: &Tensor| lines.unsqueeze(1).repeat(1, key_heads).reshape(&[shape[0], lines.shape()[1]]);
        let [first, last] = self.inputs.bounds.each_ref().map(for_each_head);
        let behind = window.map_or(f32::INFINITY, |window| window as f32);
        Ok(Heads {
            queries: queries.tensor.reshape(&shape)?,
            keys: keys.tensor.reshape(&[shape[0], key_length, size])?,
            values: values.tensor.reshape(&[shape[0], key_length, size])?,
            attended: for_each_head(&keys_of.attended)?,
            bounds: [first?, last?],
            places: keys_of.places.clone(),
            bias: bias.map(|bias| bias.tensor.clone()),
            raw,
            softmax: narrow_if(upcast == Upcast::Never && self.settings.autocast.is_none()),
            cap: cap.map(|cap| Cap { scale, cap, precision: scores }),
            mask: Mask { scale: if cap.is_some() { 1.0 } else { scale }, scores, masked, hidden, ahead, behind },
            share: Share { floor: if skips { hidden / 2.0 } else { f32::NEG_INFINITY } },
            is_eager: eager,
            precision,
            parts: Part::all(shape, seen, bias.map_or(shape[0], |_| key_heads), self.parameters.place.pieces.scores),
        })
    }
}
