//! `nn.Embedding`, and peft's LoRA around it.

use ckpt_audit_compute::Precision;

use super::Lora;
use crate::Result;
use crate::parameters::{ParameterId, distinct};
use crate::tape::{Forward, Var};

pub struct Embedding {
    pub site: String,
    pub weight: ParameterId,
    /// The row that look-ups send no gradient to.
    pub padding: Option<u32>,
    /// Whether they also give zeros for it, whatever it holds, as Paddle's do.
    pub zeroes_padding: bool,
    /// A factor on the rows, which is first rounded to their dtype.
    pub scale: Option<f32>,
    /// Its A has a column for each token.
    pub lora: Option<Lora>,
}

impl Forward<'_> {
    pub fn embed(&mut self, embedding: &Embedding, ids: &[u32]) -> Result<Var> {
        let Embedding { site, padding, scale, lora, .. } = embedding;
        let mut rows = self.look_up(embedding, ids)?;
        let scale = scale.map(|scale| rows.slot.precision.round(scale));
        if let Some(scale) = scale {
            rows = self.scale(site, &rows, scale)?;
        }
        if let Some(lora) = lora.as_ref().filter(|_| !self.settings.is_adapter_off) {
            let a = self.parameter(lora.a.weight)?;
            let (a, columns) = (self.transposed(&lora.a.site, &a), ids.iter().map(|&id| id as usize));
            let places = ids.iter().map(|&id| (Some(id) != *padding).then_some(id as usize));
            let low_rank = self.rows(&lora.a.site, &a, &columns.collect::<Vec<_>>(), places.collect())?;
            let delta = self.project(&lora.b, &low_rank)?;
            let delta = self.scale(&lora.b.site, &delta, lora.scale * scale.unwrap_or(1.0))?;
            let sum = self.add(site, &rows, &delta)?;
            rows = self.cast(site, &sum, rows.slot.precision)?;
        }
        self.watch.sketch(site, "output", &rows.tensor).map(|()| rows)
    }

    fn look_up(&mut self, embedding: &Embedding, ids: &[u32]) -> Result<Var> {
        let &Embedding { ref site, weight, padding, zeroes_padding, .. } = embedding;
        let precision = self.precision_of(weight);
        let without = |skipped: Option<u32>| -> Vec<_> {
            ids.iter().map(|&id| (Some(id) != skipped).then_some(id as usize)).collect()
        };
        let output = self.parameters.gather(weight, &without(padding.filter(|_| zeroes_padding)))?;
        let places = without(padding);
        self.output((site, "output"), output, precision, self.trains(weight), move |back, gradient| {
            // Only the rows in use are summed and rounded, as the rest of the table's gradient is 0.
            let (used, among_used) = distinct(&places);
            let sums = gradient.device().zeros(&[used.len(), gradient.shape()[1]], Precision::F32)?;
            gradient.scatter_add(&among_used, &sums)?;
            back.give_rows(weight, &used, sums)
        })
    }
}
