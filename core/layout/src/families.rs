//! The order in which transformers and PEFT register the parameters of common decoders. safetensors does not keep it.

use ckpt_audit_sdk::text::split_layer;
use ckpt_audit_sdk::{Tensor, Value};

/// Modules by the end of their names, each list in order of registration.
struct Family {
    model_types: &'static [&'static str],
    before_layers: &'static [&'static str],
    layer: &'static [&'static str],
    after_layers: &'static [&'static str],
}

const FAMILIES: &[Family] = &[
    Family {
        model_types: &[
            "llama",
            "mistral",
            "ministral",
            "qwen2",
            "qwen3",
            "gemma",
            "gemma2",
            "gemma3_text",
            "granite",
            "olmo2",
            "smollm3",
        ],
        before_layers: &["embed_tokens"],
        layer: &[
            "q_proj",
            "k_proj",
            "v_proj",
            "o_proj",
            "q_norm",
            "k_norm",
            "gate_proj",
            "up_proj",
            "down_proj",
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
        ],
        after_layers: &["norm", "lm_head", "score"],
    },
    Family {
        model_types: &["phi3"],
        before_layers: &["embed_tokens"],
        layer: &["o_proj", "qkv_proj", "gate_up_proj", "down_proj", "input_layernorm", "post_attention_layernorm"],
        after_layers: &["norm", "lm_head", "score"],
    },
    Family {
        model_types: &["gpt2"],
        before_layers: &["wte", "wpe"],
        layer: &["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"],
        after_layers: &["ln_f", "lm_head", "score"],
    },
    Family {
        model_types: &["gpt_neox"],
        before_layers: &["embed_in"],
        layer: &[
            "input_layernorm",
            "post_attention_layernorm",
            "query_key_value",
            "dense",
            "dense_h_to_4h",
            "dense_4h_to_h",
        ],
        after_layers: &["final_layer_norm", "embed_out", "lm_head", "score"],
    },
];

/// A module's own parameters, then those of a LoRA layer around it.
const LEAVES: &[&str] = &[
    ".base_layer.weight",
    ".weight",
    ".bias",
    ".lora_A.weight",
    ".lora_B.weight",
    ".lora_B.bias",
    ".lora_embedding_A",
    ".lora_embedding_B",
    ".lora_magnitude_vector",
];

/// The parameters in order, if the model's family is known and has a place for every one of them.
pub(crate) fn registration_order<'a>(parameters: &[&'a Tensor], config: &Value) -> Option<Vec<&'a Tensor>> {
    let model_type = config.get("model_type").as_str();
    let order_in = |family: &Family| {
        let mut ranked =
            parameters.iter().map(|&tensor| Some((family.rank(tensor.key())?, tensor))).collect::<Option<Vec<_>>>()?;
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.is_sorted_by(|a, b| a.0 < b.0).then(|| ranked.into_iter().map(|(_, tensor)| tensor).collect())
    };
    // Module names do not settle it: many families have a `q_proj`, and some register `k_proj` first.
    order_in(FAMILIES.iter().find(|family| model_type.is_some_and(|name| family.model_types.contains(&name)))?)
}

impl Family {
    fn rank(&self, key: &str) -> Option<(u8, u64, usize, usize)> {
        let matching = LEAVES.iter().enumerate().filter_map(|(rank, leaf)| Some((key.strip_suffix(leaf)?, rank)));
        let (module, leaf) = matching.min_by_key(|(module, _)| module.len())?;
        let is_module =
            |name: &&str| module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        let among = |modules: &[&str]| modules.iter().position(is_module);
        match split_layer(module) {
            Some((_, layer, _)) => Some((1, layer, among(self.layer)?, leaf)),
            None => among(self.before_layers)
                .map(|at| (0, 0, at, leaf))
                .or(among(self.after_layers).map(|at| (2, 0, at, leaf))),
        }
    }
}
