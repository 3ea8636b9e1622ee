use ckpt_audit_sdk::Dtype;
use serde_json::json;

use crate::harness::{Ran, Scratch, audit};
use crate::rules_state::{adam, state};
use crate::support::{dict, tensor, weight};

fn planned(model: &str, settings: &str) -> Ran {
    audit(&format!("{model} {}", settings.split(' ').map(|setting| format!("--set {setting} ")).collect::<String>()))
}

#[test]
fn the_cause_comes_before_the_nans() {
    let ran = audit("@half-adamw/checkpoint-3");
    ran.finds(&["error dtype-mismatch/fp16-adam", "error nan-scan/non-finite", "warning nan-scan/nan-in-log"]);
    assert_eq!(ran.list("findings")[0]["change"], json!({"dtype": "float32", "autocast": "bfloat16"}));
}

#[test]
fn float16_under_adam_is_judged_by_what_is_known() {
    let (error, warning): (&[_], &[_]) = (&["error dtype-mismatch/fp16-adam"], &["warning dtype-mismatch/fp16-adam"]);
    for (settings, wanted) in [
        ("optimizer=adamw", error),
        ("optimizer=adam eps=2e-8", error),
        ("optimizer=adamw lora_r=4 trainable_dtype=float16", error),
        ("optimizer=adamw eps=1e-6", warning),
        ("optimizer=adamw fused=true", error),
        ("lr=1e-3", warning),
        ("optimizer=sgd", &[]),
        ("optimizer=adamw framework=trl", &[]),
        ("optimizer=adamw-8bit", &[]),
        ("optimizer=adamw master_weights=true", &[]),
        ("optimizer=adamw lora_r=4", &[]),
        ("optimizer=adamw dtype=float32", &[]),
    ] {
        planned("@int8-ppo/base", settings).finds(wanted);
    }
    audit("@int8-ppo/base").finds(&[]).says("--set optimizer=adamw");
    planned("@tiny-llama", "optimizer=adamw").finds(&[]).says("--set dtype=float16");
}

#[test]
fn float32_moments_show_that_half_weights_were_only_saved_so() {
    let weights = dict([("fc.weight", weight(&[4, 4]).to(Dtype::F16))]);
    let root = dict([
        ("model", weights),
        ("optimizer", adam(vec![state(weight(&[4, 4]), tensor(&[4, 4], &[1e-6]))], "lr", 1e-3)),
    ]);
    Scratch::new().pth("a.pth", &root).json("a.pth").finds(&[]);
}

#[test]
fn updates_are_lost_below_half_a_rounding_step() {
    // At 1/32 the next bfloat16 is 1/4096 away.
    let scratch = Scratch::new();
    scratch.safetensors("a.safetensors", &[("fc.weight", tensor(&[64, 64], &[1.0 / 32.0]).to(Dtype::BF16))]);
    scratch.json("a.safetensors --set lr=1.2e-4").finds(&["warning dtype-mismatch/lost-updates"]);
    scratch.json("a.safetensors --set lr=1.3e-4").finds(&[]);
    scratch.json("a.safetensors --set lr=2e-5 --set lora_r=8").finds(&[]);
    scratch
        .json("a.safetensors --set lr=2e-5 --set lora_r=8 --set trainable_dtype=bf16")
        .finds(&["warning dtype-mismatch/lost-updates"]);
    scratch
        .json("a.safetensors --set optimizer=sgd --set dtype=fp16")
        .finds(&["warning dtype-mismatch/bf16-model-in-fp16"]);
}

#[test]
fn bfloat16_is_not_advised_for_weights_that_train() {
    let scratch = Scratch::new();
    scratch.safetensors("a.safetensors", &[("fc.weight", weight(&[4, 4]).to(Dtype::BF16))]);
    let change = |more: &str| {
        scratch.json(&format!("a.safetensors --set optimizer=sgd --set dtype=fp16 {more}")).list("findings")[0]["change"].clone()
    };
    assert_eq!(change(""), json!({"dtype": "float32", "autocast": "bfloat16"}));
    assert_eq!(change("--set lora_r=4"), json!({"dtype": "bfloat16"}));
}

#[test]
fn float16_needs_range_and_a_scale() {
    planned("@tiny-llama", "autocast=float16").finds(&["warning dtype-mismatch/unscaled-fp16"]);
    planned("@tiny-llama", "autocast=float16 loss_scale=1024").finds(&[]);
    let scratch = Scratch::new();
    scratch.safetensors("a.safetensors", &[("fc.weight", tensor(&[2, 2], &[7e4]))]).json("a.safetensors").finds(&[]);
    scratch.json("a.safetensors --set optimizer=sgd --set dtype=half").finds(&["error dtype-mismatch/fp16-overflow"]);
}

#[test]
fn a_quantized_model_needs_float32_norms() {
    planned("@int8-ppo/base", "lora_r=4 quantize=nf4").finds(&["warning dtype-mismatch/half-norm-in-quantized"]);
    planned("@int8-ppo/base", "lora_r=4 quantize=nf4 dtype=float32").finds(&[]);
    planned("@int8-ppo/base", "lora_r=4").finds(&[]).says("--set quantize=int8");
}

#[test]
fn dtypes_are_compared_across_layers_only() {
    let with = |wide: &[usize]| {
        let layer = |at| {
            (format!("h.{at}.up.weight"), weight(&[2, 2]).to(if wide.contains(&at) { Dtype::F32 } else { Dtype::BF16 }))
        };
        let tensors: Vec<_> =
            (0..6).flat_map(|at| [layer(at), (format!("h.{at}.norm.weight"), weight(&[2]))]).collect();
        Scratch::new().safetensors("a.safetensors", &tensors).json("a.safetensors")
    };
    with(&[]).finds(&[]);
    with(&[4, 5]).finds(&[]);
    with(&[2]).finds(&["warning dtype-mismatch/odd-dtype"]).says("float32 in h.2.up.weight");
}

#[test]
fn float_ids_are_fine_while_they_are_exact() {
    let with = |ids: &[f32]| {
        Scratch::new().safetensors("a.safetensors", &[("text.position_ids", tensor(&[3], ids))]).json("a.safetensors")
    };
    with(&[0.0, 1.0, 2.0]).finds(&[]);
    with(&[0.0, 0.99999, 2.0]).finds(&["warning dtype-mismatch/float-index"]);
}
