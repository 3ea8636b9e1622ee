//! PaddleNLP's trainer, and its script for UIE.

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_sdk::{Source, Value};

use super::{Draft, Facts, Framework};
use crate::keys::name;
use crate::layer::{Layer, setting};

pub(super) const FACTS: Facts = Facts {
    name: "paddlenlp",
    programs: "paddle paddlenlp",
    signs: "scale_loss amp_master_grad amp_custom_black_list export_model_dir dynamic_max_length",
    names: &[name("@o2", "fp16_opt_level amp_level").meaning(&[("o2", "true"), ("o1", "false")])],
    resolve,
    advice: &[
        ("autocast", "bfloat16", "set bf16 to true"),
        ("autocast", "float16", "set fp16 to true"),
        ("loss_scale", "dynamic", "set fp16 to true"),
    ],
    ..Facts::NONE
};

/// Only PaddleNLP trains a model that has its config beside Paddle's weights, and UIE has only one loss.
pub(super) fn recognise_model(saved: &mut Layer, config: &Checkpoint, files: &[&Checkpoint]) {
    if files.iter().any(|file| file.name().ends_with(".pdparams")) {
        saved.frameworks.insert(Framework::PaddleNlp);
    }
    if config.metadata.get("architectures").items().iter().any(|class| matches!(class.as_str(), Some("UIE" | "UIEM"))) {
        saved.set(setting("loss", "span", Source::Checkpoint, &config.name(), "architectures"));
    }
}

fn resolve(draft: &mut Draft) {
    if draft.is_on("@o2") {
        draft.keep_masters();
    } else {
        draft.mix_precision();
    }
    draft.plan_lora();
    // UIE's script sets the trainer's optimizer aside for a bare AdamW, which decays and does not clip.
    if draft.loss() == "span" {
        draft.default("weight_decay", 0.01);
        draft.default("max_grad_norm", Value::Null);
    }
    draft.default("optimizer", "adamw");
    draft.default("lr", 5e-5);
    draft.default("weight_decay", 0.0);
    draft.default("batch_size", 8);
    draft.shuffle_and_clip();
}
