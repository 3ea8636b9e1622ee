//! Casts, sums, products, caps and reshaping.

use ckpt_audit_compute::formulas::{Product, RowSums, Scale, Sum};
use ckpt_audit_compute::{Formula, Precision, Program, Real, Tensor, Unrounded, formula};

use crate::Result;
use crate::tape::{Backward, Forward, Var};

/// The usual formula loses the digits of a small result, which a cap then multiplies up.
#[inline(always)]
pub fn precise_tanh<R: Real>(x: R) -> R {
    let square = x * x;
    let series = (((square * (62.0 / 2835.0) + -17.0 / 315.0) * square + 2.0 / 15.0) * square + -1.0 / 3.0) * square;
    x.abs().exceeds(x.constant(0.25)).pick(x.tanh(), x * series + x)
}

/// Gemma's soft cap on `x * scale`: `tanh(x / cap) * cap`, with each part rounded.
#[derive(Clone, Copy)]
pub struct Cap {
    pub scale: f32,
    pub cap: f32,
    pub precision: Precision,
}

impl Cap {
    #[inline(always)]
    fn squash<R: Real>(self, x: R) -> R {
        let Self { scale, cap, precision } = self;
        precise_tanh(((x * scale).round(precision) / x.constant(cap)).round(precision)).round(precision)
    }
}

formula! { pub Capped { by: Cap } (x) -> [Each] { [by.squash(x) * by.cap] } }

formula! { pub CapGradient { by: Cap } (gradient, x) -> [Each] {
    let (tanh, Cap { scale, cap, precision }) = (by.squash(x), by);
    let to_argument = ((gradient * cap).round(precision) * (tanh * tanh).one_minus()).round(precision);
    [(to_argument / x.constant(cap)).round(precision) * scale]
} }

pub fn formulas() -> Vec<Box<dyn Program>> {
    let by = Cap { scale: 0.3, cap: 1.7, precision: Precision::F16 };
    vec![Capped { by }.program(), CapGradient { by }.program()]
}

/// A gradient, summed along whatever an operand of this shape was repeated along.
fn summed_to(shape: &[usize], gradient: Unrounded, whole: &[usize]) -> Result<Unrounded> {
    Ok(match shape {
        _ if shape == whole => gradient,
        [_, 1] => RowSums {}.of([&gradient.exact()?]),
        _ => gradient.exact()?.column_sums()?.exact()?.reshape(shape)?.into(),
    })
}

