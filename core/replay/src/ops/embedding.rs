//! `nn.Embedding`.

use candle_core::{DType, Tensor};

use crate::Result;
use crate::parameters::ParameterId;
use crate::tape::{Forward, Var};

pub struct Embedding {
    pub site: String,
    pub weight: ParameterId,
    /// The row that look-ups send no gradient to.
    pub padding: Option<u32>,
}

impl Forward<'_> {
    pub fn embed(&mut self, embedding: &Embedding, ids: &[u32]) -> Result<Var> {
        let &Embedding { ref site, weight, padding } = embedding;
        let (precision, device) = (self.precision_of(weight), self.parameters.device);
        let row = |&id: &u32| self.parameters.rows(weight, id as usize..id as usize + 1, precision);
        let output = Tensor::cat(&ids.iter().map(row).collect::<Result<Vec<_>>>()?, 0)?;

        let (places, ids): (Vec<u32>, Vec<u32>) = (0..).zip(ids).filter(|(_, id)| Some(**id) != padding).unzip();
        let device = device.clone();
        self.output((site, "output"), &output, precision, self.trains(weight), move |back, gradient| {
            let mut table = Tensor::zeros(back.parameters.list[weight].shape.as_slice(), DType::F32, &device)?;
            if !ids.is_empty() {
                let rows = gradient.index_select(&Tensor::new(places, &device)?, 0)?;
                table = table.index_add(&Tensor::new(ids, &device)?, &rows, 0)?;
            }
            back.give_parameter(weight, table, precision)
        })
    }
}
