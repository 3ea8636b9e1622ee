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
    /// Whether they also give zeros for it, whatever it holds, as Paddle's do.
    pub zeroes_padding: bool,
}

impl Forward<'_> {
    pub fn embed(&mut self, embedding: &Embedding, ids: &[u32]) -> Result<Var> {
        let &Embedding { ref site, weight, padding, zeroes_padding } = embedding;
        let (precision, device) = (self.precision_of(weight), self.parameters.device);
        let mut used = ids.to_vec();
        used.sort_unstable();
        used.dedup();
        // Only the rows in use are read, and neighbours together.
        let is_zeroed = |id: &u32| zeroes_padding && Some(*id) == padding;
        let runs = used.chunk_by(|a, b| a + 1 == *b && !is_zeroed(a) && !is_zeroed(b)).map(|run| {
            let rows = self.parameters.rows(weight, run[0] as usize..run[0] as usize + run.len(), precision)?;
            Ok(if is_zeroed(&run[0]) { rows.zeros_like()? } else { rows })
        });
        let places = Tensor::from_iter(ids.iter().map(|id| used.partition_point(|other| other < id) as u32), device)?;
        let output = Tensor::cat(&runs.collect::<Result<Vec<_>>>()?, 0)?.index_select(&places, 0)?;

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
