//! T5: an encoder and a decoder, whose attention is biased by how far apart two tokens are.
//!
//! Its stages hand on the hidden state, that bias and, in the decoder, what the encoder gave.

use ckpt_audit_compute::Tensor;

use super::config::unimplemented_option;
use super::{Architecture, Builder, Config, Sizes};
use crate::batch::Numbering;
use crate::ops::{Activation, Attended, Attention, Embedding, Inputs, Linear, Norm, NormKind, Sees};
use crate::tape::{Forward, Var};
use crate::{Error, Result};

pub const DEFAULTS: &str = "vocab_size=32128 d_model=512 d_kv=64 d_ff=2048 num_layers=6 num_heads=8 \
    relative_attention_num_buckets=32 relative_attention_max_distance=128 layer_norm_epsilon=1e-6 \
    feed_forward_proj=relu decoder_start_token_id=0";

struct T5 {
    sizes: Sizes,
    head_size: usize,
    distances: Distances,
    activation: Activation,
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
    /// A factor on the decoder's output.
    scale: Option<f32>,
    head: Linear,
}

#[derive(Clone, Copy)]
struct Distances {
    buckets: usize,
    farthest: usize,
}

struct Stack {
    bias: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
}

struct Block {
    own: Attending,
    cross: Option<Attending>,
    site: String,
    norm: Norm,
    /// With what its activation gates, if anything.
    up: (Linear, Option<Linear>),
    down: Linear,
}

struct Attending {
    site: String,
    norm: Norm,
    qkv: [Linear; 3],
    attention: Attention,
    output: Linear,
}

pub fn build(config: Config, builder: &mut Builder) -> Result<Box<dyn Architecture>> {
    let [vocabulary, hidden, inner] = ["vocab_size", "d_model", "d_ff"].map(|key| config.size(key));
    let (vocabulary, hidden, inner) = (vocabulary?, hidden?, inner?);
    let (heads, head_size, eps) =
        (config.size("num_heads")?, config.size("d_kv")?, config.number("layer_norm_epsilon")?);
    let distances = Distances {
        buckets: config.size("relative_attention_num_buckets")?,
        farthest: config.size("relative_attention_max_distance")?,
    };
    if distances.buckets < 4 {
        return Err(unimplemented_option("relative_attention_num_buckets", &distances.buckets.into()));
    }
    let kind = config.0.get("feed_forward_proj");
    let name = kind.as_str().unwrap_or_default();
    let (is_gated, name) = name.strip_prefix("gated-").map_or((false, name), |name| (true, name));
    let name = if is_gated && name == "gelu" { "gelu_new" } else { name };
    let known = Activation::NAMES.iter().find(|(known, _)| *known == name);
    let activation =
        config.activation("dense_act_fn", known.ok_or(unimplemented_option("feed_forward_proj", kind))?.1)?;

    let mut table = "shared";
    for copy in ["decoder.embed_tokens", "encoder.embed_tokens", "shared"] {
        table = if builder.saved_rows(copy)?.is_some() { copy } else { table };
    }
    let shared = builder.embedding(table, vocabulary, hidden, None)?;
    let attending = |builder: &mut Builder, site: String, name: &str, sees| {
        let within = format!("{site}.{name}");
        let mut project = |name| builder.linear(&format!("{within}.{name}"), hidden, heads * head_size, false);
        Ok::<_, Error>(Attending {
            qkv: [project("q")?, project("k")?, project("v")?],
            output: builder.linear(&format!("{within}.o"), heads * head_size, hidden, false)?,
            norm: builder.norm(&format!("{site}.layer_norm"), NormKind::RmsAsWeight, hidden, eps)?,
            attention: Attention::new(within, 1.0, sees),
            site,
        })
    };
    let block = |builder: &mut Builder, block: String, is_decoder: bool| {
        let sees = if is_decoder { Sees::Past(None) } else { Sees::Everything };
        let own = attending(builder, format!("{block}.layer.0"), "SelfAttention", sees)?;
        let cross =
            is_decoder.then(|| attending(builder, format!("{block}.layer.1"), "EncDecAttention", Sees::Everything));
        let site = format!("{block}.layer.{}", 1 + usize::from(is_decoder));
        let mut widen = |name| builder.linear(&format!("{site}.DenseReluDense.{name}"), hidden, inner, false);
        let up = if is_gated { (widen("wi_0")?, Some(widen("wi_1")?)) } else { (widen("wi")?, None) };
        let down = builder.never_float16(&format!("{site}.DenseReluDense.wo"), inner, hidden)?;
        let norm = builder.norm(&format!("{site}.layer_norm"), NormKind::RmsAsWeight, hidden, eps)?;
        Ok(Block { own, cross: cross.transpose()?, site, norm, up, down })
    };
    let mut stack = |name: &str, count: usize| {
        let site = format!("{name}.block.0.layer.0.SelfAttention.relative_attention_bias");
        let bias = builder.embedding(&site, distances.buckets, heads, None)?;
        let blocks = (0..count).map(|index| block(builder, format!("{name}.block.{index}"), name == "decoder"));
        let blocks = blocks.collect::<Result<_>>()?;
        let norm = builder.norm(&format!("{name}.final_layer_norm"), NormKind::RmsAsWeight, hidden, eps)?;
        Ok::<_, Error>(Stack { bias, blocks, norm })
    };
    let encoder = stack("encoder", config.size("num_layers")?)?;
    let decoder = stack("decoder", config.optional_size("num_decoder_layers")?.unwrap_or(encoder.blocks.len()))?;
    let is_tied = config.flag("tie_word_embeddings", true)?;
    let head = builder.head("lm_head", &shared, is_tied)?;
    builder.leave_out(|name| name.contains("EncDecAttention.relative_attention_bias"));

    let start = config.number("decoder_start_token_id")?;
    if start >= vocabulary as f64 {
        return Err(unimplemented_option("decoder_start_token_id", &start.into()));
    }
    let sizes = Sizes {
        vocabulary,
        layers: encoder.blocks.len() + decoder.blocks.len(),
        hidden,
        inner,
        heads,
        context: config.optional_size("n_positions")?.unwrap_or(512),
        numbering: Numbering::Shifted(start as u32),
        ..Sizes::PLAIN
    };
    let scale = config.flag("scale_decoder_outputs", is_tied)?.then(|| (hidden as f64).powf(-0.5) as f32);
    Ok(Box::new(T5 { sizes, head_size, distances, activation, shared, encoder, decoder, scale, head }))
}

