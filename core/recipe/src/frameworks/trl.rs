//! TRL's trainers, and its command line.

use super::{Draft, Facts, transformers};
use crate::keys::{Entry, NOTHING, Reader, Words, name, when_on};

pub(super) const FACTS: Facts = Facts {
    name: "trl",
    uses_trainer: true,
    programs: "trl sftconfig sfttrainer dpoconfig dpotrainer ktoconfig ktotrainer grpoconfig grpotrainer rlooconfig \
        rlootrainer rewardconfig rewardtrainer orpoconfig orpotrainer cpoconfig cpotrainer gkdconfig gkdtrainer",
    signs: "use_peft assistant_only_loss completion_only_loss dataset_text_field packing_strategy \
        model_name_or_path+dataset_name+packing",
    subcommands: &[
        ("reward reward.py", "loss", "reward"),
        ("distillation distillation.py", "loss", "distillation"),
        ("sft sft.py", "@is_supervised", "true"),
    ],
    names: &[
        name("text_column", "dataset_text_field"),
        name("supervise", "assistant_only_loss").meaning(when_on!("completion")),
        name("supervise", "completion_only_loss").meaning(&[("true", "completion"), ("false", "all")]),
        name("long_rows", "truncation_mode").meaning(&[("keep_start", "keep-start"), ("keep_end", "keep-end")]),
        name("@packing", "packing").plain_only("false"),
        name("@packing_strategy", "packing_strategy").meaning(&[
            ("wrapped", "wrapped"),
            ("bfd_split", "bfd-split"),
            ("bfd ffd", "bfd"),
        ]),
        name("", "loss_type").meaning(&[("nll chunked_nll sigmoid kto", NOTHING)]),
        name("loss_type", "loss_type").own(),
        name("@paired_kto", "loss_type").meaning(&[("kto_pair", "true")]).own(),
        name("loss_weights", "loss_weights").own(),
        name("@pair_smoothing", "label_smoothing").own(),
        name("simpo_gamma", "simpo_gamma").own(),
        name("cpo_alpha", "cpo_alpha").own(),
        name("router_loss", "router_aux_loss_coef").own(),
    ],
    read,
    resolve,
    advice: &[
        ("trainable_dtype", "float32", KEEP_THE_ADAPTER),
        ("long_rows", "keep-end", "set truncation_mode to keep_end"),
        ("supervise", "completion", "set assistant_only_loss or completion_only_loss to true"),
        ("router_loss", "*", "set router_aux_loss_coef to {}"),
        ("lora_rslora", "*", "set use_rslora to {}"),
    ],
    ..Facts::NONE
};

const KEEP_THE_ADAPTER: &str =
    "after creating the trainer, run p.data = p.data.to(torch.float32) on each p that requires grad";

/// A trainer loads a model only when it is given its name. One that the script has loaded stays as it is.
fn read(entries: &[Entry], reader: &mut Reader) {
    let is_loaded = |entry: &&Entry| {
        entry.name == "model" && entry.is_unresolved() && !entry.is_flag()
            || entry.is_under("model")
            || Words::of(entry.class).has("frompretrained") && entry.belongs_to("model")
    };
    let is_python = reader.file.ends_with(".py");
    if let Some(entry) = entries.iter().filter(|entry| is_python && !entry.is_elsewhere()).find(is_loaded) {
        reader.set(entry, "@is_loaded", true);
    }
}

fn resolve(draft: &mut Draft) {
    if !draft.is_on("@fp16") {
        draft.default("@bf16", true);
    }
    draft.mix_precision();
    if !draft.is_on("@is_loaded") {
        draft.load_as("float32");
    }
    draft.plan_lora_of(16, Some(32.0));
    let is_quantized = !matches!(draft.word("quantize"), "" | "none");
    if is_quantized && draft.trains_adapter() && draft.half_switch().is_some_and(|(_, dtype)| dtype == "bfloat16") {
        draft.train_in("bfloat16");
    }

    let loss = draft.loss();
    let (rate, max_length) = match loss.as_str() {
        "causal-lm" => (2e-5, Some(1024)),
        "reward" => (1e-4, Some(1024)),
        "online-dpo" => (5e-7, Some(512)),
        "ppo" => (3e-6, None),
        "grpo" | "rloo" | "distillation" => (1e-6, None),
        _ => (1e-6, Some(1024)),
    };
    draft.default("lr", rate);
    draft.default("max_length", max_length);
    match loss.as_str() {
        "causal-lm" => supervised(draft),
        "dpo" | "kto" => {
            draft.default("beta", 0.1);
            // Only where the start is kept are rows dropped, those whose prompt fills the length.
            draft.default("drop_empty", draft.word("long_rows") != "keep-end");
            if loss == "kto" {
                draft.default("order", "file");
            }
        }
        "reward" => draft.default("long_rows", "drop"),
        _ => {}
    }
    transformers::defaults(draft);
}

fn supervised(draft: &mut Draft) {
    draft.default("supervise", "all");
    match draft.layer.switch("@packing") {
        None => draft.default("drop_empty", true),
        // Packing does its own cutting, and drops nothing.
        Some(packing) => {
            let strategy = draft.layer.value("@packing_strategy").as_str().unwrap_or("bfd").to_owned();
            let long_rows = if strategy == "bfd" { "keep-start" } else { "wrap" };
            let cause = draft.layer.get("@packing_strategy").filter(|_| strategy != "bfd").unwrap_or(&packing).clone();
            draft.layer.imply(&packing, "packing", strategy);
            if draft.word("packing") != "none" {
                draft.layer.overrule(&cause, "long_rows", long_rows);
            }
        }
    }
}
