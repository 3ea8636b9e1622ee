use serde_json::json;

use crate::harness::{Ran, Scratch, audit};
use crate::support::{Tensor, tensor, weight};

const QUERY: &str = "base_model.model.model.layers.0.self_attn.q_proj";

fn pair(module: &str, a: Tensor, b: Tensor) -> Vec<(String, Tensor)> {
    vec![(format!("{module}.lora_A.weight"), a), (format!("{module}.lora_B.weight"), b)]
}

fn healthy(module: &str) -> Vec<(String, Tensor)> {
    pair(module, weight(&[4, 16]), weight(&[16, 4]))
}

/// A PEFT folder of rank 4 and alpha 8, unless `config` says otherwise, on the tiny Llama.
fn with(tensors: &[(String, Tensor)], config: serde_json::Value) -> Ran {
    let scratch = Scratch::new();
    scratch
        .write("m/adapter_config.json", r#"{"peft_type": "LORA", "r": 4, "lora_alpha": 8}"#)
        .safetensors("m/adapter_model.safetensors", tensors);
    config
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| _ = scratch.edit_json("m/adapter_config.json", key, value.clone()));
    scratch.json("m --base @tiny-llama")
}

#[test]
fn an_adapter_must_be_there_whole_and_of_its_rank() {
    with(&healthy(QUERY), json!({})).finds(&[]);
    audit("@int8-ppo/adapter").finds(&["error lora-scale/no-adapter"]);
    with(&healthy(QUERY)[..1], json!({})).finds(&["error lora-scale/unpaired"]);
    with(&pair(QUERY, weight(&[4, 16]), weight(&[16, 2])), json!({})).finds(&["error lora-scale/rank-mismatch"]);
    with(&healthy(QUERY), json!({"r": 8})).finds(&["error lora-scale/rank-mismatch"]);
    with(&healthy(QUERY), json!({"r": 8, "rank_pattern": {"layers.[01].self_attn.q_proj": 4}})).finds(&[]);
}

#[test]
fn keys_and_shapes_must_fit_the_base() {
    for (module, said) in [
        (format!("_orig_mod.{QUERY}"), "_orig_mod"),
        (QUERY.replace('0', "7"), "no module"),
        (QUERY.replace('q', "k"), "[8, 16]"),
    ] {
        with(&healthy(&module), json!({})).finds(&["error lora-scale/base-mismatch"]).says(said);
    }
    let embedding = |part: &str| format!("base_model.model.model.embed_tokens.lora_embedding_{part}");
    with(&[(embedding("A"), weight(&[4, 96])), (embedding("B"), weight(&[16, 4]))], json!({})).finds(&[]);
    with(&[(embedding("A"), tensor(&[4, 96], &[0.0])), (embedding("B"), weight(&[16, 4]))], json!({}))
        .finds(&["warning lora-scale/untrained"]);
}

#[test]
fn a_zero_b_is_healthy_at_the_start() {
    with(&pair(QUERY, weight(&[4, 16]), tensor(&[16, 4], &[0.0])), json!({})).finds(&["warning lora-scale/untrained"]);
    audit("@half-lora/start.pth --set optimizer=sgd").finds(&[]);
}

#[test]
fn the_scale_follows_alpha_patterns_and_rslora() {
    let small = pair(QUERY, weight(&[4, 16]), tensor(&[16, 4], &[1e-4]));
    with(&small, json!({"lora_alpha": 64})).finds(&[]);
    for config in [
        json!({"lora_alpha": 64, "use_rslora": true}),
        json!({"lora_alpha": 0}),
        json!({"alpha_pattern": {"q_proj": 128}}),
    ] {
        with(&small, config).finds(&["warning lora-scale/extreme-scale"]);
    }
    audit("@tiny-llama --set lora_r=2 --set lora_alpha=64").finds(&["warning lora-scale/extreme-scale"]);
}

#[test]
fn the_update_is_measured_as_a_product() {
    // Both factors are large, and their columns cancel.
    with(&pair(QUERY, tensor(&[4, 16], &[1.0]), tensor(&[16, 4], &[1.0, -1.0])), json!({})).finds(&[]);
    with(&pair(QUERY, tensor(&[4, 16], &[0.1]), tensor(&[16, 4], &[0.1])), json!({}))
        .finds(&["warning lora-scale/delta-too-large"]);
}

#[test]
fn kohya_and_diffusers_layouts_are_read() {
    let scratch = Scratch::new();
    scratch.safetensors("unet/diffusion_pytorch_model.safetensors", &[("mid.conv.weight", weight(&[6, 5, 3, 3]))]);
    let kohya = |up: f32| {
        let parts = [
            ("lora_down.weight", weight(&[2, 5, 3, 3])),
            ("lora_up.weight", tensor(&[6, 2, 1, 1], &[up])),
            ("alpha", tensor(&[], &[1.0])),
        ];
        scratch
            .safetensors("a.safetensors", &parts.map(|(part, tensor)| (format!("lora_unet_mid_conv.{part}"), tensor)))
            .json("a.safetensors --base unet")
    };
    kohya(0.01).finds(&[]);
    kohya(9.0).finds(&["warning lora-scale/delta-too-large"]);

    let module = |name: &str, rank| {
        [
            (format!("{name}.lora.down.weight"), weight(&[rank, 8])),
            (format!("{name}.lora.up.weight"), weight(&[8, rank])),
        ]
    };
    scratch.safetensors("b.safetensors", &[module("to_q", 2), module("to_v", 4)].concat());
    scratch.json("b.safetensors").finds(&["warning lora-scale/missing-alpha"]);
    scratch.json("b.safetensors --set lora_alpha=4").finds(&[]);
}
