//! How tensor parallelism cuts each parameter. Few saves say, so it goes by the names that libraries give their layers.

use std::collections::HashSet;

use ckpt_audit_sdk::Value;

/// Layers whose outputs are shared out.
const BY_ROWS: &[&str] = &[
    "linear_qkv",
    "linear_q",
    "linear_kv",
    "linear_q_proj",
    "linear_q_up_proj",
    "linear_kv_up_proj",
    "linear_fc1",
    "query_key_value",
    "key_value",
    "dense_h_to_4h",
    "word_embeddings",
    "output_layer",
    "q_proj",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "wq",
    "wk",
    "wv",
    "w1",
    "w3",
];
/// Layers whose inputs are. Every rank has the whole bias.
const BY_COLUMNS: &[&str] = &["linear_proj", "linear_fc2", "dense_4h_to_h", "o_proj", "down_proj", "wo", "w2"];
/// Layers that may hold a gate and then its partner, each with the layer that takes their product.
const GATED: &[(&str, &str)] =
    &[("linear_fc1", "linear_fc2"), ("dense_h_to_4h", "dense_4h_to_h"), ("gate_up_proj", "down_proj")];
const WHOLE: &[&str] = &["position_embeddings", "tokentype_embeddings", "router", "wg"];
/// Some libraries cut these, and others leave them whole.
const EITHER: &[&str] = &["embed_tokens", "lm_head", "wte", "embed_in", "embed_out"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// Every rank has all of it.
    Whole,
    Along(usize),
    /// Along its rows, with each slice holding its share of the first half and then of the second.
    Halves,
    /// Along its rows, unless the slices are alike.
    RowsOrWhole,
    Unknown,
}

/// What a save says of its own cuts.
#[derive(Default)]
pub struct Cuts {
    whole: HashSet<String>,
    by_columns: HashSet<String>,
    has_whole_experts: bool,
    width: Option<u64>,
}

impl Cuts {
    /// DeepSpeed's AutoTP names each parameter in a pattern of its own. Megatron saves its arguments.
    pub fn of(saved: &Value) -> Self {
        let names = |key: &str| {
            let patterns = saved.get("universal_checkpoint_info").get(key).items().iter();
            patterns
                .filter_map(|it| Some(it.as_str()?.strip_prefix('^')?.strip_suffix('$')?.replace('\\', "")))
                .collect()
        };
        Self {
            whole: names("tp_replicated_parameter_patterns"),
            by_columns: names("parameter_with_row_parallelism_patterns"),
            has_whole_experts: saved.get("args").get("expert_tensor_parallel_size").as_u64() == Some(1),
            width: saved.get("args").get("hidden_size").as_u64(),
        }
    }

    /// `shape_of` gives the shape of another parameter's slice.
    pub fn cut<'a>(&self, name: &str, shape: &[u64], shape_of: impl Fn(&str) -> Option<&'a [u64]>) -> Cut {
        let (path, kind) = name.rsplit_once('.').unwrap_or(("", name));
        let module = path.rsplit('.').next().unwrap_or_default();
        let is_bias = kind.starts_with("bias") && shape.len() == 1;
        let is_matrix = kind.starts_with("weight") && shape.len() == 2;
        let is_gated = GATED.iter().filter(|(first, _)| *first == module).any(|(_, second)| {
            let next = format!("{}{second}.{}", &path[..path.len() - module.len()], kind.replace("bias", "weight"));
            shape_of(&next).and_then(|next| next.get(1)?.checked_mul(2)) == shape.first().copied()
        });
        let is_norm = [module, kind]
            .iter()
            .any(|word| word.contains("norm") || word.split(|c: char| !c.is_alphabetic()).next() == Some("ln"));
        // The norm inside a state-space mixer, or over all heads at once, is cut with what it follows.
        let is_own = |size| self.width.is_none_or(|width| width == size) || module.ends_with("_layernorm");
        let is_inner = path.contains("mixer") || ["q_norm", "k_norm", "out_norm"].contains(&module);
        let by_columns = BY_COLUMNS.contains(&module) || path.ends_with("attention.dense");
        match shape {
            _ if self.whole.contains(name) => Cut::Whole,
            [_, _] if self.by_columns.contains(name) => Cut::Along(1),
            [_, ..] if is_gated && (is_bias || is_matrix) && !self.is_whole_expert(name) => Cut::Halves,
            [_, ..] if !self.whole.is_empty() && (is_matrix || is_bias && !by_columns) => Cut::Along(0),
            &[size] if is_norm && is_own(size) && !is_inner => Cut::Whole,
            _ if !is_bias && !is_matrix => Cut::Unknown,
            _ if WHOLE.contains(&module) || by_columns && is_bias || self.is_whole_expert(name) => Cut::Whole,
            _ if by_columns => Cut::Along(1),
            _ if BY_ROWS.contains(&module) => Cut::Along(0),
            _ if EITHER.contains(&module) && is_matrix => Cut::RowsOrWhole,
            _ => Cut::Unknown,
        }
    }

    fn is_whole_expert(&self, name: &str) -> bool {
        self.has_whole_experts && name.contains(".experts.")
    }
}
