//! GPT-2: learned positions, layer norms, and `Conv1D` in place of linear layers.

use super::heads::Head;
use super::{Architecture, Builder, Config, Sizes};
use crate::losses::Loss;
use crate::ops::{Activation, Attention, Embedding, Linear, Norm, NormKind, Sees, Upcast};
use crate::tape::{Forward, Var};
use crate::{Error, Result};

struct Gpt2 {
    sizes: Sizes,
    head_size: usize,
    activation: Activation,
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Head,
}

struct Block {
    site: String,
    attention_norm: Norm,
    qkv: Linear,
    attention: Attention,
    output: Linear,
    mlp_norm: Norm,
    up: Linear,
    down: Linear,
}

pub fn build(config: Config, builder: &mut Builder) -> Result<Box<dyn Architecture>> {
    let (hidden, heads) = (config.size("n_embd")?, config.size("n_head")?);
    let (vocabulary, longest) = (config.size("vocab_size")?, config.size("n_positions")?);
    if !hidden.is_multiple_of(heads) {
        return Err(Error::Config(format!("n_embd={hidden} does not divide into {heads} heads; check n_head")));
    }
    let (head_size, inner) = (hidden / heads, config.optional_size("n_inner")?.unwrap_or(4 * hidden));
    let eps = config.optional_number("layer_norm_epsilon")?.unwrap_or(1e-5);
    let activation = config.activation("activation_function", Activation::GeluNew)?;
    let scale = if config.flag("scale_attn_weights", true)? { (head_size as f64).powf(-0.5) } else { 1.0 };
    let scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false)?;
    let upcast = if config.flag("reorder_and_upcast_attn", false)? { Upcast::BeforeProduct } else { Upcast::Never };

    let tokens = builder.embedding("transformer.wte", vocabulary, hidden, None)?;
    let positions = builder.embedding("transformer.wpe", longest, hidden, None)?;
    let block = |index: usize| {
        let site = format!("transformer.h.{index}");
        let at = |name: &str| format!("{site}.{name}");
        let scale = if scales_by_layer { scale / (index + 1) as f64 } else { scale } as f32;
        Ok(Block {
            attention_norm: builder.norm(&at("ln_1"), NormKind::Layer, hidden, eps)?,
            qkv: builder.conv1d(&at("attn.c_attn"), hidden, 3 * hidden)?,
            attention: Attention { upcast, ..Attention::new(at("attn"), scale, Sees::Past(None)) },
            output: builder.conv1d(&at("attn.c_proj"), hidden, hidden)?,
            mlp_norm: builder.norm(&at("ln_2"), NormKind::Layer, hidden, eps)?,
            up: builder.conv1d(&at("mlp.c_fc"), hidden, inner)?,
            down: builder.conv1d(&at("mlp.c_proj"), inner, hidden)?,
            site,
        })
    };
    let blocks: Vec<_> = (0..config.size("n_layer")?).map(block).collect::<Result<_>>()?;
    let norm = builder.norm("transformer.ln_f", NormKind::Layer, hidden, eps)?;
    let head = match builder.settings.loss {
        Loss::Classes => Head::score(config, builder, hidden)?,
        _ => Head::Tokens(builder.head("lm_head", &tokens, config.flag("tie_word_embeddings", true)?)?, None),
    };
    let sizes = Sizes {
        vocabulary,
        layers: blocks.len(),
        hidden,
        inner,
        heads,
        positions: Some(longest),
        context: longest,
        classes: head.classes(),
        ..Sizes::PLAIN
    };
    Ok(Box::new(Gpt2 { sizes, head_size, activation, tokens, positions, blocks, norm, head }))
}

impl Architecture for Gpt2 {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn embed(&self, pass: &mut Forward) -> Result<Vec<Var>> {
        let tokens = pass.embed(&self.tokens, &pass.inputs.tokens.ids)?;
        let positions = pass.embed(&self.positions, &pass.inputs.tokens.positions)?;
        Ok(vec![pass.add("transformer", &tokens, &positions)?])
    }

    fn layer(&self, index: usize, pass: &mut Forward, carried: Vec<Var>) -> Result<Vec<Var>> {
        let (block, hidden) = (&self.blocks[index], &carried[0]);
        let x = pass.norm(&block.attention_norm, hidden)?;
        let qkv = pass.linear(&block.qkv, &x)?;
        let site = &block.attention.site;
        let [queries, keys, values] =
            pass.parts(site, &qkv, [self.sizes.hidden; 3]).map(|it| pass.split_heads(site, &it, self.head_size));
        let attended = pass.attend(&block.attention, [&queries?, &keys?, &values?], hidden.slot.precision)?;
        let attended = pass.linear(&block.output, &attended)?;
        let hidden = pass.add(&block.site, hidden, &attended)?;

        let x = pass.norm(&block.mlp_norm, &hidden)?;
        let x = pass.linear(&block.up, &x)?;
        let x = pass.activate(&format!("{}.mlp.act", block.site), self.activation, &x)?;
        let x = pass.linear(&block.down, &x)?;
        Ok(vec![pass.add(&block.site, &hidden, &x)?])
    }

    fn head(&self, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let hidden = pass.norm(&self.norm, hidden)?;
        self.head.logits(pass, &hidden)
    }
}
