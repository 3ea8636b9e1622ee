//! Saves and adapters are held against the model that would load them.

use ckpt_audit_sdk::Dtype;
use serde_json::json;

use crate::harness::Scratch;
use crate::support::{Py, Tensor, dict, tensor, weight};

const MISMATCH: &[&str] = &["error integrity/config-mismatch"];
const EXPERTS: u64 = 3;

type Weights = Vec<(String, Tensor)>;

/// The weights of `tiny-llama`, with these in place of each layer's MLP.
fn decoder(rest: &[(String, Vec<u64>)]) -> Weights {
    let attention = [("q_proj", 16), ("k_proj", 8), ("v_proj", 8), ("o_proj", 16)];
    let attention = attention.map(|(name, rows)| (format!("self_attn.{name}"), vec![rows, 16]));
    let norms = ["input_layernorm", "post_attention_layernorm"].map(|name| (name.to_owned(), vec![16]));
    let layer = [&attention, rest, &norms].concat();
    let layers = (0..2)
        .flat_map(|at| layer.iter().map(move |(name, shape)| (format!("model.layers.{at}.{name}"), shape.clone())));
    let outer = |name: &str, shape: &[u64]| [(name.to_owned(), shape.to_vec())];
    let all = outer("model.embed_tokens", &[96, 16]).into_iter().chain(layers);
    let all = all.chain(outer("model.norm", &[16])).chain(outer("lm_head", &[96, 16]));
    all.map(|(name, shape)| (format!("{name}.weight"), weight(&shape))).collect()
}

fn mlp(prefix: &str, [gate, up, down]: [&str; 3]) -> [(String, Vec<u64>); 3] {
    [(gate, [32, 16]), (up, [32, 16]), (down, [16, 32])].map(|(name, shape)| (format!("{prefix}.{name}"), shape.into()))
}

fn llama() -> Weights {
    decoder(&mlp("mlp", ["gate_proj", "up_proj", "down_proj"]))
}

fn saved(weights: &Weights) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "m").safetensors("m/model.safetensors", weights);
    scratch
}

/// Mixtral as it is stored, with a tensor for each expert.
fn mixtral(keep: impl Fn(&str) -> bool) -> Scratch {
    let experts = (0..EXPERTS).flat_map(|at| mlp(&format!("block_sparse_moe.experts.{at}"), ["w1", "w3", "w2"]));
    let sparse: Vec<_> = experts.chain([("block_sparse_moe.gate".to_owned(), vec![EXPERTS, 16])]).collect();
    let scratch = saved(&decoder(&sparse).into_iter().filter(|(name, _)| keep(name)).collect());
    let config = [
        ("model_type", json!("mixtral")),
        ("architectures", json!(["MixtralForCausalLM"])),
        ("num_local_experts", json!(EXPERTS)),
    ];
    config.into_iter().for_each(|(key, value)| _ = scratch.edit_json("m/config.json", key, value));
    scratch
}

fn changed(change: impl Fn(&str) -> Option<String>) -> Weights {
    llama().into_iter().filter_map(|(name, tensor)| Some((change(&name)?, tensor))).collect()
}

fn without(part: &str) -> Weights {
    changed(|name| (!name.contains(part)).then(|| name.to_owned()))
}

#[test]
fn every_weight_must_be_found_whoever_owns_the_code() {
    let configs = [
        ("model_type", json!("llama")),
        ("auto_map", json!({"AutoModelForCausalLM": "modeling.Own"})),
        ("model_type", json!("never-heard-of")),
    ];
    for (key, value) in configs {
        let check = |weights| saved(&weights).edit_json("m/config.json", key, value.clone()).json("m");
        check(llama()).finds(&[]);
        check(without("layers.1.")).finds(MISMATCH).says("layer");
        check(without("layers.0.mlp.up_proj")).finds(MISMATCH).says("up_proj");
        for prefix in ["_orig_mod.", "module.", "base_model.model."] {
            check(changed(|name| Some(format!("{prefix}{name}")))).finds(MISMATCH).says(prefix);
        }
    }
}

#[test]
fn a_repeated_prefix_and_an_unmerged_adapter_are_named() {
    saved(&changed(|name| Some(format!("model.model.{name}")))).json("m").finds(MISMATCH).says("model.");
    let unmerged = changed(|name| Some(name.replace("q_proj.", "q_proj.base_layer.")));
    saved(&unmerged).json("m").finds(MISMATCH).says("base_layer");
}

