//! Runs the plugin through the ABI, on a model of 16 tokens: 0 pads, 1 starts and 2 ends.

use std::ops::ControlFlow;

use ckpt_audit_label_mask::LabelMask;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Handle, Outcome, Session, Supplier};
use ckpt_audit_sdk::{Data, Dtype, File, Role, Row, Sequence, Setting, Side, Source, Stats, Tensor, Value};

pub const WIDTH: usize = 16;

#[derive(Clone, Default)]
pub struct TestRow {
    sequences: Vec<TestSequence>,
    fields: Vec<(String, Value)>,
}

#[derive(Clone)]
struct TestSequence {
    side: Side,
    ids: Vec<i64>,
    labels: Vec<i64>,
    mask: Option<Vec<i64>>,
}

pub fn row(ids: &[i64], labels: &[i64]) -> TestRow {
    TestRow::default().and(Side::Single, ids, labels).field("labels", Value::Null)
}

impl TestRow {
    pub fn and(mut self, side: Side, ids: &[i64], labels: &[i64]) -> Self {
        self.sequences.push(TestSequence { side, ids: ids.to_vec(), labels: labels.to_vec(), mask: None });
        self
    }

    pub fn mask(mut self, mask: &[i64]) -> Self {
        self.sequences[0].mask = Some(mask.to_vec());
        self
    }

    pub fn field(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.fields.push((name.to_owned(), value.into()));
        self
    }
}

pub struct Case {
    pub tables: Tables,
    pub embedding: Vec<f32>,
    rows: Vec<TestRow>,
}

impl Case {
    pub fn new(rows: impl IntoIterator<Item = TestRow>) -> Self {
        let mut tensor = Tensor::default();
        (tensor.name, tensor.shape) = ("model.embed_tokens.weight".to_owned(), vec![WIDTH as u64; 2]);
        (tensor.dtype, tensor.role, tensor.stats) = (Dtype::F32, Role::Weight, Some(Stats::default()));
        let mut data = Data::default();
        (data.path, data.pad, data.bos, data.eos) = ("train.jsonl".to_owned(), Some(0), Some(1), vec![2]);
        let mut config = File::default();
        config.path = "config.json".to_owned();
        let tables = Tables { files: vec![config], tensors: vec![tensor], data: Some(data), ..Tables::default() };
        let embedding = (0..WIDTH * WIDTH).map(|at| f32::from(at / WIDTH == at % WIDTH)).collect();
        Self { tables, embedding, rows: rows.into_iter().collect() }.config([("model_type", "llama".into())])
    }

    pub fn config<const N: usize>(mut self, entries: [(&str, Value); N]) -> Self {
        self.tables.files[0].metadata = Value::map(entries);
        self
    }

    pub fn pad(mut self, id: i64) -> Self {
        self.tables.data.as_mut().unwrap().pad = Some(id);
        self
    }

    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        let mut setting = Setting::default();
        (setting.key, setting.value, setting.source) = (key.to_owned(), value.into(), Source::CommandLine);
        self.tables.recipe.settings.push(setting);
        self
    }

    pub fn run(&self) -> Outcome {
        let outcome = Session::new(&self.tables, self).check(&Handle::linked::<LabelMask>().unwrap(), &[]);
        assert_eq!((&outcome.failure, &outcome.supply_failure), (&None, &None));
        outcome
    }

    /// Asserts the one finding, as `severity rule`, and some of its words.
    #[track_caller]
    pub fn finds(&self, expected: &str, words: &str) {
        let findings = self.run().findings;
        let [finding] = &findings[..] else { panic!("expected one finding: {findings:#?}") };
        assert_eq!(format!("{} {}", finding.severity, finding.rule), expected, "{}", finding.message);
        assert!(finding.message.contains(words) && !finding.fix.is_empty(), "{}", finding.message);
    }

    #[track_caller]
    pub fn is_quiet(&self) {
        assert_eq!(self.run().findings, []);
    }
}

impl Supplier for Case {
    fn stored(&self, _: usize, _: u64, _: &mut [u8]) -> Result<(), String> {
        Err("the plugin reads only floats".to_owned())
    }

    fn floats(&self, _: usize, first: u64, out: &mut [f32]) -> Result<(), String> {
        out.copy_from_slice(&self.embedding[first as usize..][..out.len()]);
        Ok(())
    }

    fn rows(&self, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String> {
        let _ = self.rows.iter().zip(1..).try_for_each(|(row, number)| {
            let sequences = row.sequences.iter().map(|own| {
                let mut sequence = Sequence::default();
                (sequence.side, sequence.input_ids, sequence.labels) = (own.side, &own.ids, &own.labels);
                sequence.attention_mask = own.mask.as_deref();
                sequence
            });
            visit(&Row::new(number, &sequences.collect::<Vec<_>>(), &Value::Map(row.fields.clone())))
        });
        Ok(())
    }
}
