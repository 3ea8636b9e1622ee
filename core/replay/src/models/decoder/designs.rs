//! How each decoder differs from Llama.

use super::{Design, Experts, Modules, Qkv, Switch, Up, Windows};
use crate::ops::{NormKind, Pairing};

use Switch::{Key, No, Yes};

pub const LLAMA: Design = Design {
    defaults: "",
    spellings: &[],
    required: "rope_interleaved=false",
    modules: Modules {
        embedding: "model.embed_tokens",
        layers: "model.layers",
        attention: "self_attn",
        qkv: Qkv::Apart,
        output: "o_proj",
        norms_before: ["input_layernorm", "post_attention_layernorm"],
        norms_after: None,
        up: Up::Apart("gate_proj", "up_proj"),
        down: "down_proj",
        norm: "model.norm",
        head: "lm_head",
    },
    biases: [Key("attention_bias"), Key("attention_bias"), Key("mlp_bias")],
    norm: NormKind::Rms,
    has_head_norms: false,
    scales_embedding: false,
    pairing: Pairing::Halves,
    windows: Windows::None,
    experts: None,
    is_first_glm: false,
};

const UNBIASED: Design = Design { required: "", biases: [No, No, No], ..LLAMA };
const BIASED_ATTENTION: Design = Design { biases: [Key("attention_bias"), Key("attention_bias"), No], ..UNBIASED };

// With `layer_types`, transformers loads the model as Ministral.
pub const MISTRAL: Design =
    Design { defaults: "sliding_window=4096", required: "layer_types=none", windows: Windows::Every, ..UNBIASED };

pub const MIXTRAL: Design = Design {
    defaults: "rms_norm_eps=1e-5 rope_theta=1e6 num_experts=8 num_experts_per_tok=2",
    spellings: &[("num_experts", "num_local_experts"), ("moe_intermediate_size", "intermediate_size")],
    required: "router_jitter_noise=0",
    windows: Windows::Every,
    experts: Some(Experts { normalises: Yes, keeps_float32: true, has_shared: false }),
    ..UNBIASED
};

pub const QWEN2: Design = Design {
    defaults: "use_sliding_window=false sliding_window=4096 max_window_layers=28",
    required: "use_mrope=false",
    biases: [Yes, No, No],
    windows: Windows::From("max_window_layers"),
    ..LLAMA
};

pub const QWEN2_MOE: Design = Design {
    defaults: "use_sliding_window=false sliding_window=4096 qkv_bias=true num_experts=60 num_experts_per_tok=4 \
        moe_intermediate_size=1408 shared_expert_intermediate_size=5632",
    biases: [Key("qkv_bias"), No, No],
    windows: Windows::Listed,
    experts: Some(Experts { normalises: Key("norm_topk_prob"), keeps_float32: false, has_shared: true }),
    ..UNBIASED
};

pub const QWEN3: Design = Design {
    defaults: "use_sliding_window=false sliding_window=4096 max_window_layers=28 head_dim=128",
    has_head_norms: true,
    windows: Windows::From("max_window_layers"),
    ..BIASED_ATTENTION
};

pub const QWEN3_MOE: Design = Design {
    defaults: "use_sliding_window=false sliding_window=4096 num_experts=128 num_experts_per_tok=8 \
        moe_intermediate_size=768",
    spellings: &[("num_experts", "num_local_experts")],
    windows: Windows::Every,
    experts: Some(Experts { normalises: Key("norm_topk_prob"), keeps_float32: false, has_shared: false }),
    ..QWEN3
};

pub const GEMMA: Design = Design {
    defaults: "head_dim=256 tie_word_embeddings=true hidden_act=gelu_pytorch_tanh pad_token_id=0",
    required: "use_bidirectional_attention=false",
    norm: NormKind::RmsPlusOne,
    scales_embedding: true,
    ..BIASED_ATTENTION
};

pub const GEMMA2: Design = Design {
    defaults: "head_dim=256 tie_word_embeddings=true hidden_act=gelu_pytorch_tanh pad_token_id=0 sliding_window=4096 \
        query_pre_attn_scalar=256 attn_logit_softcapping=50 final_logit_softcapping=30",
    spellings: &[("hidden_act", "hidden_activation")],
    modules: Modules {
        norms_before: ["input_layernorm", "pre_feedforward_layernorm"],
        norms_after: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
        ..LLAMA.modules
    },
    windows: Windows::AllButEvery(2),
    ..GEMMA
};