#[test]
fn a_head_may_be_absent_or_a_copy_only_if_it_is_tied() {
    saved(&without("lm_head")).json("m").finds(MISMATCH).says("tie_word_embeddings");
    let mut copied = without("lm_head");
    saved(&copied).edit_json("m/config.json", "tie_word_embeddings", true).json("m").finds(&[]);
    copied.push(("lm_head.weight".to_owned(), weight(&[96, 16]).to(Dtype::BF16)));
    saved(&copied).edit_json("m/config.json", "tie_word_embeddings", true).json("m").finds(&[]);
}

#[test]
fn an_embedding_model_needs_no_head() {
    let scratch = saved(&changed(|name| Some(name.strip_prefix("model.")?.to_owned())));
    scratch.json("m").finds(MISMATCH).says("lm_head");
    scratch.write("m/modules.json", "[]").json("m").finds(&[]);
}

#[test]
fn every_expert_must_be_there() {
    mixtral(|_| true).json("m").finds(&[]);
    mixtral(|name| !name.contains("experts.2.")).json("m").finds(MISMATCH).says("num_local_experts = 3");
    mixtral(|name| !name.contains("layers.1.block_sparse_moe.experts.0.w3")).json("m").finds(MISMATCH);
}

#[test]
fn state_of_joined_experts_fits_and_has_their_name() {
    let layer: [&[u64]; 9] = [
        &[16, 16],
        &[8, 16],
        &[8, 16],
        &[16, 16],
        &[EXPERTS, 16],
        &[EXPERTS, 64, 16],
        &[EXPERTS, 16, 32],
        &[16],
        &[16],
    ];
    let shapes = [&[&[96, 16][..]][..], &layer, &layer, &[&[16], &[96, 16]]].concat();
    let optimizer = |broken: usize| {
        let state = shapes.iter().enumerate().map(|(at, shape)| {
            let first = tensor(shape, &[if at == broken { f32::NAN } else { 1e-3 }]);
            (at, dict([("exp_avg", first), ("exp_avg_sq", tensor(shape, &[1e-6]))]))
        });
        let group =
            dict([("lr", Py::Float(1e-3)), ("params", Py::List((0..shapes.len() as i64).map(Py::Int).collect()))]);
        let state = Py::Pairs(state.map(|(at, state)| (Py::Int(at as i64), state)).collect());
        dict([("state", state), ("param_groups", Py::List(vec![group]))])
    };
    mixtral(|_| true).pth("m/optimizer.pt", &optimizer(usize::MAX)).json("m").finds(&[]);
    let ran = mixtral(|_| true).pth("m/optimizer.pt", &optimizer(15)).json("m");
    ran.finds(&["error nan-scan/non-finite"]).says("model.layers.1.mlp.experts.gate_up_proj");
}

#[test]
fn targets_must_name_what_an_adapter_holds() {
    let targeting = |targets| {
        let scratch = Scratch::new();
        scratch.copy("lora-run", "a").edit_json("a/adapter_config.json", "target_modules", targets);
        scratch.json("a --base @tiny-llama")
    };
    targeting(json!(".*\\.[qv]_proj")).finds(&[]);
    assert_eq!(targeting(json!(["q_proj"])).says("v_proj").code, 1);
    assert_eq!(targeting(json!(["q_proj", "v_proj", "k_proj"])).says("k_proj").code, 1);

    let planned = |targets| Scratch::new().json(&format!("@tiny-llama --set lora_r=4 --set lora_targets={targets}"));
    planned("q_proj,query").finds(&[]);
    planned("query,value").finds(&["error lora-scale/base-mismatch"]).says("query");
}

#[test]
fn a_launch_script_does_not_hide_a_saved_alpha() {
    let scratch = Scratch::new();
    scratch.copy("lora-run", "a").edit_json("a/adapter_config.json", "lora_alpha", 0);
    scratch.write("a.sh", "python train.py --lora_r 4 --lora_alpha 8");
    scratch.json("a --config a.sh").finds(&["warning lora-scale/extreme-scale"]);
    scratch.json("a --set lora_alpha=8").finds(&[]);
}
