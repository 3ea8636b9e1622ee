//! The model's files that say how its text becomes tokens.

use std::path::{Path, PathBuf};

use ckpt_audit_formats::{OpenFile, json, text};
use ckpt_audit_sdk::{Data, Value};
use ckpt_audit_store as store;
use jiter::Jiter;

use crate::Error;

pub struct ModelFiles {
    folders: Vec<PathBuf>,
    pub tokenizer_config: Value,
    special_tokens_map: Value,
    /// `generation_config.json` and `config.json`, with the text model's part of a multimodal one.
    configs: Vec<Value>,
}

impl ModelFiles {
    /// A damaged file counts as absent here, so that the checkpoint's report can name it. Text needs them sound:
    /// see [`check_tokenizer_settings`](Self::check_tokenizer_settings).
    pub fn new(folders: &[PathBuf]) -> Self {
        let read = |name| find(folders, name).and_then(|path| read_json(&path).ok()).unwrap_or_default();
        let config = read("config.json");
        Self {
            folders: folders.to_vec(),
            tokenizer_config: read("tokenizer_config.json"),
            special_tokens_map: read("special_tokens_map.json"),
            configs: vec![read("generation_config.json"), config.get("text_config").clone(), config],
        }
    }

    pub fn find(&self, name: &str) -> Option<PathBuf> {
        find(&self.folders, name)
    }

    pub fn config(&self) -> &Value {
        self.configs.last().unwrap_or(&Value::Null)
    }

    /// The `model_type` of `config.json`.
    pub fn family(&self) -> Option<&str> {
        self.config().get("model_type").as_str()
    }

    /// Whether the name of the config's class ends so.
    pub fn has_class(&self, ending: &str) -> bool {
        self.config().get("architectures").items().iter().filter_map(Value::as_str).any(|class| class.ends_with(ending))
    }

    /// The `tokenizer.json` or else a WordPiece `vocab.txt`. ERNIE-M's is only an index into a SentencePiece model.
    pub fn tokenizer(&self) -> Option<PathBuf> {
        let is_word_piece = |list: &PathBuf| {
            ["sentencepiece.bpe.model", "spm_cased_simp_sampled.model", "bpe.codes", "merges.txt"]
                .iter()
                .all(|other| !store::exists(&list.with_file_name(other)))
        };
        self.find("tokenizer.json").or_else(|| self.find("vocab.txt").filter(is_word_piece))
    }

    pub fn check_tokenizer_settings(&self) -> Result<(), Error> {
        let mut paths = ["tokenizer_config.json", "special_tokens_map.json"].into_iter().filter_map(|n| self.find(n));
        paths.try_for_each(|path| read_json(&path).map(drop))
    }

    /// The text of a special token, such as `eos_token`.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        let tokens = [self.tokenizer_config.get(name), self.special_tokens_map.get(name)];
        tokens.into_iter().find_map(|token| token.as_str().or(token.get("content").as_str()))
    }

    pub fn names_special_tokens(&self) -> bool {
        self.special_token("eos_token").is_some()
    }

    /// The ids that the model's configs give a special token.
    pub fn configured_ids(&self, name: &str) -> impl Iterator<Item = i64> {
        let key = format!("{name}_id");
        let values = self.configs.iter().map(move |config| config.get(&key));
        values.flat_map(|value| value.items().iter().chain([value])).filter_map(Value::as_i64).filter(|&id| id >= 0)
    }

    /// The special tokens. The tokenizer's come first, since they are what the data was made with.
    pub fn info(&self, data: &Path) -> Data {
        let added = self.find("tokenizer.json").and_then(|path| added_tokens(&path)).unwrap_or_default();
        let ids = |name| {
            let own = self.special_token(name).and_then(|token| {
                let is_token = |entry: &Value| entry.get("content").as_str() == Some(token);
                let listed = added.items().iter().find(|entry| is_token(entry));
                let decoder = self.tokenizer_config.get("added_tokens_decoder").entries();
                let decoded = || decoder.iter().find(|(_, entry)| is_token(entry))?.0.parse().ok();
                listed.and_then(|entry| entry.get("id").as_i64()).or_else(decoded)
            });
            own.into_iter().chain(self.configured_ids(name))
        };
        let mut info = Data::default();
        info.path = data.display().to_string();
        (info.bos, info.pad) = (ids("bos_token").next(), ids("pad_token").next());
        for id in ids("eos_token") {
            if !info.eos.contains(&id) {
                info.eos.push(id);
            }
        }
        // transformers reads `config.json` for this only when there is no `generation_config.json`.
        let has_own = self.find("generation_config.json").is_some();
        let stops = self.configs[if has_own { 0..1 } else { 1..3 }].iter().map(|config| config.get("eos_token_id"));
        info.stops = stops.flat_map(|ids| ids.items().iter().chain([ids])).filter_map(Value::as_i64).collect();
        info.stops.dedup();
        info.special = added.items().iter().filter_map(|token| token.get("id").as_i64()).collect();
        info.special.sort_unstable();
        // A speech model's letters are only in its `vocab.json`.
        let letters = || read_json(&self.find("vocab.json").filter(|_| self.has_class("ForCTC"))?).ok();
        info.unknown = ids("unk_token").next().or_else(|| letters()?.get(self.special_token("unk_token")?).as_i64());
        info
    }

    /// The chat template of this name, `default` or `tool_use`, and the file that holds it.
    pub fn chat_template(&self, name: &str) -> Result<Option<(PathBuf, String)>, Error> {
        let file = match name {
            "default" => "chat_template.jinja".to_owned(),
            _ => format!("additional_chat_templates/{name}.jinja"),
        };
        for folder in &self.folders {
            let path = folder.join(&file);
            if store::is_file(&path) {
                return read_text(&path).map(|source| Some((path, source)));
            }
            for path in ["tokenizer_config.json", "chat_template.json"].map(|config| folder.join(config)) {
                let config = if store::is_file(&path) { read_json(&path)? } else { continue };
                let templates = config.get("chat_template");
                let named = templates.items().iter().find(|entry| entry.get("name").as_str() == Some(name));
                let only = templates.as_str().filter(|_| name == "default");
                if let Some(source) = named.and_then(|entry| entry.get("template").as_str()).or(only) {
                    return Ok(Some((path, source.to_owned())));
                }
            }
        }
        Ok(None)
    }
}

fn find(folders: &[PathBuf], name: &str) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(name)).find(|path| store::is_file(path))
}

pub fn read_text(path: &Path) -> Result<String, Error> {
    let file = OpenFile::open(path).map_err(|cause| Error::new(path, cause))?;
    text::read(&file).map_err(|cause| Error::new(path, cause))
}

pub fn read_json(path: &Path) -> Result<Value, Error> {
    json::parse(&read_text(path)?).map_err(|cause| Error::new(path, format!("{cause}; restore the file")))
}

/// The `added_tokens` of a `tokenizer.json`, without building its vocabulary.
fn added_tokens(path: &Path) -> Option<Value> {
    let text = read_text(path).ok()?;
    let mut json = Jiter::new(text.as_bytes());
    let mut found = json.next_object().ok()?? == "added_tokens";
    while !found {
        json.next_skip().ok()?;
        found = json.next_key().ok()?? == "added_tokens";
    }
    Some(json::convert(&json.next_value().ok()?))
}