impl Forward<'_> {
    pub fn cast(&mut self, site: &str, x: &Var, to: Precision) -> Result<Var> {
        let slot = x.slot;
        if slot.precision == to {
            Ok(x.clone())
        } else if to.holds(slot.precision) {
            Ok(self.rearranged(site, x, (x.tensor.clone(), to), Ok))
        } else {
            let rule = move |back: &mut Backward, gradient| back.pass_on(slot, gradient, to);
            self.output((site, "input"), &x.tensor, to, slot.wants_gradient(), rule)
        }
    }

    /// `b` may be one row.
    pub fn add(&mut self, site: &str, a: &Var, b: &Var) -> Result<Var> {
        let (sum, shape) = (Sum {}.of([&a.tensor, &b.tensor]), b.tensor.shape().to_vec());
        let (a, b) = (a.slot, b.slot);
        let precision = a.precision.promote(b.precision);
        self.output((site, "sum"), sum, precision, a.wants_gradient() || b.wants_gradient(), move |back, gradient| {
            back.pass_on(a, gradient.clone(), precision)?;
            match gradient.shape() == shape {
                true => back.pass_on(b, gradient, precision),
                false if !b.wants_gradient() => Ok(()),
                false => back.give(b, summed_to(&shape, (&gradient).into(), gradient.shape())?),
            }
        })
    }

    /// `b` may be one row or one column.
    pub fn multiply(&mut self, site: &str, a: &Var, b: &Var) -> Result<Var> {
        let product = Product {}.of([&a.tensor, &b.tensor]);
        let precision = a.slot.precision.promote(b.slot.precision);
        let wanted = a.slot.wants_gradient() || b.slot.wants_gradient();
        let (a, b) = (a.clone(), b.clone());
        self.output((site, "product"), product, precision, wanted, move |back, gradient| {
            for (input, other) in [(&a, &b), (&b, &a)].into_iter().filter(|(input, _)| input.slot.wants_gradient()) {
                let product = Product {}.of([&gradient, &other.tensor]);
                back.give(input.slot, summed_to(input.tensor.shape(), product, gradient.shape())?)?;
            }
            Ok(())
        })
    }

    pub fn cap(&mut self, site: &str, x: &Var, cap: f32) -> Result<Var> {
        let Var { tensor: x, slot } = x.clone();
        let (by, wanted) = (Cap { scale: 1.0, cap, precision: slot.precision }, slot.wants_gradient());
        self.output((site, "capped output"), Capped { by }.of([&x]), slot.precision, wanted, move |back, gradient| {
            back.give(slot, CapGradient { by }.of([&gradient, &x]))
        })
    }

    pub fn scale(&mut self, site: &str, x: &Var, by: f32) -> Result<Var> {
        let (scaled, slot) = (Scale { by }.of([&x.tensor]), x.slot);
        self.output((site, "scaled output"), scaled, slot.precision, slot.wants_gradient(), move |back, gradient| {
            back.give(slot, Scale { by }.of([&gradient]))
        })
    }

    /// A run of places along one dimension.
    pub fn part(&mut self, site: &str, x: &Var, dimension: usize, run: std::ops::Range<usize>) -> Var {
        let (shape, part) = (x.tensor.shape().to_vec(), x.tensor.narrow(dimension, run.clone()));
        let undo = move |gradient: Tensor| {
            let whole = gradient.device().zeros(&shape, gradient.precision())?;
            gradient.copy_to(&whole.narrow(dimension, run)).map(|()| whole)
        };
        self.rearranged(site, x, (part, x.slot.precision), undo)
    }

    /// Consecutive runs of these sizes, along the last dimension.
    pub fn parts<const N: usize>(&mut self, site: &str, x: &Var, sizes: [usize; N]) -> [Var; N] {
        let (last, mut end) = (x.tensor.shape().len() - 1, 0);
        sizes.map(|size| {
            end += size;
            self.part(site, x, last, end - size..end)
        })
    }

    /// Values of one dtype, end to end along a dimension.
    pub fn join(&mut self, site: &str, parts: &[Var], dimension: usize) -> Result<Var> {
        let joined = Tensor::join(&parts.iter().map(|part| part.tensor.clone()).collect::<Vec<_>>(), dimension)?;
        let parts: Vec<_> = parts.iter().map(|part| (part.slot, part.tensor.shape()[dimension])).collect();
        let (precision, wanted) = (parts[0].0.precision, parts.iter().any(|(slot, _)| slot.wants_gradient()));
        Ok(self.unwatched(site, (joined, precision), wanted, move |back, gradient| {
            let mut end = 0;
            parts.into_iter().try_for_each(|(slot, size)| {
                end += size;
                back.pass_on(slot, gradient.narrow(dimension, end - size..end), precision)
            })
        }))
    }

    /// These rows of a matrix. Only those at `places` send their gradient back.
    pub fn rows(&mut self, site: &str, x: &Var, rows: &[usize], places: Vec<Option<usize>>) -> Result<Var> {
        let picked = x.tensor.gather(&rows.iter().copied().map(Some).collect::<Vec<_>>())?;
        let (slot, shape) = (x.slot, x.tensor.sizes::<2>());
        Ok(self.unwatched(site, (picked, slot.precision), slot.wants_gradient(), move |back, gradient| {
            let sums = gradient.device().zeros(&shape, Precision::F32)?;
            gradient.scatter_add(&places, &sums)?;
            back.give(slot, sums)
        }))
    }

    pub fn transposed(&mut self, site: &str, x: &Var) -> Var {
        self.rearranged(site, x, (x.tensor.t(), x.slot.precision), |gradient| Ok(gradient.t()))
    }

    /// From `[token, head * size]` to `[sequence, head, position, size]`.
    pub fn split_heads(&mut self, site: &str, x: &Var, size: usize) -> Result<Var> {
        let ([tokens, width], lines) = (x.tensor.sizes(), self.inputs.tokens.lines());
        let heads = x.tensor.reshape(&[lines, tokens / lines, width / size, size])?.transpose(1, 2);
        let undo = move |gradient: Tensor| gradient.transpose(1, 2).reshape(&[tokens, width]);
        Ok(self.rearranged(site, x, (heads, x.slot.precision), undo))
    }
}
