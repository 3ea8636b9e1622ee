//! transformers' `Trainer`. It trains the model that it is given, which `from_pretrained` loads as it is stored.

use super::{Draft, Facts};
use crate::keys::{name, when_on};

pub(super) const FACTS: Facts = Facts {
    name: "transformers",
    uses_trainer: true,
    programs: "trainingarguments",
    signs: "per_device_train_batch_size optim lr_scheduler_type num_train_epochs do_train",
    names: &[
        name("order", "train_sampling_strategy").meaning(&[("sequential", "file"), ("random", "shuffled")]),
        name("order", "disable_shuffling").meaning(when_on!("file")),
    ],
    resolve: |draft| {
        draft.mix_precision();
        draft.plan_lora();
        defaults(draft);
    },
    advice: &[
        ("autocast", "bfloat16", "set bf16 to true"),
        ("autocast", "float16", "set fp16 to true"),
        ("loss_scale", "dynamic", "set fp16 to true"),
        ("lr", "*", "set learning_rate to {}"),
        ("warmup", "*", "set warmup_steps to {} or more"),
        ("label_smoothing", "*", "set label_smoothing_factor to {}"),
        ("eps", "*", "set adam_epsilon to {}"),
        ("weight_decay", "*", "set weight_decay to {}"),
        ("batch_size", "*", "set per_device_train_batch_size to {}"),
        ("grad_accum", "*", "set gradient_accumulation_steps to {}"),
    ],
    ..Facts::NONE
};

pub(super) fn defaults(draft: &mut Draft) {
    if draft.layer.get("optimizer").is_none() {
        draft.default("fused", true);
    }
    draft.default("optimizer", "adamw");
    draft.default("lr", 5e-5);
    draft.default("weight_decay", 0.0);
    draft.default("batch_size", 8);
    draft.default("loss_reduction", "step");
    draft.shuffle_and_clip();
}
