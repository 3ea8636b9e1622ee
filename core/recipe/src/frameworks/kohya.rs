//! kohya's sd-scripts, for diffusion models. Whatever trains is float32, unless `full_fp16` or `full_bf16` casts it.

use super::{Draft, Facts};
use crate::keys::{OTHERWISE, name, when_on};

pub(super) const FACTS: Facts = Facts {
    name: "kohya",
    commands: "sdxl_train.py flux_train.py sd3_train.py lumina_train.py train_db.py",
    programs: "trainnetwork sdscripts kohya",
    signs: "network_module network_dim full_fp16 full_bf16 save_model_as enable_bucket \
        pretrained_model_name_or_path+max_train_epochs pretrained_model_name_or_path+dataset_config",
    names: &[
        name("@lora", "network_module").meaning(&[(OTHERWISE, "true")]).plain_only("networks.lora"),
        name("lora_r", "network_dim"),
        name("@network_alpha", "network_alpha"),
        name("trainable_dtype", "full_fp16").meaning(when_on!("float16")),
        name("trainable_dtype", "full_bf16").meaning(when_on!("bfloat16")),
        name("@unet_lr", "unet_lr").own(),
        name("batch_size", "train_batch_size").own(),
        name("optimizer", "use_8bit_adam").meaning(when_on!("adamw-8bit")),
        name("optimizer", "use_lion_optimizer").meaning(when_on!("lion")),
    ],
    resolve,
    advice: &[
        ("dtype", "float32", "turn off full_fp16 and full_bf16"),
        ("trainable_dtype", "float32", "turn off full_fp16 and full_bf16"),
        ("dtype", "bfloat16", "set mixed_precision to bf16"),
        ("autocast", "bfloat16", "set mixed_precision to bf16"),
        ("autocast", "float16", "set mixed_precision to fp16"),
        ("loss_scale", "dynamic", "set mixed_precision to fp16"),
        ("lr", "*", "set learning_rate to {}"),
        ("eps", "*", "add eps={} to optimizer_args"),
        ("weight_decay", "*", "add weight_decay={} to optimizer_args"),
        ("batch_size", "*", "set train_batch_size to {}"),
        ("lora_r", "*", "set network_dim to {}"),
        ("lora_alpha", "*", "set network_alpha to {}"),
    ],
    ..Facts::NONE
};

fn resolve(draft: &mut Draft) {
    draft.mix_precision();
    draft.train_in("float32");
    if let Some(mut alpha) = draft.layer.get("@network_alpha").cloned() {
        // An alpha of 0 asks for a scale of 1.
        if alpha.value.as_f64() == Some(0.0) {
            alpha.value = draft.layer.value("lora_r").as_f64().unwrap_or(4.0).into();
        }
        draft.layer.imply(&alpha, "lora_alpha", alpha.value.clone());
    }
    draft.plan_lora_of(4, Some(1.0));
    // Beside a network, the frozen model is cast to the dtype of `mixed_precision`.
    match draft.half_switch().filter(|_| draft.trains_adapter()) {
        Some((cause, dtype)) => draft.layer.imply(&cause, "dtype", dtype),
        None => {
            let dtype = draft.word("trainable_dtype").to_owned();
            draft.default("dtype", Some(dtype).filter(|dtype| !dtype.is_empty()));
        }
    }

    if let Some(rate) = draft.layer.get("@unet_lr").cloned() {
        draft.layer.overrule(&rate, "lr", rate.value.clone());
    }
    draft.default("loss", "diffusion");
    draft.default("optimizer", "adamw");
    draft.default("lr", 2e-6);
    draft.default("batch_size", 1);
    draft.shuffle_and_clip();
}