// Inside the config of a model that sees, even the sizes may be left to their defaults.
pub const GEMMA3: Design = Design {
    defaults: "head_dim=256 tie_word_embeddings=true hidden_act=gelu_pytorch_tanh pad_token_id=0 sliding_window=4096 \
        query_pre_attn_scalar=256 final_logit_softcapping=none rope_theta=1e6 rope_local_base_freq=1e4 \
        vocab_size=262208 hidden_size=2304 intermediate_size=9216 num_hidden_layers=26 num_attention_heads=8 \
        num_key_value_heads=4 max_position_embeddings=131072 sliding_window_pattern=6",
    has_head_norms: true,
    windows: Windows::AllButEvery(6),
    ..GEMMA2
};

pub const PHI3: Design = Design {
    defaults: "rms_norm_eps=1e-5 partial_rotary_factor=1 original_max_position_embeddings=4096",
    modules: Modules { qkv: Qkv::Fused("qkv_proj"), up: Up::Fused("gate_up_proj"), ..LLAMA.modules },
    windows: Windows::Every,
    ..UNBIASED
};

pub const SMOLLM3: Design = Design {
    defaults: "use_sliding_window=false rope_theta=2e6 tie_word_embeddings=true no_rope_layer_interval=4",
    windows: Windows::Listed,
    ..LLAMA
};

pub const GLM: Design = Design {
    defaults: "head_dim=128 rms_norm_eps=1.5625e-7 partial_rotary_factor=0.5 attention_bias=true",
    modules: Modules { up: Up::Fused("gate_up_proj"), ..LLAMA.modules },
    biases: [Key("attention_bias"), No, No],
    pairing: Pairing::Neighbours,
    ..UNBIASED
};

pub const GLM4: Design = Design {
    modules: Modules { norms_after: Some(["post_self_attn_layernorm", "post_mlp_layernorm"]), ..GLM.modules },
    ..GLM
};

/// ChatGLM 2 and 3, and GLM-4 as it is saved with its own code.
pub const CHATGLM2: Design = Design {
    defaults: "head_dim=128 rms_norm_eps=1e-5 partial_rotary_factor=0.5 multi_query_attention=false rope_ratio=1",
    spellings: &[
        ("vocab_size", "padded_vocab_size"),
        ("num_hidden_layers", "num_layers"),
        ("intermediate_size", "ffn_hidden_size"),
        ("head_dim", "kv_channels"),
        ("num_key_value_heads", "multi_query_group_num"),
        ("rms_norm_eps", "layernorm_epsilon"),
        ("max_position_embeddings", "seq_length"),
    ],
    required: "rmsnorm=true post_layer_norm=true apply_residual_connection_post_layernorm=false add_bias_linear=false \
        fp32_residual_connection=false quantization_bit=0 pre_seq_len=none vision_config=none",
    modules: Modules {
        embedding: "transformer.embedding.word_embeddings",
        layers: "transformer.encoder.layers",
        attention: "self_attention",
        qkv: Qkv::Fused("query_key_value"),
        output: "dense",
        up: Up::Fused("dense_h_to_4h"),
        down: "dense_4h_to_h",
        norm: "transformer.encoder.final_layernorm",
        head: "transformer.output_layer",
        ..LLAMA.modules
    },
    biases: [Key("add_qkv_bias"), No, No],
    norm: NormKind::RmsCastLast,
    pairing: Pairing::Neighbours,
    ..LLAMA
};

/// ChatGLM-6B. The ids are those of its first release, whose config lacks them.
pub const CHATGLM: Design = Design {
    defaults: "rms_norm_eps=1e-5 partial_rotary_factor=0.5 hidden_act=gelu_pytorch_tanh tie_word_embeddings=true \
        mask_token_id=150000 gmask_token_id=150001 bos_token_id=150004",
    spellings: &[
        ("num_hidden_layers", "num_layers"),
        ("intermediate_size", "inner_hidden_size"),
        ("rms_norm_eps", "layernorm_epsilon"),
        ("max_position_embeddings", "max_sequence_length"),
    ],
    required: "position_encoding_2d=true quantization_bit=0 pre_seq_len=none",
    modules: Modules {
        embedding: "transformer.word_embeddings",
        layers: "transformer.layers",
        attention: "attention",
        qkv: Qkv::ByHead("query_key_value"),
        up: Up::Ungated("dense_h_to_4h"),
        norm: "transformer.final_layernorm",
        head: "lm_head",
        ..CHATGLM2.modules
    },
    biases: [Yes, Yes, Yes],
    norm: NormKind::Layer,
    pairing: Pairing::TwoPositions,
    is_first_glm: true,
    ..LLAMA
};
