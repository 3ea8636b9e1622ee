//! Puts a saved or a planned LoRA on a module.

use ckpt_audit_compute::Precision;

use super::Builder;
use crate::ops::{Linear, Lora, Matrix};
use crate::parameters::{Kind, ParameterId, Start};
use crate::residual::Removal;
use crate::{Error, Result};

/// The two matrices of an adapter: how their names end, and which of them starts at zero.
pub struct Halves {
    endings: [&'static str; 2],
    kinds: [Kind; 2],
    /// The bound on the other's values, given the inputs.
    bound: fn(usize) -> f32,
}

const OF_LINEAR: Halves = Halves {
    endings: ["lora_A.weight", "lora_B.weight"],
    kinds: [Kind::LoraA, Kind::LoraB],
    bound: |inputs| (inputs as f32).sqrt().recip(),
};
/// peft draws these from the standard normal distribution, and this bound gives that variance.
pub const OF_EMBEDDING: Halves = Halves {
    endings: ["lora_embedding_A", "lora_embedding_B"],
    kinds: [Kind::LoraB, Kind::LoraA],
    bound: |_| 3f32.sqrt(),
};

impl Builder<'_> {
    pub(super) fn adapt(&mut self, base: Matrix, inputs: usize, outputs: usize) -> Result<Linear> {
        let planned = self.lora.planned_rank(&base.site, true);
        let Some(mut lora) = self.low_rank(&base.site, [inputs, outputs], planned, &OF_LINEAR)? else {
            return Ok(Linear { base, lora: None });
        };
        if let Some(subspace) = self.lora.removed_subspace(base.transposed) {
            let rank = self.parameters[lora.a.weight].shape[0];
            let weight = &mut self.parameters[base.weight];
            let (Start::Stored(stored), None) = (&weight.start, weight.quantization) else {
                return Err(Error::Adapter(
                    "replay does not implement PiSSA or OLoRA on a quantized base; use --set quantize=none".to_owned(),
                ));
            };
            let share = if subspace == crate::residual::Subspace::Principal { 1.0 } else { lora.scale };
            weight.start = Start::Residual(stored.clone(), Removal { subspace, rank, share });
        }
        lora.magnitude = self.magnitude(&base, outputs)?;
        Ok(Linear { base, lora: Some(lora) })
    }

    pub(super) fn low_rank(
        &mut self,
        site: &str,
        [inputs, outputs]: [usize; 2],
        planned: Option<usize>,
        halves: &Halves,
    ) -> Result<Option<Lora>> {
        let names = halves.endings.map(|ending| format!("{site}.{ending}"));
        let [saved_a, saved_b] = names.each_ref().map(|name| self.adapter.take(name).map_err(Error::Adapter));
        let saved = [saved_a?, saved_b?];
        let rank = match (saved, planned.filter(|_| self.adapter.is_empty())) {
            ([None, None], None) => return Ok(None),
            ([None, None], Some(rank)) => rank,
            ([Some(a), Some(_)], _) => a.stored.shape.first().map_or(1, |&rank| rank.max(1) as usize),
            _ => return Err(Error::Adapter(format!("it has only one of {}; save it again", names.join(" and ")))),
        };
        let [a, b] = [0, 1].map(|half| {
            let (name, shape, kind) = (&names[half], [[rank, inputs], [outputs, rank]][half], halves.kinds[half]);
            let start = if kind == Kind::LoraB { Start::Zeros } else { Start::Random((halves.bound)(inputs)) };
            let weight = match saved[half] {
                Some(saved) => self.push_saved(name, &shape, kind, saved, self.adapter_dtype(), true),
                None => Ok(self.push_new(name, &shape, kind, start, self.adapter_dtype())),
            };
            let site = name.trim_end_matches(".weight").to_owned();
            weight.map(|weight| Matrix { site, weight, bias: None, transposed: false }).map_err(Error::Adapter)
        });
        Ok(Some(Lora { a: a?, b: b?, scale: self.lora.scale(site, rank), magnitude: None }))
    }

    fn magnitude(&mut self, base: &Matrix, outputs: usize) -> Result<Option<ParameterId>> {
        let (name, dtype) = (format!("{}.lora_magnitude_vector", base.site), self.adapter_dtype());
        match self.adapter.take(&name).map_err(Error::Adapter)? {
            Some(saved) => {
                self.push_saved(&name, &[outputs], Kind::Matrix, saved, dtype, true).map(Some).map_err(Error::Adapter)
            }
            None if !self.lora.is_dora() => Ok(None),
            None if self.adapter.is_empty() => {
                Ok(Some(self.push_new(&name, &[outputs], Kind::Matrix, Start::NormsOf(base.clone()), dtype)))
            }
            None => Err(Error::Adapter(format!("it has use_dora=true and lacks {name}; save it again"))),
        }
    }

    fn adapter_dtype(&self) -> Option<Precision> {
        self.casts().of(true, true)
    }
}
