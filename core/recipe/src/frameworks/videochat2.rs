//! VideoChat2's training scripts.

use ckpt_audit_sdk::Source;

use super::{Draft, Facts};
use crate::keys::{OTHERWISE, name, when_on};
use crate::layer::setting;

pub(super) const FACTS: Facts = Facts {
    name: "videochat2",
    programs: "videochat2",
    signs: "model.llama_model_path model.mistral_model_path \
        model.videochat2_model_path model.vit_blip_model_path optimizer.opt+model.use_lora",
    names: &[
        name("max_length", "max_txt_l"),
        name("quantize", "low_resource").meaning(when_on!("int8")).own(),
        name("attention", "use_flash_attention").meaning(&[("true", "sdpa"), (OTHERWISE, "eager")]).own(),
    ],
    resolve,
    ..Facts::NONE
};

fn resolve(draft: &mut Draft) {
    draft.mix_precision();
    // The language model always runs under float16 autocast; `fp16` only turns on the scaler.
    if let Some(off) = draft.layer.get("@fp16").cloned() {
        draft.layer.imply(&off, "loss_scale", "none");
    }
    draft.default("autocast", "float16");
    draft.default("loss_scale", "none");
    draft.plan_lora_of(8, Some(32.0));
    // The peft versions that it is run with leave a new adapter in the language model's float16.
    if draft.is_on("@lora") && !draft.has_adapter {
        draft.layer.imply(&setting("", true, Source::Default, "", ""), "trainable_dtype", "float16");
    }
    draft.default("attention", "eager");
    draft.default("order", "shuffled");
}
