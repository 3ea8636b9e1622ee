//! RMS norms and `nn.LayerNorm`, over the last dimension.

use ckpt_audit_compute::formulas::{RowDots, RowSums, Sum};
use ckpt_audit_compute::{Formula, Precision, Program, Tensor, formula};

use crate::Result;
use crate::parameters::ParameterId;
use crate::tape::{Forward, Var};

/// The RMS norms are Python, and differ in where they leave float32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NormKind {
    /// One kernel, which subtracts the mean and adds a bias.
    Layer,
    /// It casts to the input's dtype, and then applies the weight.
    Rms,
    /// It casts to the weight's dtype instead.
    RmsAsWeight,
    /// It applies the weight, and then casts to the input's dtype.
    RmsCastLast,
    /// The same with one plus the weight.
    RmsPlusOne,
}

pub struct Norm {
    pub site: String,
    pub kind: NormKind,
    pub weight: ParameterId,
    pub bias: Option<ParameterId>,
    pub eps: f64,
}

// `share` is one over the row's length, which makes a mean of a sum.
formula! { Centre { share: f32 } (x, sum) -> [Each] { [x - sum * share] } }

formula! { InverseRoot { share: f32, eps: f32 } (squares) -> [Each] {
    [squares.constant(1.0) / (squares * share + eps).sqrt()]
} }

formula! { Normalise { inner: Precision } (x, inverse_root, weight) -> [Each] {
    [(x * inverse_root).round(inner) * weight]
} }

formula! {
    /// The normalised value's gradient, and its projection on that value.
    ToNormalised { inner: Precision } (gradient, x, inverse_root, weight) -> [Each, RowSum] {
        let to_normalised = (gradient * weight).round(inner);
        [to_normalised, to_normalised * (x * inverse_root)]
    }
}

formula! { InputGradient { share: f32 } (to_normalised, x, inverse_root, projection) -> [Each] {
    [(to_normalised - x * inverse_root * (projection * share)) * inverse_root]
} }

pub fn formulas() -> Vec<Box<dyn Program>> {
    let (share, inner) = (0.3, Precision::F16);
    vec![
        Centre { share }.program(),
        InverseRoot { share, eps: 0.01 }.program(),
        Normalise { inner }.program(),
        ToNormalised { inner }.program(),
        InputGradient { share }.program(),
    ]
}

fn centred(x: &Tensor, share: f32) -> Result<Tensor> {
    Ok(Centre { share }.of([x, &RowSums {}.of([x]).exact()?]).exact()?)
}

impl Forward<'_> {
    pub fn norm(&mut self, norm: &Norm, x: &Var) -> Result<Var> {
        let &Norm { ref site, kind, weight, bias, eps } = norm;
        let (slot, width) = (x.slot, self.parameters.list[weight].count());
        let share = (width as f64).recip() as f32;
        let own = self.precision_of(weight);
        let promoted = slot.precision.promote(own);
        let (inner, precision) = match kind {
            NormKind::Layer => (Precision::F32, self.settings.autocast.map_or(promoted, |_| Precision::F32)),
            NormKind::Rms => (slot.precision, promoted),
            NormKind::RmsAsWeight => (own, own),
            NormKind::RmsCastLast | NormKind::RmsPlusOne => (Precision::F32, slot.precision),
        };
        let x = if kind == NormKind::Layer { centred(&x.tensor, share)? } else { x.tensor.clone() };
        let inverse_root = InverseRoot { share, eps: eps as f32 }.of([&RowDots {}.of([&x, &x]).exact()?]).exact()?;
        let mut gain = self.parameters.get(weight)?;
        if kind == NormKind::RmsPlusOne {
            gain = Sum {}.of([&gain, &gain.device().full(&[1], 1.0)?]).exact()?;
        }
        let mut output = Normalise { inner }.of([&x, &inverse_root, &gain]);
        if let Some(bias) = bias {
            output = Sum {}.of([&output.exact()?, &self.parameters.get(bias)?]);
        }

        let wanted = slot.wants_gradient() || self.trains(weight) || bias.is_some_and(|bias| self.trains(bias));
        self.output((site, "output"), output, precision, wanted, move |back, gradient| {
            let over_tokens = |shares: &Tensor| shares.reshape(&[shares.count() / width, width])?.column_sums();
            let [to_normalised, along] = ToNormalised { inner }.all([&gradient, &x, &inverse_root, &gain], inner)?;
            let to_normalised = if bias.is_some() { centred(&to_normalised, share)? } else { to_normalised };
            back.give(slot, InputGradient { share }.of([&to_normalised, &x, &inverse_root, &along]))?;
            if back.trains(weight) {
                let shares = Normalise { inner }.of([&x, &inverse_root, &gradient]).exact()?;
                back.give_parameter(weight, over_tokens(&shares)?, precision.promote(own))?;
            }
            match bias.filter(|&bias| back.trains(bias)) {
                Some(bias) => back.give_parameter(bias, over_tokens(&gradient)?, precision),
                None => Ok(()),
            }
        })
    }
}
