//! `nn.Linear`, GPT-2's `Conv1D`, and peft's LoRA around either.

use ckpt_audit_compute::formulas::Sum;
use ckpt_audit_compute::{Formula, Precision, Tensor, Unrounded};

use crate::Result;
use crate::parameters::{ParameterId, Parameters};
use crate::tape::{Forward, Var};

#[derive(Clone)]
pub struct Matrix {
    pub site: String,
    pub weight: ParameterId,
    pub bias: Option<ParameterId>,
    /// Whether the weight is `[in, out]`, as `Conv1D` keeps it.
    pub transposed: bool,
}

pub struct Lora {
    pub a: Matrix,
    pub b: Matrix,
    pub scale: f32,
}

pub struct Linear {
    pub base: Matrix,
    pub lora: Option<Lora>,
}

impl Forward<'_> {
    pub fn linear(&mut self, Linear { base, lora }: &Linear, x: &Var) -> Result<Var> {
        self.watch.sketch(&base.site, "input", &x.tensor)?;
        let mut output = self.project(base, x)?;
        // A 4-bit layer computes in a dtype of its own, and gives back its input's.
        if self.parameters.list[base.weight].quantization.is_some_and(|kind| kind.bits() == 4) {
            output = self.cast(&base.site, &output, x.slot.precision)?;
        }
        let Some(Lora { a, b, scale }) = lora else { return Ok(output) };
        let x = self.cast(&a.site, x, self.precision_of(a.weight))?;
        let low_rank = self.project(a, &x)?;
        let delta = self.project(b, &low_rank)?;
        let delta = self.scale(&b.site, &delta, *scale)?;
        let sum = self.add(&base.site, &output, &delta)?;
        let sum = self.cast(&base.site, &sum, output.slot.precision)?;
        self.watch.sketch(&base.site, "output", &sum.tensor).map(|()| sum)
    }

    fn project(&mut self, matrix: &Matrix, x: &Var) -> Result<Var> {
        let &Matrix { ref site, weight, bias, transposed } = matrix;
        let precision = self.settings.autocast.unwrap_or(self.precision_of(weight));
        let x = self.cast(site, x, precision)?;
        let mut output = multiply(self.parameters, &x.tensor, weight, !transposed, precision)?;
        if let Some(bias) = bias {
            output = Sum {}.of([&output.exact()?, &self.parameters.get(bias)?.rounded(precision)?]);
        }

        let (slot, input) = (x.slot, self.trains(weight).then_some(x.tensor));
        let bias = bias.filter(|&bias| self.trains(bias));
        let wanted = slot.wants_gradient() || input.is_some() || bias.is_some();
        self.output((site, "output"), output, precision, wanted, move |back, gradient| {
            if slot.wants_gradient() {
                back.give(slot, multiply(back.parameters, &gradient, weight, transposed, precision)?)?;
            }
            if let Some(input) = &input {
                let (rows, columns) = if transposed { (input, &gradient) } else { (&gradient, input) };
                back.give_parameter(weight, rows.t().times(columns), precision)?;
            }
            bias.map_or(Ok(()), |bias| back.give_parameter(bias, gradient.column_sums()?, precision))
        })
    }
}

/// `x` times the weight or its transpose, a block of the weight's rows at a time.
fn multiply(
    parameters: &Parameters,
    x: &Tensor,
    weight: ParameterId,
    transpose: bool,
    precision: Precision,
) -> Result<Unrounded> {
    let blocks = parameters.blocks(weight);
    let part = |rows: &std::ops::Range<usize>| {
        let block = parameters.rows(weight, rows.clone(), precision)?;
        Ok(if transpose { x.times(&block.t()) } else { x.narrow(1, rows.clone()).times(&block) })
    };
    match &blocks[..] {
        [whole] => part(whole),
        _ if transpose => {
            let parts = blocks.iter().map(|rows| Ok(part(rows)?.exact()?));
            Ok(Tensor::join(&parts.collect::<Result<Vec<_>>>()?, 1)?.into())
        }
        _ => {
            let total = part(&blocks[0])?.exact()?;
            for rows in &blocks[1..] {
                Sum {}.of([&total, &part(rows)?.exact()?]).round_into(&total)?;
            }
            Ok(total.into())
        }
    }
}
