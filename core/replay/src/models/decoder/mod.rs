//! The decoder that Llama and its relatives share. Each of them is one of the [`designs`].

mod design;
pub mod designs;
mod mixer;

use super::config::entries;
use super::heads::Head;
use super::rope_scaling::Rope;
use super::{Architecture, Builder, Config, Sizes};
use crate::batch::Numbering;
use crate::losses::Loss;
use crate::ops::{Attention, Embedding, Linear, Norm, Sees, Upcast};
use crate::tape::{Forward, Var};
use crate::{Error, Result};
pub use design::Design;
use design::{Experts, Modules, Qkv, Switch, Up, Windows};
use mixer::Mixer;

/// The root of twice 28. ChatGLM-6B's code takes that many layers whatever its config says.
const GLM_RESIDUAL: f32 = 7.483_315;

struct Decoder {
    design: &'static Design,
    sizes: Sizes,
    heads: Heads,
    /// For layers with a window too, where those differ.
    rope: (Rope, Option<Rope>),
    router_weight: f64,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: Norm,
    head: Head,
}

#[derive(Clone, Copy)]
struct Heads {
    size: usize,
    queries: usize,
    keys: usize,
}

struct Layer {
    site: String,
    norms_before: [Norm; 2],
    norms_after: Option<[Norm; 2]>,
    /// Three, or one that is fused.
    qkv: Vec<Linear>,
    head_norms: Option<[Norm; 2]>,
    rotates: bool,
    attention: Attention,
    output: Linear,
    mixer: Mixer,
    inner: usize,
}

impl Heads {
    fn new(config: Config, design: &Design) -> Result<Self> {
        let queries = config.size("num_attention_heads")?;
        let may_share = !design.reads("multi_query_attention") || config.flag("multi_query_attention", false)?;
        let keys = config.optional_size("num_key_value_heads")?.filter(|_| may_share).unwrap_or(queries);
        if !queries.is_multiple_of(keys) {
            return Err(Error::Config(format!(
                "{queries} heads cannot share {keys} key heads; check num_key_value_heads"
            )));
        }
        let size = config.optional_size("head_dim")?.unwrap_or((config.size("hidden_size")? / queries).max(1));
        Ok(Self { size, queries, keys })
    }

    /// Of the queries, the keys and the values.
    fn widths(self) -> [usize; 3] {
        [self.queries, self.keys, self.keys].map(|count| count * self.size)
    }
}

