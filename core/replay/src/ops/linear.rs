//! `nn.Linear`, GPT-2's `Conv1D`, and peft's LoRA around either.

use candle_core::Tensor;

use crate::Result;
use crate::kernel::{self, Formula, Sum};
use crate::parameters::{ParameterId, Parameters};
use crate::precision::Precision;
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
        self.cast(&base.site, &sum, output.slot.precision)
    }

    fn project(&mut self, matrix: &Matrix, x: &Var) -> Result<Var> {
        let &Matrix { ref site, weight, bias, transposed } = matrix;
        let precision = self.settings.autocast.unwrap_or(self.precision_of(weight));
        let x = self.cast(site, x, precision)?;
        let mut output = multiply(self.parameters, &x.tensor, weight, !transposed, precision)?;
        if let Some(bias) = bias {
            let bias = kernel::round(&self.parameters.get(bias)?, precision)?;
            [output] = Sum { to: Precision::F32 }.map([&output, &bias])?;
        }

        let (slot, input) = (x.slot, self.trains(weight).then_some(x.tensor));
        let bias = bias.filter(|&bias| self.trains(bias));
        let wanted = slot.wants_gradient() || input.is_some() || bias.is_some();
        self.output((site, "output"), &output, precision, wanted, move |back, gradient| {
            if slot.wants_gradient() {
                back.give(slot, multiply(back.parameters, &gradient, weight, transposed, precision)?)?;
            }
            if let Some(input) = &input {
                let (rows, columns) = if transposed { (input, &gradient) } else { (&gradient, input) };
                back.give_parameter(weight, rows.t()?.matmul(columns)?, precision)?;
            }
            bias.map_or(Ok(()), |bias| back.give_parameter(bias, kernel::column_sums(&gradient)?, precision))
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
) -> Result<Tensor> {
    let mut parts: Vec<Tensor> = Vec::new();
    for rows in parameters.blocks(weight) {
        let block = parameters.rows(weight, rows.clone(), precision)?;
        if transpose {
            parts.push(x.matmul(&block.t()?)?);
            continue;
        }
        let part = x.narrow(1, rows.start, rows.len())?.contiguous()?.matmul(&block)?;
        match parts.first() {
            Some(total) => _ = Sum { to: Precision::F32 }.update::<1>([total, &part])?,
            None => parts.push(part),
        }
    }
    Ok(Tensor::cat(&parts, 1)?)
}
