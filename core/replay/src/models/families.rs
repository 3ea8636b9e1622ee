//! The families that replay implements, and the tasks that each has a head for.

use ckpt_audit_sdk::{Recipe, Source, Value};

use super::config::{completed, unimplemented_option};
use super::decoder::{self, Design, designs};
use super::{Architecture, Builder, Config, encoder, gpt2, t5};
use crate::losses::Loss;
use crate::{Assignments, Error, Result, Row, Subject};

#[derive(Clone, Copy)]
enum Body {
    Decoder(&'static Design),
    Encoder(&'static encoder::Design),
    Gpt2,
    T5,
}

/// Which code computes attention.
#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    Fused,
    EagerByDefault,
    AlwaysEager,
}

pub struct Family {
    model_type: &'static str,
    /// A key that tells its configs from those of the next family with that type.
    sign: Option<&'static str>,
    body: Body,
    /// The losses that it has heads for, each with the end of its class's name. A causal one also takes preferences.
    heads: &'static [(Loss, &'static str)],
    kernel: Kernel,
}

const CLASSIFIER: (Loss, &str) = (Loss::Classes, "ForSequenceClassification");
const GENERATOR: (Loss, &str) = (Loss::CausalLm, "ForConditionalGeneration");

const fn decoder(model_type: &'static str, design: &'static Design) -> Family {
    let heads = &[(Loss::CausalLm, "ForCausalLM"), CLASSIFIER];
    Family { model_type, sign: None, body: Body::Decoder(design), heads, kernel: Kernel::Fused }
}

