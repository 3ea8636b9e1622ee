//! LLaMA-Factory. It loads a model as it is stored.

use super::{Draft, Facts, transformers};
use crate::keys::{NOTHING, OTHERWISE, name};

pub(super) const FACTS: Facts = Facts {
    name: "llama-factory",
    uses_trainer: true,
    commands: "lmf",
    programs: "llamafactory",
    signs: "finetuning_type pure_bf16 pref_loss stage+template cutoff_len+template lora_target+template",
    file_signs: "cutoff_len lora_target",
    names: &[
        name("@lora", "finetuning_type").meaning(&[("lora", "true"), (OTHERWISE, "false")]).plain_only("lora full"),
        name("@lora", "peft_config.name").meaning(&[("lora", "true"), (OTHERWISE, "false")]).plain_only("lora").own(),
        name("@is_v1", "train_dataset").meaning(&[(OTHERWISE, "true")]).plain_only("").own(),
        name("@pure_bf16", "pure_bf16"),
        name("@badam", "use_badam").plain_only("false"),
        name("@pretrains", "stage").meaning(&[("pt", "true")]).plain_only("dpo kto sft"),
        name("@pref_loss", "pref_loss")
            .meaning(&[("orpo", "orpo"), ("simpo", "simpo"), ("sigmoid", NOTHING)])
            .plain_only("sigmoid kto_pair"),
        name("beta", "pref_beta"),
        name("max_length", "cutoff_len"),
    ],
    resolve,
    advice: &[
        ("dtype", "float32", "set pure_bf16 and use_badam to false"),
        ("trainable_dtype", "float32", "set pure_bf16 and use_badam to false"),
        ("max_length", "*", "set cutoff_len to {}"),
        ("attention", "eager", "set flash_attn to disabled"),
        ("attention", "sdpa", "set flash_attn to sdpa"),
        ("beta", "*", "set pref_beta to {}"),
        ("lora_r", "*", "set lora_rank to {}"),
        ("lora_targets", "*", "set lora_target to {}"),
        ("lora_rslora", "*", "set use_rslora to {}"),
    ],
    ..Facts::NONE
};

fn resolve(draft: &mut Draft) {
    // Its second generation of configs has `bf16` on, and LoRA only with a `peft_config`.
    let is_v1 = draft.is_on("@is_v1");
    if is_v1 {
        draft.default("@bf16", true);
    }
    draft.mix_precision();
    // These only skip its cast of whatever trains. PEFT still makes a new adapter float32.
    if !draft.is_on("@pure_bf16") && !draft.is_on("@badam") {
        draft.train_in("float32");
    }
    draft.lora_by_default(!is_v1);
    draft.plan_lora();
    if !draft.has_adapter {
        draft.default("lora_alpha", draft.layer.value("lora_r").as_f64().map(|rank| 2.0 * rank));
    }
    if let Some(targets) = draft.layer.settings.get_mut("lora_targets").filter(|it| it.value.to_string() == "all") {
        targets.value = vec!["all-linear"].into();
    }
    draft.target_all_linear();

    if let Some(loss) = draft.layer.get("@pref_loss").filter(|_| draft.loss() == "dpo").cloned() {
        draft.layer.overrule(&loss, "loss", loss.value.clone());
    }
    if matches!(draft.loss().as_str(), "dpo" | "kto") {
        draft.default("beta", 0.1);
    }
    draft.default("max_length", 2048);
    draft.default("long_rows", if draft.is_on("@pretrains") { "wrap" } else { "shorten-prompt" });
    transformers::defaults(draft);
}
