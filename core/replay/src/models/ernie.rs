//! UIE as PaddleNLP has it: ERNIE, an encoder like BERT, under two heads that mark where answers start and end.

use super::config::unimplemented_option;
use super::{Architecture, Builder, Config, Sizes};
use crate::ops::{Activation, Attention, Embedding, Linear, Norm, Sees};
use crate::tape::{Forward, Var};
use crate::{Error, Result};

/// PaddleNLP gives every norm this, whatever the config's `layer_norm_eps` says.
const EPS: f64 = 1e-12;

struct Uie {
    sizes: Sizes,
    head_size: usize,
    activation: Activation,
    words: Embedding,
    positions: Embedding,
    types: Option<Embedding>,
    /// With the one row that every token gets.
    task: Option<(Embedding, u32)>,
    norm: Norm,
    layers: Vec<Layer>,
    heads: [Linear; 2],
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

pub fn build(config: Config, builder: &mut Builder) -> Result<Box<dyn Architecture>> {
    // PaddleNLP saves configs without the values that are its defaults.
    let size = |key, default| Ok::<_, Error>(config.optional_size(key)?.unwrap_or(default));
    let (vocabulary, longest) = (size("vocab_size", 30522)?, size("max_position_embeddings", 512)?);
    let (hidden, inner) = (size("hidden_size", 768)?, size("intermediate_size", 3072)?);
    let heads = size("num_attention_heads", 12)?;
    if !hidden.is_multiple_of(heads) {
        return Err(Error::Config(format!(
            "hidden_size={hidden} does not divide into {heads} heads; check num_attention_heads"
        )));
    }
    let activation = config.activation("hidden_act", Activation::Gelu)?;
    let has_types = config.0.get("type_vocab_size").as_i64() != Some(0);
    let type_count = has_types.then(|| size("type_vocab_size", 16)).transpose()?;
    let task_count = config.flag("use_task_id", false)?.then(|| size("task_type_vocab_size", 3)).transpose()?;
    let row = |key, rows: usize| match config.0.get(key) {
        value if value.is_null() => Ok(0),
        value => {
            Ok::<_, Error>(value.as_u64().filter(|&id| id < rows as u64).ok_or(unimplemented_option(key, value))? as u32)
        }
    };

    let mut table = |name, rows| builder.embedding(&format!("ernie.embeddings.{name}_embeddings"), rows, hidden, None);
    let padding = Some(row("pad_token_id", vocabulary)?);
    let words = Embedding { padding, zeroes_padding: true, ..table("word", vocabulary)? };
    let positions = table("position", longest)?;
    let types = type_count.map(|count| table("token_type", count)).transpose()?;
    let task =
        task_count.map(|count| Ok::<_, Error>((table("task_type", count)?, row("task_id", count)?))).transpose()?;
    let norm = builder.layer_norm("ernie.embeddings.layer_norm", hidden, EPS)?;
    let layer = |index: usize| {
        let site = format!("ernie.encoder.layers.{index}");
        let at = |name: &str| format!("{site}.{name}");
        let mut project = |name| builder.conv1d(&at(&format!("self_attn.{name}_proj")), hidden, hidden);
        Ok(Layer {
            qkv: [project("q")?, project("k")?, project("v")?],
            output: project("out")?,
            attention: Attention { site: at("self_attn"), scale: 1.0, sees: Sees::Everything, upcasts: false },
            up: builder.conv1d(&at("linear1"), hidden, inner)?,
            down: builder.conv1d(&at("linear2"), inner, hidden)?,
            attention_norm: builder.layer_norm(&at("norm1"), hidden, EPS)?,
            mlp_norm: builder.layer_norm(&at("norm2"), hidden, EPS)?,
            site,
        })
    };
    let layers: Vec<_> = (0..size("num_hidden_layers", 12)?).map(layer).collect::<Result<_>>()?;
    builder.leave_out("ernie.pooler.dense")?;
    let head_size = hidden / heads;
    let heads = [builder.conv1d("linear_start", hidden, 1)?, builder.conv1d("linear_end", hidden, 1)?];
    let sizes = Sizes {
        vocabulary,
        layers: layers.len(),
        hidden,
        inner,
        heads: hidden / head_size,
        positions: Some(longest),
        context: longest,
        types: type_count,
    };
    Ok(Box::new(Uie { sizes, head_size, activation, words, positions, types, task, norm, layers, heads }))
}

impl Architecture for Uie {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn embed(&self, pass: &mut Forward) -> Result<Var> {
        let tokens = pass.inputs.tokens;
        let task = self.task.as_ref().map(|(table, id)| (table, vec![*id; tokens.ids.len()]));
        let others = [
            Some((&self.positions, &tokens.positions)),
            self.types.as_ref().map(|table| (table, &tokens.types)),
            task.as_ref().map(|(table, ids)| (*table, ids)),
        ];
        let mut sum = pass.embed(&self.words, &tokens.ids)?;
        for (table, ids) in others.into_iter().flatten() {
            let rows = pass.embed(table, ids)?;
            sum = pass.add("ernie.embeddings", &sum, &rows)?;
        }
        pass.norm(&self.norm, &sum)
    }

    fn layer(&self, index: usize, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let layer = &self.layers[index];
        let site = &layer.attention.site;
        let [queries, keys, values] = layer.qkv.each_ref().map(|linear| {
            let projected = pass.linear(linear, hidden)?;
            pass.split_heads(site, &projected, self.head_size)
        });
        // Paddle scales the queries and not the scores, which float16 then holds more easily.
        let queries = pass.scale(site, &queries?, (self.head_size as f64).powf(-0.5) as f32)?;
        let attended = pass.attend(&layer.attention, [&queries, &keys?, &values?], hidden.slot.precision)?;
        let attended = pass.linear(&layer.output, &attended)?;
        let sum = pass.add(&layer.site, hidden, &attended)?;
        let hidden = pass.norm(&layer.attention_norm, &sum)?;

        let widened = pass.linear(&layer.up, &hidden)?;
        let activated = pass.activate(&layer.site, self.activation, &widened)?;
        let mixed = pass.linear(&layer.down, &activated)?;
        let sum = pass.add(&layer.site, &hidden, &mixed)?;
        pass.norm(&layer.mlp_norm, &sum)
    }

    fn head(&self, pass: &mut Forward, hidden: &Var) -> Result<Var> {
        let [starts, ends] = self.heads.each_ref().map(|head| pass.linear(head, hidden));
        pass.side_by_side("linear_end", &starts?, &ends?)
    }
}