impl Distances {
    /// Near keys have a bucket each, and far ones share buckets that grow with the logarithm.
    fn bucket(self, query: usize, key: usize, is_causal: bool) -> u32 {
        let count = if is_causal { self.buckets } else { self.buckets / 2 };
        let (first, distance) = match key > query {
            true if is_causal => (0, 0),
            true => (count, key - query),
            false => (0, query - key),
        };
        let exact = count / 2;
        let reach = (self.farthest as f64 / exact as f64).ln() as f32;
        let beyond = (distance as f32 / exact as f32).ln() / reach * (count - exact) as f32;
        (first + if distance < exact { distance } else { exact.saturating_add(beyond as usize).min(count - 1) }) as u32
    }
}

impl T5 {
    /// A stack's first hidden state and its bias, for the pass's tokens.
    fn open(&self, pass: &mut Forward, stack: &Stack, is_causal: bool) -> Result<Vec<Var>> {
        let (tokens, heads) = (pass.inputs.tokens, self.sizes.heads);
        let (hidden, length) = (pass.embed(&self.shared, &tokens.ids)?, tokens.length);
        let bucket = |at: usize| self.distances.bucket(at / length, at % length, is_causal);
        let rows = pass.embed(&stack.bias, &(0..length * length).map(bucket).collect::<Vec<_>>())?;
        let by_head = (rows.tensor.t().reshape(&[heads, length, length])?, rows.slot.precision);
        let undo = move |gradient: Tensor| Ok(gradient.reshape(&[heads, length * length])?.t());
        Ok(vec![hidden, pass.rearranged(&stack.bias.site, &rows, by_head, undo)])
    }

    /// `other` is another stack's output with its tokens, if that is what it attends to.
    fn attend(
        &self,
        part: &Attending,
        pass: &mut Forward,
        hidden: &Var,
        bias: Option<&Var>,
        other: Option<(&Var, &Inputs)>,
    ) -> Result<Var> {
        let x = pass.norm(&part.norm, hidden)?;
        let (read, keys_of) = other.unwrap_or((&x, pass.inputs));
        let [queries, keys, values] = [0, 1, 2].map(|at| {
            let projected = pass.linear(&part.qkv[at], if at == 0 { &x } else { read })?;
            pass.split_heads(&part.attention.site, &projected, self.head_size)
        });
        let (heads, mask_precision) = ([&queries?, &keys?, &values?], pass.precision_of(self.shared.weight));
        let attended = pass.attend_with(&part.attention, Attended { heads, keys_of, bias, mask_precision })?;
        let attended = pass.linear(&part.output, &attended)?;
        pass.add(&part.site, hidden, &attended)
    }

    fn feed_forward(&self, block: &Block, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let (site, x) = (format!("{}.DenseReluDense", block.site), pass.norm(&block.norm, hidden)?);
        let widened = pass.linear(&block.up.0, &x)?;
        let mut activated = pass.activate(&format!("{site}.act"), self.activation, &widened)?;
        if let Some(gated) = &block.up.1 {
            let gated = pass.linear(gated, &x)?;
            activated = pass.multiply(&site, &activated, &gated)?;
        }
        let mixed = pass.linear(&block.down, &activated)?;
        pass.add(&block.site, hidden, &mixed)
    }
}

fn source<'a>(inputs: &'a Inputs<'a>) -> &'a Inputs<'a> {
    inputs.source.as_deref().expect("a decoder that is numbered as shifted has a source")
}

impl Architecture for T5 {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn embed(&self, pass: &mut Forward) -> Result<Vec<Var>> {
        pass.inputs = source(pass.inputs);
        self.open(pass, &self.encoder, false)
    }

    fn layer(&self, index: usize, pass: &mut Forward, mut carried: Vec<Var>) -> Result<Vec<Var>> {
        let source = source(pass.inputs);
        let block = match index.checked_sub(self.encoder.blocks.len()) {
            None => {
                pass.inputs = source;
                &self.encoder.blocks[index]
            }
            Some(index) => &self.decoder.blocks[index],
        };
        if index == self.encoder.blocks.len() {
            let encoded = pass.norm(&self.encoder.norm, &carried[0])?;
            carried = [self.open(pass, &self.decoder, true)?, vec![encoded]].concat();
        }
        let mut hidden = self.attend(&block.own, pass, &carried[0], Some(&carried[1]), None)?;
        if let Some(cross) = &block.cross {
            hidden = self.attend(cross, pass, &hidden, None, Some((&carried[2], source)))?;
        }
        carried[0] = self.feed_forward(block, pass, &hidden)?;
        Ok(carried)
    }

    fn head(&self, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let hidden = pass.norm(&self.decoder.norm, hidden)?;
        let hidden = self.scale.map_or(Ok(hidden.clone()), |by| pass.scale("decoder", &hidden, by))?;
        pass.linear(&self.head, &hidden)
    }
}
