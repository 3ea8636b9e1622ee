//! A folder with a tiny model's files, and data read against it.

#![allow(dead_code, reason = "each test file uses a part")]

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use ckpt_audit_data::{Dataset, Error};
use ckpt_audit_sdk::{IGNORE_INDEX, Recipe, Setting, Source, Value};
use serde_json::json;
use tempfile::TempDir;

/// The special tokens, then one token a word.
const WORDS: [&str; 12] =
    ["<pad>", "<s>", "</s>", "?", "user", "assistant", "hi", "there", "yes", "no", "think", "bye"];
pub const TEMPLATE: &str = "{% for m in messages %}<s>{{ m.role }} {{ m.content.strip() }}</s>\n{% endfor %}\
    {% if add_generation_prompt %}<s>assistant {% endif %}";

pub struct Model {
    folder: TempDir,
    recipe: Recipe,
}

/// A row's number, and the ids and labels of each of its sequences.
pub type Read = (u64, Vec<(Vec<i64>, Vec<i64>)>);

impl Model {
    pub fn bare() -> Self {
        Self { folder: TempDir::new().unwrap(), recipe: Recipe::default() }
    }

    pub fn with_tokenizer() -> Self {
        let added = WORDS[..3].iter().enumerate().map(|(id, word)| {
            json!({"id": id, "content": word, "special": true,
                   "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        let vocabulary: serde_json::Map<_, _> =
            WORDS.iter().zip(0..).map(|(w, id)| (w.to_string(), json!(id))).collect();
        let tokenizer = json!({
            "added_tokens": added.collect::<Vec<_>>(),
            "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst"},
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
        });
        let config = json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE});
        Self::bare().file("tokenizer.json", tokenizer.to_string()).file("tokenizer_config.json", config.to_string())
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.folder.path().join(name), content).unwrap();
        self
    }

    pub fn set(mut self, key: &str, value: impl Into<Value>, source: Source) -> Self {
        let mut setting = Setting::default();
        (setting.key, setting.value, setting.source) = (key.to_owned(), value.into(), source);
        self.recipe.settings.push(setting);
        self
    }

    pub fn open(&self, data: impl AsRef<[u8]>) -> Result<Dataset, Error> {
        let path = self.folder.path().join("rows.data");
        fs::write(&path, data).unwrap();
        self.open_path(&path)
    }

    fn open_path(&self, path: &Path) -> Result<Dataset, Error> {
        Dataset::open(path, &[self.folder.path().to_owned()], &self.recipe)
    }

    pub fn read(&self, data: impl AsRef<[u8]>) -> Result<Vec<Read>, Error> {
        rows_of(&self.open(data)?)
    }

    pub fn read_path(&self, path: &Path) -> Result<Vec<Read>, Error> {
        rows_of(&self.open_path(path)?)
    }

    /// One row's sequences as words, with the labelled ones in brackets.
    pub fn spell(&self, row: serde_json::Value) -> Vec<String> {
        let word = |(&id, &label): (&i64, &i64)| match label {
            IGNORE_INDEX => WORDS[id as usize].to_owned(),
            _ => format!("[{}]", WORDS[id as usize]),
        };
        let (_, sequences) = self.read(row.to_string()).unwrap().remove(0);
        sequences.iter().map(|(ids, labels)| ids.iter().zip(labels).map(word).collect::<Vec<_>>().join(" ")).collect()
    }

    #[track_caller]
    pub fn refuses(&self, data: impl AsRef<[u8]>, words: &str) {
        let message = self.read(data).unwrap_err().to_string();
        assert!(message.contains("rows.data") && message.contains(words), "{message}");
    }
}

fn rows_of(data: &Dataset) -> Result<Vec<Read>, Error> {
    let mut rows = Vec::new();
    data.rows(&|_| {}, &mut |row| {
        rows.push((row.number, row.sequences.iter().map(|s| (s.input_ids.to_vec(), s.labels.to_vec())).collect()));
        ControlFlow::Continue(())
    })?;
    Ok(rows)
}