const fn other(model_type: &'static str, body: Body, heads: &'static [(Loss, &'static str)]) -> Family {
    Family { model_type, sign: None, body, heads, kernel: Kernel::Fused }
}

const KNOWN: &[Family] = &[
    decoder("llama", &designs::LLAMA),
    decoder("mistral", &designs::MISTRAL),
    decoder("mixtral", &designs::MIXTRAL),
    decoder("qwen2", &designs::QWEN2),
    decoder("qwen2_moe", &designs::QWEN2_MOE),
    decoder("qwen3", &designs::QWEN3),
    decoder("qwen3_moe", &designs::QWEN3_MOE),
    decoder("gemma", &designs::GEMMA),
    Family { kernel: Kernel::EagerByDefault, ..decoder("gemma2", &designs::GEMMA2) },
    decoder("gemma3_text", &designs::GEMMA3),
    Family { heads: &[GENERATOR], ..decoder("gemma3", &designs::GEMMA3) },
    decoder("phi3", &designs::PHI3),
    decoder("smollm3", &designs::SMOLLM3),
    decoder("glm", &designs::GLM),
    decoder("glm4", &designs::GLM4),
    Family { sign: Some("padded_vocab_size"), heads: &[GENERATOR], ..decoder("chatglm", &designs::CHATGLM2) },
    Family { heads: &[GENERATOR], kernel: Kernel::AlwaysEager, ..decoder("chatglm", &designs::CHATGLM) },
    other("gpt2", Body::Gpt2, &[(Loss::CausalLm, "LMHeadModel"), CLASSIFIER]),
    other("t5", Body::T5, &[(Loss::Seq2Seq, "ForConditionalGeneration")]),
    other("bert", Body::Encoder(&encoder::BERT), &[CLASSIFIER]),
    other("roberta", Body::Encoder(&encoder::ROBERTA), &[CLASSIFIER]),
    other("xlm-roberta", Body::Encoder(&encoder::ROBERTA), &[CLASSIFIER]),
    Family { kernel: Kernel::AlwaysEager, ..other("ernie", Body::Encoder(&encoder::ERNIE), &[(Loss::Span, "UIE")]) },
];

impl Family {
    pub fn of(subject: &Subject) -> Result<&'static Self> {
        let mut known: Vec<_> = KNOWN.iter().map(|family| family.model_type).collect();
        known.dedup();
        let (config, known) = (&subject.config, known.join(", "));
        let Some(model_type) = config.get("model_type").as_str() else {
            return Err(Error::Config(format!("it has no model_type; replay needs one of {known}")));
        };
        let fits = |it: &&Self| it.model_type == model_type && it.sign.is_none_or(|key| config.has(key));
        KNOWN.iter().find(fits).ok_or_else(|| {
            Error::Config(format!(
                "replay does not implement the architecture {model_type}; it has {known}, and `audit` without \
                 `replay` still checks the files"
            ))
        })
    }

    /// What this model implies where the recipe is silent.
    pub fn implied(&self, subject: &Subject, recipe: &Recipe, rows: &[Row]) -> Assignments {
        let mut implied = Vec::new();
        let is_default = self.kernel == Kernel::EagerByDefault && recipe.value("attention").is_null();
        implied.extend((is_default || self.kernel == Kernel::AlwaysEager).then(|| ("attention", "eager".into())));

        // These classes take no count of the step's labels from a Trainer.
        if self.heads[0] == GENERATOR && recipe.get("loss_reduction").is_some_and(|it| it.source == Source::Framework) {
            implied.push(("loss_reduction", "micro-batch".into()));
        }

        let task = subject.adapter.as_ref().and_then(|adapter| adapter.config.get("task_type").as_str());
        let has_classes = rows.first().is_some_and(|row| row.target.is_some());
        let loss = match self.heads[0].0 {
            _ if task == Some("SEQ_CLS") || classes(subject).any(|it| it.ends_with(CLASSIFIER.1)) => {
                Some(Loss::Classes)
            }
            Loss::Classes => has_classes.then_some(Loss::Classes),
            Loss::Seq2Seq => Some(Loss::Seq2Seq),
            _ => None,
        };
        let is_open = recipe.value("loss").is_null() || recipe.is("loss", Loss::CausalLm.name());
        implied.extend(loss.filter(|_| is_open).map(|loss| ("loss", loss.name().into())));
        implied.into_iter().collect()
    }

    /// Refuses a loss that it has no head for, and a class that shares its `model_type` and is something else.
    pub fn require_head(&self, subject: &Subject, loss: Loss) -> Result<()> {
        let task = if loss.is_preference() { Loss::CausalLm } else { loss };
        let Some((_, ending)) = self.heads.iter().find(|(known, _)| *known == task) else {
            let losses: Vec<_> = self.heads.iter().map(|(loss, _)| loss.name()).collect();
            return Err(Error::Config(format!(
                "replay has no head of {} for loss={}; give it the rows of {}, and name that with --set loss=NAME",
                self.model_type,
                loss.name(),
                losses.join(" or ")
            )));
        };
        // A classifier is made from any pretrained class.
        let bases: &[_] = if task == Loss::Classes { &["ForCausalLM", "ForMaskedLM", "ForPreTraining"] } else { &[] };
        let is_known = |class: &&str| [ending, &"Model"].into_iter().chain(bases).any(|end| class.ends_with(end));
        match classes(subject).find(|class| !is_known(class)) {
            Some(class) => Err(unimplemented_option("architectures", &class.into())),
            None => Ok(()),
        }
    }

    pub fn build(&self, saved: &Value, builder: &mut Builder) -> Result<Box<dyn Architecture>> {
        Config(saved).refuse_other_models()?;
        // Of a model that also sees, only the language model is run.
        let saved = if saved.has("text_config") { saved.get("text_config") } else { saved };
        match self.body {
            Body::Decoder(it) => decoder::build(Config(&completed(saved, it.defaults, it.spellings)), builder, it),
            Body::Encoder(it) => encoder::build(Config(&completed(saved, it.defaults, &[])), builder, it),
            Body::Gpt2 => gpt2::build(Config(saved), builder),
            Body::T5 => t5::build(Config(&completed(saved, t5::DEFAULTS, &[])), builder),
        }
    }
}

fn classes(subject: &Subject) -> impl Iterator<Item = &str> {
    subject.config.get("architectures").items().iter().filter_map(Value::as_str)
}
