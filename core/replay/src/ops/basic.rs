//! Casts, sums, products and reshaping.

use ckpt_audit_compute::formulas::{Product, Scale, Sum};
use ckpt_audit_compute::{Formula, Precision, Tensor};

use crate::Result;
use crate::tape::{Backward, Forward, Var};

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

    pub fn add(&mut self, site: &str, a: &Var, b: &Var) -> Result<Var> {
        let sum = Sum {}.of([&a.tensor, &b.tensor]);
        let (a, b) = (a.slot, b.slot);
        let precision = a.precision.promote(b.precision);
        self.output((site, "sum"), sum, precision, a.wants_gradient() || b.wants_gradient(), move |back, gradient| {
            back.pass_on(a, gradient.clone(), precision)?;
            back.pass_on(b, gradient, precision)
        })
    }

    pub fn multiply(&mut self, site: &str, a: &Var, b: &Var) -> Result<Var> {
        let product = Product {}.of([&a.tensor, &b.tensor]);
        let precision = a.slot.precision.promote(b.slot.precision);
        let wanted = a.slot.wants_gradient() || b.slot.wants_gradient();
        let (a, b) = (a.clone(), b.clone());
        self.output((site, "product"), product, precision, wanted, move |back, gradient| {
            for (input, other) in [(&a, &b), (&b, &a)] {
                back.give(input.slot, Product {}.of([&gradient, &other.tensor]))?;
            }
            Ok(())
        })
    }

    pub fn scale(&mut self, site: &str, x: &Var, by: f32) -> Result<Var> {
        let (scaled, slot) = (Scale { by }.of([&x.tensor]), x.slot);
        self.output((site, "scaled output"), scaled, slot.precision, slot.wants_gradient(), move |back, gradient| {
            back.give(slot, Scale { by }.of([&gradient]))
        })
    }

    /// The `part`th of `parts` equal runs of columns.
    pub fn columns(&mut self, site: &str, x: &Var, part: usize, parts: usize) -> Result<Var> {
        let [tokens, all] = x.tensor.sizes();
        let own = part * (all / parts)..(part + 1) * (all / parts);
        let columns = x.tensor.narrow(1, own.clone());
        let undo = move |gradient: Tensor| {
            let whole = gradient.device().zeros(&[tokens, all], gradient.precision())?;
            gradient.copy_to(&whole.narrow(1, own)).map(|()| whole)
        };
        Ok(self.rearranged(site, x, (columns, x.slot.precision), undo))
    }

    /// The columns of `left` and then those of `right`, which has as many and the same dtype.
    pub fn side_by_side(&mut self, site: &str, left: &Var, right: &Var) -> Result<Var> {
        let (joined, [_, width]) =
            (Tensor::join(&[left.tensor.clone(), right.tensor.clone()], 1)?, left.tensor.sizes());
        let (slots, precision) = ([left.slot, right.slot], left.slot.precision);
        let wanted = slots.iter().any(|slot| slot.wants_gradient());
        self.output((site, "output"), joined, precision, wanted, move |back, gradient| {
            for (part, slot) in slots.into_iter().enumerate() {
                back.pass_on(slot, gradient.narrow(1, part * width..(part + 1) * width), precision)?;
            }
            Ok(())
        })
    }

    /// From `[token, head * size]` to `[sequence, head, position, size]`.
    pub fn split_heads(&mut self, site: &str, x: &Var, size: usize) -> Result<Var> {
        let ([tokens, width], length) = (x.tensor.sizes(), self.inputs.tokens.length);
        let heads = x.tensor.reshape(&[tokens / length, length, width / size, size])?.transpose(1, 2);
        let undo = move |gradient: Tensor| gradient.transpose(1, 2).reshape(&[tokens, width]);
        Ok(self.rearranged(site, x, (heads, x.slot.precision), undo))
    }
}
