//! Casts, sums, products and reshaping.

use candle_core::Tensor;

use crate::Result;
use crate::kernel::{Formula, Product, Scale, Sum};
use crate::precision::Precision;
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
        let [sum] = Sum { to: Precision::F32 }.map([&a.tensor, &b.tensor])?;
        let (a, b) = (a.slot, b.slot);
        let precision = a.precision.promote(b.precision);
        self.output((site, "sum"), &sum, precision, a.wants_gradient() || b.wants_gradient(), move |back, gradient| {
            back.pass_on(a, gradient.clone(), precision)?;
            back.pass_on(b, gradient, precision)
        })
    }

    pub fn multiply(&mut self, site: &str, a: &Var, b: &Var) -> Result<Var> {
        let [product] = Product {}.map([&a.tensor, &b.tensor])?;
        let precision = a.slot.precision.promote(b.slot.precision);
        let wanted = a.slot.wants_gradient() || b.slot.wants_gradient();
        let (a, b) = (a.clone(), b.clone());
        self.output((site, "product"), &product, precision, wanted, move |back, gradient| {
            for (input, other) in [(&a, &b), (&b, &a)] {
                let [share] = Product {}.map([&gradient, &other.tensor])?;
                back.give(input.slot, share)?;
            }
            Ok(())
        })
    }

    pub fn scale(&mut self, site: &str, x: &Var, by: f32) -> Result<Var> {
        let (scale, slot) = (Scale { by, to: Precision::F32 }, x.slot);
        let [scaled] = scale.map([&x.tensor])?;
        self.output((site, "scaled output"), &scaled, slot.precision, slot.wants_gradient(), move |back, gradient| {
            let [scaled] = scale.map([&gradient])?;
            back.give(slot, scaled)
        })
    }

    /// The `part`th of `parts` equal runs of columns.
    pub fn columns(&mut self, site: &str, x: &Var, part: usize, parts: usize) -> Result<Var> {
        let width = x.tensor.dim(1)? / parts;
        let columns = x.tensor.narrow(1, part * width, width)?.contiguous()?;
        let undo = move |gradient: Tensor| gradient.pad_with_zeros(1, part * width, (parts - part - 1) * width);
        Ok(self.rearranged(site, x, (columns, x.slot.precision), undo))
    }

    /// The columns of `left` and then those of `right`, which has as many and the same dtype.
    pub fn side_by_side(&mut self, site: &str, left: &Var, right: &Var) -> Result<Var> {
        let (joined, width) = (Tensor::cat(&[&left.tensor, &right.tensor], 1)?.contiguous()?, left.tensor.dim(1)?);
        let (slots, precision) = ([left.slot, right.slot], left.slot.precision);
        let wanted = slots.iter().any(|slot| slot.wants_gradient());
        self.output((site, "output"), &joined, precision, wanted, move |back, gradient| {
            for (part, slot) in slots.into_iter().enumerate() {
                back.pass_on(slot, gradient.narrow(1, part * width, width)?.force_contiguous()?, precision)?;
            }
            Ok(())
        })
    }

    /// From `[token, head * size]` to `[sequence, head, position, size]`.
    pub fn split_heads(&mut self, site: &str, x: &Var, size: usize) -> Result<Var> {
        let (tokens, width) = x.tensor.dims2()?;
        let heads = x.tensor.reshape(((), self.tokens.length, width / size, size))?.transpose(1, 2)?.contiguous()?;
        let undo = move |gradient: Tensor| gradient.transpose(1, 2)?.reshape((tokens, width));
        Ok(self.rearranged(site, x, (heads, x.slot.precision), undo))
    }
}
