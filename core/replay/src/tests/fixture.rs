use std::num::NonZeroUsize;

use ckpt_audit_compute::Device;
use ckpt_audit_compute::cuda::Gpu;
use ckpt_audit_formats::{json, widen};
use ckpt_audit_sdk::{Dtype, Recipe, Side, Value};
use safetensors::SafeTensors;

use super::stand_in;
use crate::places::Pieces;
use crate::*;

/// Small enough to split even these models.
pub const TINY: Pieces = Pieces { weight: 40, scores: 200, logits: 100 };

pub struct Fixture {
    pub subject: Subject,
    pub recipe: Recipe,
    pub rows: Vec<Row>,
    pub course: Course,
    pub losses: Vec<f64>,
    pub steps: usize,
    pub places: Places,
    /// What PyTorch recorded, by its key.
    recorded: Vec<(String, Stored)>,
    pub bytes: Bytes,
}

/// Each stored tensor, by its id.
#[derive(Default)]
pub struct Bytes(Vec<(Dtype, Vec<u8>)>);

impl Source for Bytes {
    fn floats(&self, id: usize, first: u64, out: &mut [f32]) -> std::result::Result<(), String> {
        let (dtype, bytes) = &self.0[id];
        widen(*dtype, &bytes[first as usize * dtype.size()..], out);
        Ok(())
    }

    fn halves(&self, id: usize, first: u64, out: &mut [u8]) -> std::result::Result<(), String> {
        out.copy_from_slice(&self.0[id].1[first as usize * 2..][..out.len()]);
        Ok(())
    }
}

impl Bytes {
    fn store(&mut self, dtype: Dtype, bytes: Vec<u8>, shape: Vec<u64>) -> Stored {
        self.0.push((dtype, bytes));
        Stored { id: self.0.len() - 1, dtype, shape, first: 0 }
    }
}

thread_local! {
    static DEVICE: Device = match stand_in::is_inside() {
        true => Device::cuda(&Gpu::open(0).unwrap(), &library()).unwrap(),
        false => Device::cpu(),
    };
}

/// Runs a test on the CPU, and then on a GPU with tensor cores.
pub fn on_each_device(test: impl FnOnce()) {
    test();
    if !stand_in::is_inside() {
        stand_in::run_this_test(90);
    }
}

/// Settings from JSON without its braces.
pub fn assignments(entries: &str) -> Assignments {
    Assignments(json::parse(&format!("{{{entries}}}")).unwrap().entries().to_vec())
}

fn row((index, row): (usize, &Value), is_packed: bool) -> Row {
    let integers = |list: &Value| list.items().iter().map(|id| id.as_i64().unwrap()).collect();
    let floats = |list: &Value| list.items().iter().map(|mark| mark.as_f64().unwrap() as f32).collect();
    let sequences = row.get("sequences").items();
    let sides: &[Side] =
        if sequences.len() == 2 && !is_packed { &[Side::Chosen, Side::Rejected] } else { &[Side::Single; 2] };
    let sequences = sequences.iter().zip(sides).map(|(pair, &side)| Sequence {
        side,
        input_ids: integers(&pair.items()[0]),
        labels: integers(&pair.items()[1]),
        attention_mask: None,
        types: pair.items().get(2).map(|marks| integers(marks.get("types"))),
        marks: pair.items().get(2).map(|marks| Marks {
            starts: floats(marks.get("starts")),
            ends: floats(marks.get("ends")),
            positions: Some(integers(marks.get("positions"))),
        }),
    });
    let (label, target) = (row.get("label").as_bool(), row.get("target").as_f64());
    Row { number: index as u64 + 1, sequences: sequences.collect(), label, target, ..Row::default() }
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
            rows: about
                .get("rows")
                .items()
                .iter()
                .enumerate()
                .map(|it| row(it, about.get("recipe").has("packing")))
                .collect(),
            steps: losses.len(),
            losses,
            course: Course::default(),
            places: Places::only(DEVICE.with(Device::clone)),
            recorded: Vec::new(),
            bytes: Bytes::default(),
        };
        fixture.places.first.pieces = TINY;
        for (key, view) in SafeTensors::deserialize(&file).unwrap().iter() {
            let (dtype, shape) = (Dtype::parse(&view.dtype().to_string().to_lowercase()), view.shape().iter());
            let stored = fixture.bytes.store(dtype.unwrap(), view.data().into(), shape.map(|&it| it as u64).collect());
            fixture.recorded.push((key.to_owned(), stored));
        }
        fixture.recorded.sort_by(|a, b| a.0.cmp(&b.0));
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
    pub fn alter(mut self, name: &str, factor: f32, offset: f32) -> Self {
        let stored = self.store(name, self.values("weight", name).iter().map(|weight| weight * factor + offset));
        self.subject.weights.iter_mut().find(|weight| weight.name == name).unwrap().stored = stored;
        self
    }

    /// What PyTorch had for a parameter.
    pub fn values(&self, group: &str, name: &str) -> Vec<f32> {
        let stored = self.recorded(group, name);
        let mut values = vec![0.0; stored.shape.iter().product::<u64>() as usize];
        self.bytes.floats(stored.id, 0, &mut values).unwrap();
        values
    }

    pub fn count(&self, group: &str) -> usize {
        self.recorded.iter().filter(|(key, _)| key.starts_with(group)).count()
    }

    /// As float32, in the shape of the weight with this name.
    pub fn store(&mut self, name: &str, values: impl Iterator<Item = f32>) -> Stored {
        let shape = self.recorded("weight", name).shape.clone();
        self.bytes.store(Dtype::F32, values.flat_map(f32::to_le_bytes).collect(), shape)
    }

    pub fn baseline(&self) -> Result<Run> {
        self.replay().baseline()
    }

    pub fn fault(&self) -> Fault {
        self.baseline().unwrap().first_non_finite.unwrap()
    }

    pub fn fix(&self, entries: &str) -> Fix {
        self.replay().judge(&self.baseline().unwrap(), assignments(entries)).unwrap()
    }

    pub fn search(&self, suggested: &[Assignments]) -> Search {
        self.replay().search(&self.baseline().unwrap(), suggested).unwrap()
    }

    pub fn replay(&self) -> Replay<'_> {
        let Self { subject, recipe, rows, course, places, .. } = self;
        let steps = NonZeroUsize::new(self.steps).unwrap();
        Replay { subject, source: &self.bytes, recipe, rows, course, pad: None, places, steps, progress: &|_| {} }
    }

    fn recorded(&self, group: &str, name: &str) -> &Stored {
        let plain =
            |key: &str| key.replace("base_model.model.", "").replace(".default", "").replace(".modules_to_save", "");
        let is_it =
            |key: &str| plain(key).trim_end_matches(".weight") == format!("{group}/{name}").trim_end_matches(".weight");
        &self.recorded.iter().find(|(key, _)| is_it(key)).unwrap_or_else(|| panic!("no {group}/{name}")).1
    }

    fn weights(&self, prefix: &str) -> Vec<Weight> {
        let weight = |(key, stored): &(String, Stored)| {
            Some(Weight { name: key.strip_prefix(prefix)?.to_owned(), stored: stored.clone(), ..Weight::default() })
        };
        self.recorded.iter().filter_map(weight).collect()
    }
}
