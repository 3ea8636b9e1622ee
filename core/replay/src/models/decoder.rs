//! The decoder that Llama and its relatives share: RMS norms, RoPE, shared key heads and a gated MLP.

use super::rope_scaling::Rope;
use super::{Architecture, Builder, Config, Sizes};
use crate::ops::{Activation, Attention, Embedding, Linear, Norm, Sees};
use crate::tape::{Forward, Var};
use crate::{Error, Result};

/// How a relative differs from plain Llama.
#[derive(Default)]
pub struct Variant {
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// Whether each query and key head is normalised.
    pub head_norms: bool,
    /// The head size when the config gives none, if that is not the hidden size over the heads.
    pub head_size: Option<usize>,
    /// Each layer's sliding window. Layers past the end have none.
    pub windows: Vec<Option<usize>>,
}

struct Decoder {
    sizes: Sizes,
    head_size: usize,
    rope: Rope,
    activation: Activation,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: Norm,
    head: Linear,
}

struct Layer {
    site: String,
    attention_norm: Norm,
    qkv: [Linear; 3],
    head_norms: Option<[Norm; 2]>,
    attention: Attention,
    output: Linear,
    mlp_norm: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

pub fn build(config: Config, builder: &mut Builder, variant: &Variant) -> Result<Box<dyn Architecture>> {
    let (hidden, inner) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let (vocabulary, heads) = (config.size("vocab_size")?, config.size("num_attention_heads")?);
    let key_heads = config.optional_size("num_key_value_heads")?.unwrap_or(heads);
    let head_size = config.optional_size("head_dim")?.or(variant.head_size).unwrap_or((hidden / heads).max(1));
    if !heads.is_multiple_of(key_heads) {
        return Err(Error::Config(format!(
            "{heads} heads cannot share {key_heads} key heads; check num_key_value_heads"
        )));
    }
    let eps = config.optional_number("rms_norm_eps")?.unwrap_or(1e-6);
    let rope = Rope::new(config, head_size)?;
    let activation = config.activation("hidden_act", Activation::Silu)?;

    // As in nn.Embedding, a negative padding index counts from the end.
    let padding = config.0.get("pad_token_id").as_i64().map(|id| if id < 0 { id + vocabulary as i64 } else { id });
    let padding = padding.and_then(|id| id.try_into().ok());
    let embedding = builder.embedding("model.embed_tokens", vocabulary, hidden, padding)?;
    let layer = |index: usize| {
        let site = format!("model.layers.{index}");
        let at = |name: &str| format!("{site}.{name}");
        let mut project = |name, heads| builder.linear(&at(name), hidden, heads * head_size, variant.qkv_bias);
        let qkv = [
            project("self_attn.q_proj", heads)?,
            project("self_attn.k_proj", key_heads)?,
            project("self_attn.v_proj", key_heads)?,
        ];
        let output = builder.linear(&at("self_attn.o_proj"), heads * head_size, hidden, variant.output_bias)?;
        let mut head_norm = |name| builder.rms_norm(&at(name), head_size, eps);
        let head_norms = match variant.head_norms {
            true => Some([head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?]),
            false => None,
        };
        let (scale, window) = ((head_size as f64).powf(-0.5) as f32, variant.windows.get(index).copied().flatten());
        Ok(Layer {
            qkv,
            output,
            head_norms,
            attention: Attention { site: at("self_attn"), scale, sees: Sees::Past(window), upcasts: false },
            gate: builder.linear(&at("mlp.gate_proj"), hidden, inner, variant.mlp_bias)?,
            up: builder.linear(&at("mlp.up_proj"), hidden, inner, variant.mlp_bias)?,
            down: builder.linear(&at("mlp.down_proj"), inner, hidden, variant.mlp_bias)?,
            attention_norm: builder.rms_norm(&at("input_layernorm"), hidden, eps)?,
            mlp_norm: builder.rms_norm(&at("post_attention_layernorm"), hidden, eps)?,
            site,
        })
    };
    let layers: Vec<_> = (0..config.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?;
    let norm = builder.rms_norm("model.norm", hidden, eps)?;
    let head = builder.head(&embedding, config.flag("tie_word_embeddings", false)?)?;
    let context = config.0.get("max_position_embeddings").as_u64().unwrap_or(2048) as usize;
    let sizes = Sizes { context, vocabulary, layers: layers.len(), hidden, inner, heads, positions: None, types: None };
    Ok(Box::new(Decoder { sizes, head_size, rope, activation, embedding, layers, norm, head }))
}

impl Decoder {
    fn attend(&self, layer: &Layer, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let (site, length) = (&layer.attention.site, pass.inputs.tokens.length);
        let precision = pass.precision_of(self.embedding.weight);
        let rotation = pass.inputs.rotation(|| self.rope.frequencies(length), precision)?;
        let x = pass.norm(&layer.attention_norm, hidden)?;
        let [queries, keys, values] = [0, 1, 2].map(|at| {
            let projected = pass.linear(&layer.qkv[at], &x)?;
            let heads = pass.split_heads(site, &projected, self.head_size)?;
            match &layer.head_norms {
                _ if at == 2 => Ok(heads),
                Some(norms) => pass.norm(&norms[at], &heads).and_then(|heads| pass.rotate(site, &heads, rotation)),
                None => pass.rotate(site, &heads, rotation),
            }
        });
        let attended = pass.attend(&layer.attention, [&queries?, &keys?, &values?], precision)?;
        pass.linear(&layer.output, &attended)
    }

    fn mlp(&self, layer: &Layer, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let x = pass.norm(&layer.mlp_norm, hidden)?;
        let gate = pass.linear(&layer.gate, &x)?;
        let gate = pass.activate(&format!("{}.mlp.act_fn", layer.site), self.activation, &gate)?;
        let up = pass.linear(&layer.up, &x)?;
        let gated = pass.multiply(&format!("{}.mlp", layer.site), &gate, &up)?;
        pass.linear(&layer.down, &gated)
    }
}

impl Architecture for Decoder {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn embed(&self, pass: &mut Forward) -> Result<Var> {
        pass.embed(&self.embedding, &pass.inputs.tokens.ids)
    }

    fn layer(&self, index: usize, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let layer = &self.layers[index];
        let attended = self.attend(layer, pass, hidden)?;
        let hidden = pass.add(&layer.site, hidden, &attended)?;
        let mixed = self.mlp(layer, pass, &hidden)?;
        pass.add(&layer.site, &hidden, &mixed)
    }

    fn head(&self, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let hidden = pass.norm(&self.norm, hidden)?;
        pass.linear(&self.head, &hidden)
    }
}
