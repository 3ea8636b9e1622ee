//! Architectures. To add one, write a file that builds an [`Architecture`], and list it in [`KNOWN`].

mod builder;
mod config;
mod decoder;
mod ernie;
mod gpt2;
mod llama;
mod lora;
mod mistral;
mod names;
mod quantized;
mod qwen;
mod rope_scaling;

use builder::Builder;
use config::Config;

use ckpt_audit_compute::Precision;

use crate::losses::Loss;
use crate::parameters::{Kind, Parameter};
use crate::settings::Settings;
use crate::tape::{Forward, Var};
use crate::{Caveats, Error, Result, Source, Subject};

/// The output layer's weight, where it is not tied to the embedding.
pub const HEAD: &str = "lm_head.weight";

type Build = fn(Config, &mut Builder) -> Result<Box<dyn Architecture>>;

/// By `model_type`.
const KNOWN: &[(&str, Build)] = &[
    ("llama", llama::build),
    ("mistral", mistral::build),
    ("qwen2", qwen::build_qwen2),
    ("qwen3", qwen::build_qwen3),
    ("gpt2", gpt2::build),
    ("ernie", ernie::build),
];

/// A model, in stages that can each be run again for the backward pass.
pub trait Architecture {
    fn sizes(&self) -> Sizes;
    fn embed(&self, pass: &mut Forward) -> Result<Var>;
    fn layer(&self, index: usize, pass: &mut Forward, hidden: &Var) -> Result<Var>;
    /// The logits: of the next token or, for spans, of a start and an end.
    fn head(&self, pass: &mut Forward, hidden: &Var) -> Result<Var>;
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub vocabulary: usize,
    pub layers: usize,
    pub hidden: usize,
    /// The width inside the MLP.
    pub inner: usize,
    /// The query heads.
    pub heads: usize,
    /// The longest sequence, where positions are a table.
    pub positions: Option<usize>,
    /// The longest sequence that it was made for.
    pub context: usize,
    /// The rows of the token type table, if there is one.
    pub types: Option<usize>,
}

/// An architecture with its parameters found, and none of them read yet.
pub struct Model {
    pub architecture: Box<dyn Architecture>,
    /// The first is the token embedding.
    pub parameters: Vec<Parameter>,
    pub notes: Vec<String>,
    pub caveats: Caveats,
}

impl Model {
    pub fn new(subject: &Subject, source: &dyn Source, settings: &Settings) -> Result<Self> {
        let config = Config(&subject.config);
        let known = || KNOWN.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        let Some(model_type) = subject.config.get("model_type").as_str() else {
            return Err(Error::Config(format!("it has no model_type; replay needs one of {}", known())));
        };
        let Some((_, build)) = KNOWN.iter().find(|(name, _)| *name == model_type) else {
            return Err(Error::Config(format!(
                "replay does not implement the architecture {model_type}, only {}; \
                 `audit` without `replay` still checks the files",
                known()
            )));
        };
        let marks_spans = model_type == "ernie";
        config.refuse_other_models(if marks_spans { "UIE" } else { "ForCausalLM" })?;
        if marks_spans != (settings.loss == Loss::Span) {
            return Err(Error::Config(match marks_spans {
                true => "replay trains ernie only as UIE; give it span rows and --set loss=span".to_owned(),
                false => format!(
                    "the span loss needs UIE's heads, and this is {model_type}; give it other rows or another loss"
                ),
            }));
        }
        let mut builder = Builder::new((subject, source), settings)?;
        let architecture = build(config, &mut builder)?;
        builder.finish(architecture)
    }

    pub fn trainable(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(|parameter| parameter.trains)
    }

    /// That of the token embedding, and so of what flows between the layers.
    pub fn dtype(&self) -> Precision {
        self.parameters[0].precision
    }

    pub fn is_float32(&self) -> bool {
        self.parameters.iter().all(|parameter| parameter.precision == Precision::F32)
    }

    pub fn has_adapter(&self) -> bool {
        self.parameters.iter().any(|parameter| parameter.kind == Kind::LoraA)
    }
}
