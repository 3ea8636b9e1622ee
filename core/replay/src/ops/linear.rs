//! `nn.Linear`, GPT-2's `Conv1D`, and peft's LoRA and DoRA around either.

use ckpt_audit_compute::formulas::{Product, RowDots, Scale, Sum};
use ckpt_audit_compute::{Formula, Precision, Tensor, Unrounded};

use crate::Result;
use crate::parameters::{ParameterId, Parameters};
use crate::tape::{Forward, Var};

#[derive(Clone, Debug)]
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
    /// DoRA's length for each output's row of the adapted weight.
    pub magnitude: Option<ParameterId>,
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
        let Some(lora @ Lora { a, b, scale, .. }) = lora.as_ref().filter(|_| !self.settings.is_adapter_off) else {
            return Ok(output);
        };
        let x = self.cast(&a.site, x, self.precision_of(a.weight))?;
        let low_rank = self.project(a, &x)?;
        let delta = self.project(b, &low_rank)?;
        let mut delta = self.scale(&b.site, &delta, *scale)?;
        if let Some(magnitude) = lora.magnitude {
            delta = self.rescale_rows((base, lora), magnitude, [&output, &delta])?;
        }
        let sum = self.add(&base.site, &output, &delta)?;
        let sum = self.cast(&base.site, &sum, output.slot.precision)?;
        self.watch.sketch(&base.site, "output", &sum.tensor).map(|()| sum)
    }

    /// What DoRA adds to the base's `output`, where LoRA would add `delta`. The rows' norms get no gradient.
    fn rescale_rows(
        &mut self,
        (base, lora): (&Matrix, &Lora),
        magnitude: ParameterId,
        [output, delta]: [&Var; 2],
    ) -> Result<Var> {
        let (site, precision) = (&format!("{}.lora_magnitude_vector", base.site), self.precision_of(magnitude));
        let norms = row_norms(self.parameters, base, Some(lora))?.into_iter().map(|norm| precision.round(norm).recip());
        let (inverses, device) = (norms.collect::<Vec<_>>(), self.parameters.device());
        let inverses = device.tensor(&inverses, &[inverses.len()], Precision::F32)?;
        let lengths = self.parameter(magnitude)?;
        let (slot, factors) = (lengths.slot, Product {}.of([&lengths.tensor, &inverses]));
        let factors = self.output((site, "factors"), factors, precision, slot.wants_gradient(), move |back, it| {
            back.give(slot, Product {}.of([&it, &inverses]))
        })?;
        let minus_one = self.unwatched(site, (device.full(&[1], -1.0)?, precision), false, |_, _| Ok(()));
        let growth = self.add(site, &factors, &minus_one)?;

        let mut unbiased = output.clone();
        if let Some(bias) = base.bias {
            let bias = self.parameter(bias)?;
            let negated = self.scale(site, &bias, -1.0)?;
            unbiased = self.add(site, output, &negated)?;
        }
        let (of_base, of_delta) = (self.multiply(site, &unbiased, &growth)?, self.multiply(site, delta, &factors)?);
        self.add(site, &of_base, &of_delta)
    }

    pub(super) fn project(&mut self, matrix: &Matrix, x: &Var) -> Result<Var> {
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

/// For each output, the norm of its weights, with any adapter's update added.
pub fn row_norms(parameters: &Parameters, base: &Matrix, lora: Option<&Lora>) -> Result<Vec<f32>> {
    let mut norms = Vec::new();
    let outputs = parameters.list[base.weight].shape[usize::from(base.transposed)];
    let whole = base.transposed.then(|| parameters.get(base.weight)).transpose()?;
    for rows in if base.transposed { Vec::from_iter(Some(0..outputs)) } else { parameters.blocks(base.weight) } {
        let read = || parameters.rows(base.weight, rows.clone(), Precision::F32);
        let mut block = whole.as_ref().map_or_else(read, |whole| Ok(whole.t()))?;
        if let Some(Lora { a, b, scale, .. }) = lora {
            let b = Scale { by: *scale }.of([&parameters.get(b.weight)?.narrow(0, rows)]).exact()?;
            block = Sum {}.of([&b.times(&parameters.get(a.weight)?).exact()?, &block]).exact()?;
        }
        norms.extend(RowDots {}.of([&block, &block]).exact()?.to_vec()?.into_iter().map(f32::sqrt));
    }
    Ok(norms)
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
