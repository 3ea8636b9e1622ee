//! BERT and its relatives: learned positions, and a layer norm after each residual.

use super::config::unimplemented_option;
use super::heads::{Head, Pooled};
use super::{Architecture, Builder, Config, Sizes};
use crate::batch::Numbering;
use crate::losses::Loss;
use crate::ops::{Activation, Attention, Embedding, Linear, Norm, NormKind, Sees};
use crate::tape::{Forward, Var};
use crate::{Error, Result};

pub struct Design {
    /// `KEY=VALUE` for what a config may leave out.
    pub defaults: &'static str,
    body: &'static str,
    embedding_norm: &'static str,
    layers: &'static str,
    /// Within a layer: attention, its queries, keys, values and output, the norm, the MLP's two layers, and the norm.
    modules: [&'static str; 9],
    /// A classifier's two layers.
    classifier: [&'static str; 2],
    counts_after_padding: bool,
    /// Paddle's layers keep their weights transposed, scale queries and not scores, and zero the pad token's row.
    is_paddles: bool,
}

pub const BERT: Design = Design {
    defaults: "vocab_size=30522 max_position_embeddings=512 hidden_size=768 intermediate_size=3072 \
        num_attention_heads=12 num_hidden_layers=12 type_vocab_size=2 pad_token_id=0",
    body: "bert",
    embedding_norm: "LayerNorm",
    layers: "encoder.layer",
    modules: [
        "attention.self",
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output.LayerNorm",
        "intermediate.dense",
        "output.dense",
        "output.LayerNorm",
    ],
    classifier: ["bert.pooler.dense", "classifier"],
    counts_after_padding: false,
    is_paddles: false,
};

pub const ROBERTA: Design = Design {
    defaults: "vocab_size=50265 max_position_embeddings=512 hidden_size=768 intermediate_size=3072 \
        num_attention_heads=12 num_hidden_layers=12 type_vocab_size=2 pad_token_id=1",
    body: "roberta",
    classifier: ["classifier.dense", "classifier.out_proj"],
    counts_after_padding: true,
    ..BERT
};

pub const ERNIE: Design = Design {
    defaults: "vocab_size=30522 max_position_embeddings=512 hidden_size=768 intermediate_size=3072 \
        num_attention_heads=12 num_hidden_layers=12 type_vocab_size=16 pad_token_id=0 task_type_vocab_size=3",
    body: "ernie",
    embedding_norm: "layer_norm",
    layers: "encoder.layers",
    modules: [
        "self_attn",
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "self_attn.out_proj",
        "norm1",
        "linear1",
        "linear2",
        "norm2",
    ],
    is_paddles: true,
    ..BERT
};

/// Paddle hides padding by adding this to its scores.
const HIDDEN_BY_PADDLE: f32 = -1e4;

struct Encoder {
    sizes: Sizes,
    activation: Activation,
    /// Applied before the product, which float16 then holds more easily.
    query_scale: Option<f32>,
    words: Embedding,
    /// In the order in which they are added.
    others: Vec<(Embedding, Ids)>,
    norm: Norm,
    layers: Vec<Layer>,
    head: Head,
}

enum Ids {
    Positions,
    Types,
    /// The one row that every token gets.
    Task(u32),
}

struct Layer {
    site: String,
    qkv: [Linear; 3],
    attention: Attention,
    output: Linear,
    attention_norm: Norm,
    up: Linear,
    down: Linear,
    mlp_norm: Norm,
}

pub fn build(config: Config, builder: &mut Builder, design: &Design) -> Result<Box<dyn Architecture>> {
    config.refuse_unless("is_decoder", false)?;
    config.refuse_unless("position_embedding_type", "absolute")?;
    let &Design { body, is_paddles, .. } = design;
    let (vocabulary, longest) = (config.size("vocab_size")?, config.size("max_position_embeddings")?);
    let (hidden, inner) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let heads = config.size("num_attention_heads")?;
    if !hidden.is_multiple_of(heads) {
        return Err(Error::Config(format!(
            "hidden_size={hidden} does not divide into {heads} heads; check num_attention_heads"
        )));
    }
    // PaddleNLP gives every norm the default, whatever the config says.
    let eps = config.optional_number("layer_norm_eps")?.filter(|_| !is_paddles).unwrap_or(1e-12);
    let has_types = config.0.get("type_vocab_size").as_i64() != Some(0);
    let types = has_types.then(|| config.size("type_vocab_size")).transpose()?;
    let row = |key, rows: usize| match config.0.get(key) {
        value if value.is_null() => Ok(0),
        value => {
            Ok::<_, Error>(value.as_u64().filter(|&id| id < rows as u64).ok_or(unimplemented_option(key, value))? as u32)
        }
    };

    let pad = row("pad_token_id", vocabulary)?;
    let mut table =
        |name, rows, pad| builder.embedding(&format!("{body}.embeddings.{name}_embeddings"), rows, hidden, pad);
    let words = Embedding { zeroes_padding: is_paddles, ..table("word", vocabulary, Some(pad))? };
    let mut others = vec![(table("position", longest, design.counts_after_padding.then_some(pad))?, Ids::Positions)];
    if let Some(count) = types {
        others.insert(is_paddles.into(), (table("token_type", count, None)?, Ids::Types));
    }
    if is_paddles && config.flag("use_task_id", false)? {
        let count = config.size("task_type_vocab_size")?;
        others.push((table("task_type", count, None)?, Ids::Task(row("task_id", count)?)));
    }
    let norm = builder.norm(&format!("{body}.embeddings.{}", design.embedding_norm), NormKind::Layer, hidden, eps)?;
    let scale = ((hidden / heads) as f64).powf(-0.5) as f32;
    let layer = |index: usize| {
        let site = format!("{body}.{}.{index}", design.layers);
        let [within, q, k, v, output, attention_norm, up, down, mlp_norm] =
            design.modules.map(|it| format!("{site}.{it}"));
        let mut linear = |site: String, inputs, outputs| match is_paddles {
            true => builder.conv1d(&site, inputs, outputs),
            false => builder.linear(&site, inputs, outputs, true),
        };
        let mut attention = Attention::new(within, if is_paddles { 1.0 } else { scale }, Sees::Everything);
        attention.hides_with = is_paddles.then_some(HIDDEN_BY_PADDLE);
        Ok(Layer {
            qkv: [linear(q, hidden, hidden)?, linear(k, hidden, hidden)?, linear(v, hidden, hidden)?],
            output: linear(output, hidden, hidden)?,
            up: linear(up, hidden, inner)?,
            down: linear(down, inner, hidden)?,
            attention_norm: builder.norm(&attention_norm, NormKind::Layer, hidden, eps)?,
            mlp_norm: builder.norm(&mlp_norm, NormKind::Layer, hidden, eps)?,
            attention,
            site,
        })
    };
    let layers: Vec<_> = (0..config.size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?;
    let [dense, output] = design.classifier;
    let head = match builder.settings.loss {
        Loss::Span => {
            Head::Spans([builder.conv1d("linear_start", hidden, 1)?, builder.conv1d("linear_end", hidden, 1)?].into())
        }
        _ => Head::classifier((config, builder), hidden, Pooled::First, Some(dense), (output, true))?,
    };
    builder.leave_out(|name| name.contains("pooler.dense.") || name.ends_with(".position_ids"));

    let (numbering, usable) = match design.counts_after_padding {
        true => (Numbering::AfterPadding(pad), longest.saturating_sub(pad as usize + 1)),
        false => (if is_paddles { Numbering::HidingPadding } else { Numbering::Plain }, longest),
    };
    if usable == 0 {
        return Err(unimplemented_option("pad_token_id", config.0.get("pad_token_id")));
    }
    let (positions, classes, activation) =
        (Some(usable), head.classes(), config.activation("hidden_act", Activation::Gelu)?);
    let sizes = Sizes {
        vocabulary,
        layers: layers.len(),
        hidden,
        inner,
        heads,
        context: usable,
        positions,
        types,
        classes,
        numbering,
    };
    Ok(Box::new(Encoder {
        sizes,
        activation,
        query_scale: is_paddles.then_some(scale),
        words,
        others,
        norm,
        layers,
        head,
    }))
}

impl Architecture for Encoder {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn embed(&self, pass: &mut Forward) -> Result<Vec<Var>> {
        let (tokens, site) = (pass.inputs.tokens, self.words.site.trim_end_matches(".word_embeddings"));
        let mut sum = pass.embed(&self.words, &tokens.ids)?;
        for (table, ids) in &self.others {
            let rows = match ids {
                Ids::Positions => pass.embed(table, &tokens.positions),
                Ids::Types => pass.embed(table, &tokens.types),
                Ids::Task(id) => pass.embed(table, &vec![*id; tokens.ids.len()]),
            }?;
            sum = pass.add(site, &sum, &rows)?;
        }
        Ok(vec![pass.norm(&self.norm, &sum)?])
    }

    fn layer(&self, index: usize, pass: &mut Forward, carried: Vec<Var>) -> Result<Vec<Var>> {
        let (layer, hidden) = (&self.layers[index], &carried[0]);
        let site = &layer.attention.site;
        let [queries, keys, values] = layer.qkv.each_ref().map(|linear| {
            let projected = pass.linear(linear, hidden)?;
            pass.split_heads(site, &projected, self.sizes.hidden / self.sizes.heads)
        });
        let queries = queries?;
        let queries = self.query_scale.map_or(Ok(queries.clone()), |by| pass.scale(site, &queries, by))?;
        let attended = pass.attend(&layer.attention, [&queries, &keys?, &values?], hidden.slot.precision)?;
        let attended = pass.linear(&layer.output, &attended)?;
        let sum = pass.add(&layer.site, hidden, &attended)?;
        let hidden = pass.norm(&layer.attention_norm, &sum)?;

        let widened = pass.linear(&layer.up, &hidden)?;
        let activated = pass.activate(&layer.site, self.activation, &widened)?;
        let mixed = pass.linear(&layer.down, &activated)?;
        let sum = pass.add(&layer.site, &hidden, &mixed)?;
        Ok(vec![pass.norm(&layer.mlp_norm, &sum)?])
    }

    fn head(&self, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        self.head.logits(pass, hidden)
    }
}
