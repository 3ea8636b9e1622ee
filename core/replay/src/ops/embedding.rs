//! `nn.Embedding`.

use ckpt_audit_compute::Precision;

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
}

impl Forward<'_> {
    pub fn embed(&mut self, embedding: &Embedding, ids: &[u32]) -> Result<Var> {
        let &Embedding { ref site, weight, padding, zeroes_padding } = embedding;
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
