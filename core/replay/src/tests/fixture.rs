use std::num::NonZeroUsize;

use candle_core::{DType, Tensor};
use ckpt_audit_formats::json;
use ckpt_audit_sdk::{Dtype, Recipe, Side, Value};
use safetensors::SafeTensors;

use crate::*;

pub struct Fixture {
    pub subject: Subject,
    pub recipe: Recipe,
    pub rows: Vec<Row>,
    pub losses: Vec<f64>,
    pub steps: usize,
    pub memory: Option<u64>,
    tensors: Vec<(String, Tensor)>,
    bytes: Vec<(Dtype, Vec<u8>)>,
}

impl Source for Fixture {
    fn read(&self, id: usize, first: u64, out: &mut [u8]) -> std::result::Result<(), String> {
        let (dtype, bytes) = &self.bytes[id];
        out.copy_from_slice(&bytes[first as usize * dtype.size()..][..out.len()]);
        Ok(())
    }
}

/// Settings from JSON without its braces.
pub fn assignments(entries: &str) -> Assignments {
    Assignments(json::parse(&format!("{{{entries}}}")).unwrap().entries().to_vec())
}

fn row((index, row): (usize, &Value)) -> Row {
    let integers = |list: &Value| list.items().iter().map(|id| id.as_i64().unwrap()).collect();
    let floats = |list: &Value| list.items().iter().map(|mark| mark.as_f64().unwrap() as f32).collect();
    let sequences = row.get("sequences").items();
    let sides: &[Side] = if sequences.len() == 2 { &[Side::Chosen, Side::Rejected] } else { &[Side::Single] };
    let sequences = sequences.iter().zip(sides).map(|(pair, &side)| Sequence {
        side,
        input_ids: integers(&pair.items()[0]),
        labels: integers(&pair.items()[1]),
        attention_mask: None,
        marks: pair.items().get(2).map(|marks| Marks {
            starts: floats(marks.get("starts")),
            ends: floats(marks.get("ends")),
            types: Some(integers(marks.get("types"))),
            positions: Some(integers(marks.get("positions"))),
        }),
    });
    Row { number: index as u64 + 1, sequences: sequences.collect(), label: row.get("label").as_bool() }
}

impl Fixture {
    pub fn open(name: &str) -> Self {
        let file = std::fs::read(format!("{}/fixtures/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let header = SafeTensors::read_metadata(&file).unwrap().1;
        let about = json::parse(&header.metadata().as_ref().unwrap()["about"]).unwrap();
        let losses: Vec<_> = about.get("losses").items().iter().filter_map(Value::as_f64).collect();
        let mut fixture = Self {
            subject: Subject { config: about.get("config").clone(), ..Subject::default() },
            recipe: Assignments(about.get("recipe").entries().to_vec()).applied_to(&Recipe::default()),
            rows: about.get("rows").items().iter().enumerate().map(row).collect(),
            steps: losses.len(),
            losses,
            memory: None,
            tensors: candle_core::safetensors::load_buffer(&file, &Device::Cpu).unwrap().into_iter().collect(),
            bytes: Vec::new(),
        };
        fixture.subject.weights = fixture.weights("weight/");
        if !about.get("adapter").is_null() {
            let weights = fixture.weights("adapter/");
            fixture.subject.adapter = Some(Adapter { config: about.get("adapter").clone(), weights });
        }
        fixture
    }

    pub fn set(mut self, entries: &str) -> Self {
        self.recipe = assignments(entries).applied_to(&self.recipe);
        self
    }

    pub fn configure(mut self, entries: &str) -> Self {
        self.subject.config = Value::Map([self.subject.config.entries(), &assignments(entries).0].concat());
        self
    }

    /// Replaces a weight with `weight * factor + offset`.
    pub fn alter(mut self, name: &str, factor: f64, offset: f64) -> Self {
        let stored = self.store(&self.tensor("weight", name).affine(factor, offset).unwrap());
        self.subject.weights.iter_mut().find(|weight| weight.name == name).unwrap().stored = stored;
        self
    }

    /// What PyTorch had for a parameter, as float32.
    pub fn tensor(&self, group: &str, name: &str) -> Tensor {
        let plain =
            |key: &str| key.replace("base_model.model.", "").replace(".default", "").replace(".modules_to_save", "");
        let (_, tensor) = self.tensors.iter().find(|(key, _)| plain(key) == format!("{group}/{name}")).unwrap();
        tensor.to_dtype(DType::F32).unwrap().copy().unwrap()
    }

    pub fn count(&self, group: &str) -> usize {
        self.tensors.iter().filter(|(key, _)| key.starts_with(group)).count()
    }

    pub fn store(&mut self, tensor: &Tensor) -> Stored {
        let dtype = Dtype::parse(tensor.dtype().as_str()).unwrap();
        let mut bytes = Vec::new();
        tensor.write_bytes(&mut bytes).unwrap();
        self.bytes.push((dtype, bytes));
        Stored { id: self.bytes.len() - 1, dtype, shape: tensor.dims().iter().map(|&size| size as u64).collect() }
    }

    pub fn baseline(&self) -> Result<Run> {
        self.replay().baseline(self.trial())
    }

    pub fn fault(&self) -> Fault {
        self.baseline().unwrap().first_non_finite.unwrap()
    }

    pub fn fix(&self, entries: &str) -> Fix {
        let (change, run) = (assignments(entries), self.baseline().unwrap());
        let fixed = Trial { recipe: &change.applied_to(&self.recipe), ..self.trial() };
        self.replay().judge(self.trial(), &run, fixed, change).unwrap()
    }

    pub fn search(&self, suggested: &[Assignments]) -> Search {
        self.replay().search(self.trial(), &self.baseline().unwrap(), suggested).unwrap()
    }

    fn trial(&self) -> Trial<'_> {
        Trial { recipe: &self.recipe, rows: &self.rows, pad: None }
    }

    fn replay(&self) -> Replay<'_> {
        let steps = NonZeroUsize::new(self.steps).unwrap();
        Replay {
            subject: &self.subject,
            source: self,
            device: &Device::Cpu,
            steps,
            memory: self.memory,
            progress: &|_| {},
        }
    }

    fn weights(&mut self, prefix: &str) -> Vec<Weight> {
        let tensors = self.tensors.clone();
        let weight = |(key, tensor): (String, Tensor)| {
            let name = key.strip_prefix(prefix)?.to_owned();
            Some(Weight { name, stored: self.store(&tensor), ..Weight::default() })
        };
        tensors.into_iter().filter_map(weight).collect()
    }
}
