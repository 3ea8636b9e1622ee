//! `nn.Embedding`.

use crate::Result;
use crate::parameters::ParameterId;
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
            back.give_parameter(
                weight,
                gradient.scatter_add(&places, back.parameters.list[weight].shape[0])?,
                precision,
            )
        })
    }
}
