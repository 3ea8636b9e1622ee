//! A model of 16 tokens, in which 0 pads, 1 starts and 2 ends.

use ckpt_audit_label_mask::LabelMask;
use ckpt_audit_sdk::Value;
pub use ckpt_audit_sdk::testing::TestRow;
use ckpt_audit_sdk::testing::{self, Checked, TestTensor};

pub const WIDTH: usize = 16;

pub fn row(ids: &[i64], labels: &[i64]) -> TestRow {
    TestRow::new(ids, labels)
}

pub struct Case {
    /// All but the embedding.
    pub rest: testing::Case,
    pub embedding: Vec<f32>,
}

impl Case {
    pub fn new(rows: impl IntoIterator<Item = TestRow>) -> Self {
        let embedding = (0..WIDTH * WIDTH).map(|at| f32::from(at / WIDTH == at % WIDTH)).collect();
        Self { rest: testing::Case::new().rows(rows), embedding }.pad(0).config([("model_type", "llama".into())])
    }

    pub fn config<const N: usize>(self, entries: [(&str, Value); N]) -> Self {
        Self { rest: self.rest.file("config.json", Value::map(entries)), ..self }
    }

    pub fn pad(self, id: i64) -> Self {
        Self { rest: self.rest.special_tokens(Some(1), Some(id), &[2]), ..self }
    }

    pub fn set(self, key: &str, value: impl Into<Value>) -> Self {
        Self { rest: self.rest.set(key, value), ..self }
    }

    pub fn run(&self) -> Checked {
        let embedding = TestTensor::new("model.embed_tokens.weight", [WIDTH as u64; 2], self.embedding.clone());
        self.rest.clone().tensor(embedding).check::<LabelMask>()
    }

    /// Asserts the one finding, as `severity rule`, and some of its words.
    #[track_caller]
    pub fn finds(&self, expected: &str, words: &str) {
        let checked = self.run();
        assert_eq!(checked.found(), [expected], "{:#?}", checked.findings);
        let finding = &checked.findings[0];
        assert!(finding.message.contains(words) && !finding.fix.is_empty(), "{}", finding.message);
    }

    #[track_caller]
    pub fn is_quiet(&self) {
        assert_eq!(self.run().findings, []);
    }
}
