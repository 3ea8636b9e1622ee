//! A config's values, each with the sections that it stands in.

use super::words::{Words, is_among};
use crate::syntax::Node;

/// Sections whose settings are not those of training.
const OTHER_SECTIONS: &str = "eval evals evaluate evaluation evaluator val valid validate validation test tests testing \
    generate generation infer inference predict prediction";
/// The same, even when the section's name speaks of training too.
const NEVER_TRAINING: &str = "sched schedule scheduler schedulers teacher refmodel referencemodel wandb differentlr";
const OPTIMIZER_SECTIONS: &str = "optim optimizer optimizers optimiser optimization adam adamw";
const TRAINING_SECTIONS: &str = "train trainer training pretrain pretraining finetune finetuning run actor solver \
    param params parameters hparams hyperparams hyperparameters arg args kwargs arguments config configs \
    configuration cfg sft dpo kto";
const MODEL_SECTIONS: &str = "model models";
const DATA_SECTIONS: &str = "data dataset datasets dataloader datamodule";

pub(crate) struct Entry<'a> {
    /// As they are written.
    sections: Vec<String>,
    pub name: String,
    pub spelling: String,
    /// The class that it is an argument of, if any.
    pub class: &'a str,
    pub node: &'a Node,
}

pub(super) fn flatten<'a>(node: &'a Node, path: &str, entries: &mut Vec<Entry<'a>>) {
    let class = node.children.iter().find(|(key, _)| key == "__class__").and_then(|(_, class)| class.value.as_str());
    for (key, child) in &node.children {
        let spelling = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        if child.children.is_empty() {
            let normal = spelling.trim_start_matches(['-', '+']).replace('-', "_");
            let mut sections: Vec<_> = normal.split('.').map(str::to_owned).collect();
            let name = sections.pop().unwrap_or_default().to_lowercase();
            entries.push(Entry { sections, name, spelling, class: class.unwrap_or_default(), node: child });
        } else {
            flatten(child, &spelling, entries);
        }
    }
}

impl Entry<'_> {
    /// Its sections and its name, in lower case.
    pub fn path(&self) -> String {
        self.sections.iter().chain([&self.name]).map(|part| part.to_lowercase()).collect::<Vec<_>>().join(".")
    }

    pub fn depth(&self) -> usize {
        self.sections.len()
    }

    /// Whether it is `name`, or ends with `section.name`.
    pub fn is(&self, spelling: &str) -> bool {
        let mut own = self.sections.iter().chain([&self.name]).rev();
        spelling.rsplit('.').all(|part| own.next().is_some_and(|own| own.eq_ignore_ascii_case(part)))
    }

    pub fn is_flag(&self) -> bool {
        self.spelling.starts_with("--")
    }

    /// Whether only running the file would give its value.
    pub fn is_unresolved(&self) -> bool {
        self.node.value.to_string().contains('$')
    }

    /// Whether a section that it stands in is one of `names`.
    pub fn is_under(&self, names: &str) -> bool {
        self.sections.iter().any(|section| is_among(&section.to_lowercase(), names))
    }

    /// Whether the name of its own section or class has one of `words`.
    pub fn belongs_to(&self, words: &str) -> bool {
        let class = self.class.rsplit('.').next();
        self.sections.last().map(String::as_str).into_iter().chain(class).any(|name| Words::of(name).has(words))
    }

    pub fn is_the_optimizers(&self) -> bool {
        self.belongs_to(OPTIMIZER_SECTIONS) || self.section_words().any(|words| words.has(OPTIMIZER_SECTIONS))
    }

    pub fn names_the_optimizer(&self) -> bool {
        is_among(&self.name, "type name _target_ _component_ class_path __class__")
            && self.sections.last().is_some_and(|section| Words::of(section).has(OPTIMIZER_SECTIONS))
            || self.name == "__class__" && self.belongs_to("adam adamw sgd")
    }

    /// Whether it is about something else, such as evaluation.
    pub fn is_elsewhere(&self) -> bool {
        let is_other = |words: Words| {
            words.has(NEVER_TRAINING) || words.has(OTHER_SECTIONS) && !words.has("train trainer training")
        };
        self.section_words().any(is_other)
            || Words::of(self.class).has("generationconfig scheduler")
            || self.is_under("quantization_config") && !self.name.contains("4bit") && !self.name.contains("8bit")
    }

    pub fn is_in_training(&self) -> bool {
        let known = [TRAINING_SECTIONS, OPTIMIZER_SECTIONS, MODEL_SECTIONS, DATA_SECTIONS];
        self.section_words().all(|words| known.iter().any(|list| words.has(list)))
            || self.depth() == 1 && self.belongs_to("adam adamw sgd trainingarguments")
    }

    /// Whether a name that other things have too is the training's here. A model's `eps` and `momentum` are its norms',
    /// and a dataset's `dtype` is not the model's.
    pub fn may_be_vague(&self) -> bool {
        let section = Words::of(self.sections.last().map_or("", String::as_str));
        self.is_in_training()
            && match self.name.as_str() {
                "batch_size" | "max_length" | "max_len" => true,
                "dtype" => section.has(MODEL_SECTIONS) || !section.has(DATA_SECTIONS),
                _ => !section.has(MODEL_SECTIONS) && !section.has(DATA_SECTIONS),
            }
    }

    fn section_words(&self) -> impl Iterator<Item = Words> {
        self.sections.iter().map(|section| Words::of(section))
    }
}