pub fn build(config: Config, builder: &mut Builder, design: &'static Design) -> Result<Box<dyn Architecture>> {
    entries(design.required).try_for_each(|(key, value)| config.refuse_unless(key, value))?;
    let (vocabulary, hidden, modules) = (config.size("vocab_size")?, config.size("hidden_size")?, &design.modules);
    let heads = Heads::new(config, design)?;
    let rope = Rope::of_decoder(config, design, heads.size)?;

    // As in nn.Embedding, a negative padding index counts from the end. ChatGLM's embeddings have none.
    let padding = config.0.get("pad_token_id").as_i64().map(|id| if id < 0 { id + vocabulary as i64 } else { id });
    let padding = padding.and_then(|id| id.try_into().ok()).filter(|_| modules.embedding.ends_with("embed_tokens"));
    let mut embedding = builder.embedding(modules.embedding, vocabulary, hidden, padding)?;
    embedding.scale = design.scales_embedding.then(|| (hidden as f32).sqrt());
    let layer = |index| Layer::new(config, builder, (design, heads), index);
    let layers: Vec<_> = (0..config.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?;
    let norm = builder.norm(modules.norm, design.norm, hidden, eps(config)?)?;
    let head = match builder.settings.loss {
        Loss::Classes => Head::score(config, builder, hidden)?,
        _ => Head::Tokens(
            builder.head(modules.head, &embedding, config.flag("tie_word_embeddings", false)?)?,
            design.option(config, "final_logit_softcapping")?.map(|cap| cap as f32),
        ),
    };
    builder.leave_out(|name| name.ends_with(".inv_freq"));

    let id = |key| Ok::<_, Error>(config.number(key)? as u32);
    let numbering = match design.is_first_glm {
        true => Numbering::Blanks { start: id("bos_token_id")?, blanks: [id("gmask_token_id")?, id("mask_token_id")?] },
        false => Numbering::Plain,
    };
    let sizes = Sizes {
        vocabulary,
        layers: layers.len(),
        hidden,
        inner: layers.iter().map(|layer| layer.inner).max().unwrap_or(0),
        heads: heads.queries,
        context: config.0.get("max_position_embeddings").as_u64().unwrap_or(2048) as usize,
        classes: head.classes(),
        numbering,
        ..Sizes::PLAIN
    };
    let router_weight = if design.experts.is_some() { router_weight(config, builder)? } else { 0.0 };
    Ok(Box::new(Decoder { design, sizes, heads, rope, router_weight, embedding, layers, norm, head }))
}

fn eps(config: Config) -> Result<f64> {
    Ok(config.optional_number("rms_norm_eps")?.unwrap_or(1e-6))
}

fn router_weight(config: Config, builder: &Builder) -> Result<f64> {
    let settings = builder.settings;
    // These trainers of TRL's ask for the router's logits whatever the config says.
    let is_asked = settings.is_trl && (settings.loss == Loss::CausalLm || settings.loss.has_reference());
    let is_on = settings.loss != Loss::Classes && (is_asked || config.flag("output_router_logits", false)?);
    let own = config.optional_number("router_aux_loss_coef")?.unwrap_or(0.001);
    Ok(settings.router_loss.unwrap_or(if is_on { own } else { 0.0 }))
}

impl Layer {
    fn new(config: Config, builder: &mut Builder, (design, heads): (&Design, Heads), index: usize) -> Result<Self> {
        let (modules, hidden, eps) = (&design.modules, config.size("hidden_size")?, eps(config)?);
        let site = format!("{}.{index}", modules.layers);
        let within = format!("{site}.{}", modules.attention);
        let (widths, has_bias) = (heads.widths(), design.biases[0].is_on(config)?);
        let projections = match modules.qkv {
            Qkv::Apart => ["q_proj", "k_proj", "v_proj"].into_iter().zip(widths).collect(),
            Qkv::Fused(name) | Qkv::ByHead(name) => vec![(name, widths.iter().sum())],
        };
        let project = |(name, width)| builder.linear(&format!("{within}.{name}"), hidden, width, has_bias);
        let qkv = projections.into_iter().map(project).collect::<Result<_>>()?;
        let has_bias = design.biases[1].is_on(config)?;
        let output = builder.linear(&format!("{within}.{}", modules.output), widths[0], hidden, has_bias)?;
        let norms = |builder: &mut Builder, site: &str, names: [&str; 2], width| {
            let [one, other] = names.map(|name| builder.norm(&format!("{site}.{name}"), design.norm, width, eps));
            Ok::<_, Error>([one?, other?])
        };
        let head_norms = design.has_head_norms.then(|| norms(builder, &within, ["q_norm", "k_norm"], heads.size));
        let (mixer, inner) = Mixer::new(config, builder, design, index)?;

        let scale = design.option(config, "query_pre_attn_scalar")?.unwrap_or(heads.size as f64).powf(-0.5) as f32;
        let mut attention = Attention::new(within, scale, Sees::Past(design.window(config, index)?));
        attention.upcast = Upcast::InSoftmax;
        attention.cap = design.option(config, "attn_logit_softcapping")?.map(|cap| cap as f32);
        if design.is_first_glm {
            (attention.scale, attention.upcast) = ((index + 1) as f32, Upcast::BeforeScaling);
        }
        Ok(Self {
            head_norms: head_norms.transpose()?,
            norms_before: norms(builder, &site, modules.norms_before, hidden)?,
            norms_after: modules.norms_after.map(|names| norms(builder, &site, names, hidden)).transpose()?,
            rotates: design.rotates(config, index)?,
            site,
            qkv,
            attention,
            output,
            mixer,
            inner,
        })
    }
}

impl Decoder {
    fn attend(&self, layer: &Layer, pass: &mut Forward, x: &Var) -> Result<Var> {
        let (site, size, inputs) = (&layer.attention.site, self.heads.size, pass.inputs);
        let precision = pass.precision_of(self.embedding.weight);
        let local = self.rope.1.as_ref().filter(|_| matches!(layer.attention.sees, Sees::Past(Some(_))));
        let rotation = inputs.rotation(local.is_some(), || {
            let longest = inputs.tokens.positions.iter().max().map_or(0, |&last| last as usize + 1);
            let frequencies = local.unwrap_or(&self.rope.0).frequencies(longest);
            frequencies.rotation(inputs.tokens, (self.design.pairing, size), precision, pass.parameters.device())
        })?;
        let fused = match self.design.modules.qkv {
            Qkv::Apart => None,
            Qkv::Fused(_) => {
                let all = pass.linear(&layer.qkv[0], x)?;
                let [queries, keys, values] =
                    pass.parts(site, &all, self.heads.widths()).map(|it| pass.split_heads(site, &it, size));
                Some([queries?, keys?, values?])
            }
            Qkv::ByHead(_) => {
                let all = pass.linear(&layer.qkv[0], x).and_then(|all| pass.split_heads(site, &all, 3 * size))?;
                Some(pass.parts(site, &all, [size; 3]))
            }
        };
        let [queries, keys, values] = [0, 1, 2].map(|at| {
            let mut heads = match &fused {
                Some(all) => all[at].clone(),
                None => pass.linear(&layer.qkv[at], x).and_then(|it| pass.split_heads(site, &it, size))?,
            };
            if let Some(norm) = layer.head_norms.as_ref().and_then(|norms| norms.get(at)) {
                heads = pass.norm(norm, &heads)?;
            }
            if layer.rotates && at < 2 { pass.rotate(site, &heads, rotation) } else { Ok(heads) }
        });
        let mut queries = queries?;
        if self.design.is_first_glm {
            queries = pass.scale(site, &queries, ((size as f32).sqrt() * layer.attention.scale).recip())?;
        }
        let attended = pass.attend(&layer.attention, [&queries, &keys?, &values?], precision)?;
        pass.linear(&layer.output, &attended)
    }

    /// Adds what `part` makes of the hidden state to it, between the layer's norms for that half.
    fn residual(
        &self,
        (layer, half): (&Layer, usize),
        pass: &mut Forward,
        hidden: &Var,
        part: impl FnOnce(&mut Forward, &Var) -> Result<Var>,
    ) -> Result<Var> {
        let x = pass.norm(&layer.norms_before[half], hidden)?;
        let mut made = part(pass, &x)?;
        if let Some(norms) = &layer.norms_after {
            made = pass.norm(&norms[half], &made)?;
        }
        let kept = match self.design.is_first_glm {
            true => &pass.scale(&layer.site, &x, GLM_RESIDUAL)?,
            false => hidden,
        };
        pass.add(&layer.site, kept, &made)
    }
}

impl Architecture for Decoder {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn embed(&self, pass: &mut Forward) -> Result<Vec<Var>> {
        Ok(vec![pass.embed(&self.embedding, &pass.inputs.tokens.ids)?])
    }

    fn layer(&self, index: usize, pass: &mut Forward, carried: Vec<Var>) -> Result<Vec<Var>> {
        let (layer, mut loads) = (&self.layers[index], carried.get(1).cloned());
        let hidden = self.residual((layer, 0), pass, &carried[0], |pass, x| self.attend(layer, pass, x))?;
        let tallied = (self.router_weight > 0.0).then_some(&mut loads);
        let hidden = self.residual((layer, 1), pass, &hidden, |pass, x| layer.mixer.apply(pass, x, tallied))?;
        Ok([hidden].into_iter().chain(loads).collect())
    }

    fn head(&self, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let hidden = pass.norm(&self.norm, hidden)?;
        self.head.logits(pass, &hidden)
    }

    fn router_weight(&self) -> f64 {
        self.router_weight
    }
}
