//! A record's columns as the sequences that enter the model.

mod columns;
mod packed;
mod raw;
mod span;
mod tokenized;
mod whole;

use std::path::Path;
use std::sync::OnceLock;

use ckpt_audit_sdk::{Cutting, Recipe, Source, Value};

use crate::Error;
use crate::model::ModelFiles;
use crate::record::{Record, Tokens};
use crate::text::Tokenizer;
use columns::Columns;
use raw::{RawRow, Supervise};
use span::RawSpans;
use whole::Texts;

pub struct Layouts {
    model: ModelFiles,
    tokenizer: OnceLock<Result<Tokenizer, String>>,
    has_tokenizer: bool,
    supervise: Supervise,
    is_seq2seq: bool,
    is_classifier: bool,
    columns: Columns,
    pub cutting: Cutting,
}

impl Layouts {
    pub fn new(model: ModelFiles, recipe: &Recipe) -> Self {
        let supervise = match recipe.get("supervise").filter(|_| recipe.is("supervise", "all")) {
            None => Supervise::Completion,
            Some(setting) if setting.source == Source::Framework => Supervise::AllButPrompts,
            Some(_) => Supervise::All,
        };
        Self {
            is_seq2seq: model.config().get("is_encoder_decoder").as_bool() == Some(true)
                && !model.has_class("ForSequenceClassification"),
            is_classifier: recipe.is("loss", "classification")
                || model.has_class("ForSequenceClassification")
                || model.has_class("ForMaskedLM"),
            has_tokenizer: model.tokenizer().is_some(),
            model,
            tokenizer: OnceLock::new(),
            supervise,
            columns: Columns::new(recipe),
            cutting: Cutting::of(recipe),
        }
    }

    /// Empty when the row has images, whose tokens only the model's processor knows, or fits no layout.
    pub fn sequences(&self, record: &mut Record) -> Result<Vec<Tokens>, String> {
        let mut sequences = self.as_given(record)?;
        if self.is_seq2seq {
            sequences.iter_mut().for_each(whole::part);
        } else if self.is_classifier {
            record.publish_tokens("token_type_ids");
        }
        Ok(sequences)
    }

    fn as_given(&self, record: &mut Record) -> Result<Vec<Tokens>, String> {
        if has_media(record) {
            return Ok(Vec::new());
        }
        let sequences = tokenized::sequences(record)?;
        if !sequences.is_empty() || !self.columns.rename(record) {
            return Ok(sequences);
        } else if let Some(row) = RawSpans::recognise(record) {
            // Spans count characters, so they can be checked with no tokenizer.
            let max_length = self.cutting.max_length;
            return if self.has_tokenizer { row.tokenize(self.tokenizer()?, max_length) } else { Ok(sequences) };
        }
        let has_class = ["label", "labels"].iter().any(|column| !record.field(column).is_null());
        let texts = match () {
            _ if self.is_seq2seq => Texts::of_seq2seq(record),
            _ if self.is_classifier && has_class && self.has_tokenizer => {
                Texts::of_classifier(record, &self.columns.text)
            }
            _ => None,
        };
        if let Some(texts) = texts {
            return Ok(vec![texts.tokenize(record, self.tokenizer()?)?]);
        }
        match RawRow::recognise(record, &self.columns.text) {
            Some(row) => row.tokenize(record, self.tokenizer()?, self.supervise),
            None => Ok(sequences),
        }
    }

    pub fn tokenizer_if_any(&self, data: &Path) -> Result<Option<&Tokenizer>, Error> {
        let tokenizer = self.has_tokenizer.then(|| self.tokenizer());
        tokenizer.transpose().map_err(|cause| Error::new(data, cause))
    }

    fn tokenizer(&self) -> Result<&Tokenizer, String> {
        // Loading may run parallel work. On a pool thread, waiting for that would take up another row, which would
        // then wait here for ever; a thread and pool of its own cannot.
        let load = || {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().map_err(|cause| cause.to_string())?;
            let loaded =
                std::thread::scope(|scope| scope.spawn(|| pool.install(|| Tokenizer::load(&self.model))).join());
            loaded.unwrap_or_else(|_| Err("the model's tokenizer could not be loaded; restore it".to_owned()))
        };
        self.tokenizer.get_or_init(load).as_ref().map_err(String::clone)
    }
}

fn has_media(record: &Record) -> bool {
    const KINDS: [&str; 3] = ["image", "video", "audio"];
    let is_media_part =
        |part: &Value| KINDS.iter().any(|kind| part.get("type").as_str().is_some_and(|t| t.contains(kind)));
    record.fields.iter().filter(|(_, value)| !value.is_null()).any(|(name, value)| {
        let is_media = name.starts_with("pixel_values") || KINDS.contains(&name.strip_suffix('s').unwrap_or(name));
        let is_blank = value.as_str() == Some("") || [Value::List(Vec::new()), false.into()].contains(value);
        is_media && !is_blank || value.items().iter().any(|turn| turn.get("content").items().iter().any(is_media_part))
    })
}
