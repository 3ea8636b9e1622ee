//! transformers' RMS norm and `nn.LayerNorm`, over the last dimension.

use candle_core::{D, Tensor};

use crate::Result;
use crate::kernel::{self, Formula, Square, Sum, formula};
use crate::parameters::ParameterId;
use crate::precision::Precision;
use crate::tape::{Forward, Var};

pub struct Norm {
    pub site: String,
    pub weight: ParameterId,
    /// A layer norm has one, and subtracts the mean. An RMS norm does neither.
    pub bias: Option<ParameterId>,
    pub eps: f64,
}

formula! { Normalise { inner: Precision } (x, inverse_root, weight) -> 1 {
    [(x * inverse_root).round(inner) * weight]
} }

formula! {
    /// The normalised value's gradient, that times the value, and the token's share of the weight's gradient.
    Shares { inner: Precision } (gradient, x, inverse_root, weight) -> 3 {
        let (normalised, to_normalised) = (x * inverse_root, (gradient * weight).round(inner));
        [to_normalised, to_normalised * normalised, gradient * normalised.round(inner)]
    }
}

formula! { InputGradient {} (to_normalised, x, inverse_root, projection) -> 1 {
    [(to_normalised - x * inverse_root * projection) * inverse_root]
} }

fn centred(x: &Tensor) -> Result<Tensor> {
    let [centred] = Sum { to: Precision::F32 }.map([x, &x.mean_keepdim(D::Minus1)?.neg()?])?;
    Ok(centred)
}

impl Forward<'_> {
    pub fn norm(&mut self, norm: &Norm, x: &Var) -> Result<Var> {
        let &Norm { ref site, weight, bias, eps } = norm;
        let slot = x.slot;
        let promoted = slot.precision.promote(self.precision_of(weight));
        // The RMS norm is Python that casts back before it applies the weight. The layer norm is one kernel.
        let (x, inner, precision) = match bias {
            None => (x.tensor.clone(), slot.precision, promoted),
            Some(_) => {
                (centred(&x.tensor)?, Precision::F32, self.settings.autocast.map_or(promoted, |_| Precision::F32))
            }
        };
        let [squares] = Square {}.map([&x])?;
        let inverse_root = (squares.mean_keepdim(D::Minus1)? + eps)?.sqrt()?.recip()?;
        let gain = self.parameters.get(weight)?;
        let [mut output] = Normalise { inner }.map([&x, &inverse_root, &gain])?;
        if let Some(bias) = bias {
            [output] = Sum { to: Precision::F32 }.map([&output, &self.parameters.get(bias)?])?;
        }

        let wanted = slot.wants_gradient() || self.trains(weight) || bias.is_some_and(|bias| self.trains(bias));
        self.output((site, "output"), &output, precision, wanted, move |back, gradient| {
            let over_tokens = |shares: &Tensor| kernel::column_sums(&shares.reshape(((), gain.elem_count()))?);
            let [to_normalised, along, to_weight] = Shares { inner }.map([&gradient, &x, &inverse_root, &gain])?;
            let to_normalised = if bias.is_some() { centred(&to_normalised)? } else { to_normalised };
            let [to_input] =
                InputGradient {}.map([&to_normalised, &x, &inverse_root, &along.mean_keepdim(D::Minus1)?])?;
            back.give(slot, to_input)?;
            if back.trains(weight) {
                back.give_parameter(weight, over_tokens(&to_weight)?, precision)?;
            }
            match bias.filter(|&bias| back.trains(bias)) {
                Some(bias) => back.give_parameter(bias, over_tokens(&gradient)?, precision),
                None => Ok(()),
            }
        })
    }
}
