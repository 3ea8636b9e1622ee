//! torchtune. It has no mixed precision: the model, an adapter and the optimizer's state are all of one `dtype`.

use super::{Draft, Facts};
use crate::keys::{Entry, Reader, Words, name, when_on};

pub(super) const FACTS: Facts = Facts {
    name: "torchtune",
    commands: "tune",
    programs: "torchtune",
    signs: "model._component_ checkpointer._component_",
    names: &[
        name("quantize", "quantize_base").meaning(when_on!("nf4")),
        name("order", "shuffle").meaning(&[("true", "shuffled"), ("false", "file")]).own(),
        name("@packing", "dataset.packed").plain_only("false").own(),
        name("@packs_whole_rows", "split_across_pack").own(),
    ],
    other_sections: "profiler ref_policy_checkpointer reward_and_value_model reward_checkpointer value_checkpointer",
    read,
    resolve,
    advice: &[
        ("dtype", "float32", KEEP_SMALL_UPDATES),
        ("trainable_dtype", "float32", KEEP_SMALL_UPDATES),
        ("autocast", "*", ""),
        ("dtype", "bfloat16", "set dtype to bf16"),
        ("lr", "*", "set optimizer.lr to {}"),
        ("eps", "*", "set optimizer.eps to {}"),
        ("fused", "*", "set optimizer.fused to {}"),
        ("weight_decay", "*", "set optimizer.weight_decay to {}"),
        ("grad_accum", "*", "set gradient_accumulation_steps to {}"),
        ("max_length", "*", "set tokenizer.max_seq_len to {}"),
        ("lora_r", "*", "set model.lora_rank to {}"),
        ("lora_alpha", "*", "set model.lora_alpha to {}"),
    ],
    ..Facts::NONE
};

const KEEP_SMALL_UPDATES: &str = "set dtype to fp32, or use torchao's AdamW with bf16_stochastic_round";

fn read(entries: &[Entry], reader: &mut Reader) {
    for entry in entries.iter().filter(|entry| !entry.is_elsewhere()) {
        let value = entry.node.value.to_string();
        let words = Words::of(value.rsplit('.').next().unwrap_or_default());
        if entry.is("model._component_") && words.has("qlora") {
            reader.set(entry, "quantize", "nf4");
        } else if entry.is("kd_loss._component_") {
            reader.set(entry, "loss", "distillation");
        } else if entry.is("loss._component_") && words.has("dpoloss rsoloss") {
            reader.set(entry, "loss", "dpo");
        } else if entry.is("loss._component_") && words.has("ppo grpo simpo") {
            let loss = ["ppo", "grpo", "simpo"].into_iter().find(|loss| words.has(loss));
            reader.set(entry, "loss", loss);
        } else if entry.is_flag() && entry.is("config") && !value.contains(['.', '$']) {
            // One of its built-in configs, which is no file here.
            reader.leave_all_unresolved(entry, &value);
        }
    }
}

fn resolve(draft: &mut Draft) {
    draft.plan_lora();
    if let Some(dtype) = draft.layer.get("dtype").filter(|_| draft.trains_adapter()).cloned() {
        draft.layer.imply(&dtype, "trainable_dtype", dtype.value.clone());
    }
    if draft.is_on("@packing") && draft.is_on("@packs_whole_rows") {
        draft.default("long_rows", "wrap");
    }
    if draft.word("optimizer").starts_with("adamw") {
        draft.default("weight_decay", 0.01);
    }
    draft.default("loss_reduction", "step");
}
