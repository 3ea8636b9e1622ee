//! What decoders can differ in.

use crate::models::Config;
use crate::models::config::{entries, unimplemented_option};
use crate::ops::{NormKind, Pairing};
use crate::{Error, Result};

pub struct Design {
    /// `KEY=VALUE` for what a config may leave out. An option that only some have, such as a soft cap, is read only
    /// where it stands here.
    pub defaults: &'static str,
    /// Llama's name for a key, and this family's.
    pub spellings: &'static [(&'static str, &'static str)],
    /// `KEY=VALUE` for the options of which no other value is implemented.
    pub required: &'static str,
    pub modules: Modules,
    /// Of the queries, keys and values; of attention's output; and of the MLP.
    pub biases: [Switch; 3],
    pub norm: NormKind,
    /// Whether each query and key head is normalised.
    pub has_head_norms: bool,
    /// Whether the embedding is multiplied by the root of its width.
    pub scales_embedding: bool,
    pub pairing: Pairing,
    pub windows: Windows,
    pub experts: Option<Experts>,
    /// ChatGLM-6B keeps a deep model within float16 in two ways: each residual is the normalised input, scaled up, and
    /// queries are scaled down by the layer's number until the softmax.
    pub is_first_glm: bool,
}

#[derive(Clone, Copy)]
pub struct Modules {
    pub embedding: &'static str,
    pub layers: &'static str,
    pub attention: &'static str,
    pub qkv: Qkv,
    pub output: &'static str,
    /// Of attention and of the MLP.
    pub norms_before: [&'static str; 2],
    pub norms_after: Option<[&'static str; 2]>,
    pub up: Up,
    pub down: &'static str,
    pub norm: &'static str,
    pub head: &'static str,
}

#[derive(Clone, Copy)]
pub enum Qkv {
    Apart,
    /// All queries, then all keys, then all values.
    Fused(&'static str),
    /// Each head's three in turn.
    ByHead(&'static str),
}

/// The MLP's first layer.
#[derive(Clone, Copy)]
pub enum Up {
    /// The gate, and what it gates.
    Apart(&'static str, &'static str),
    Fused(&'static str),
    Ungated(&'static str),
}

#[derive(Clone, Copy)]
pub enum Switch {
    No,
    Yes,
    /// As this key of the config says.
    Key(&'static str),
}

/// Which layers have a sliding window. `layer_types` overrides all but the first two.
#[derive(Clone, Copy)]
pub enum Windows {
    None,
    Every,
    /// From the layer that this key gives.
    From(&'static str),
    AllButEvery(usize),
    Listed,
}

#[derive(Clone, Copy)]
pub struct Experts {
    pub normalises: Switch,
    pub keeps_float32: bool,
    /// Whether every token also goes through one shared expert, under a gate.
    pub has_shared: bool,
}

impl Switch {
    pub fn is_on(self, config: Config) -> Result<bool> {
        match self {
            Self::Key(key) => config.flag(key, false),
            _ => Ok(matches!(self, Self::Yes)),
        }
    }
}

impl Design {
    pub fn reads(&self, key: &str) -> bool {
        entries(self.defaults).any(|(known, _)| known == key)
    }

    /// A number of the config, if this design has that option.
    pub fn option(&self, config: Config, key: &str) -> Result<Option<f64>> {
        if self.reads(key) { config.optional_number(key) } else { Ok(None) }
    }

    pub fn window(&self, config: Config, layer: usize) -> Result<Option<usize>> {
        let is_off = self.reads("use_sliding_window") && !config.flag("use_sliding_window", false)?;
        let slides = match (self.windows, config.0.get("layer_types").items().get(layer)) {
            (Windows::None, _) => false,
            (Windows::Every, _) => true,
            (_, Some(kind)) => match kind.as_str() {
                Some("full_attention") => false,
                Some("sliding_attention") => true,
                _ => return Err(unimplemented_option("layer_types", kind)),
            },
            (Windows::From(key), _) => layer as u64 >= config.0.get(key).as_u64().unwrap_or(u64::MAX),
            (Windows::AllButEvery(usual), _) => {
                let own =
                    config.optional_size("sliding_window_pattern")?.filter(|_| self.reads("sliding_window_pattern"));
                !(layer + 1).is_multiple_of(own.unwrap_or(usual))
            }
            (Windows::Listed, _) if is_off => false,
            (Windows::Listed, _) => {
                return Err(Error::Config("it has use_sliding_window and no layer_types; save it again".to_owned()));
            }
        };
        if slides && !is_off { config.optional_size("sliding_window") } else { Ok(None) }
    }

    /// Whether a layer's queries and keys are rotated.
    pub fn rotates(&self, config: Config, layer: usize) -> Result<bool> {
        Ok(match config.0.get("no_rope_layers").items().get(layer) {
            _ if !self.reads("no_rope_layer_interval") => true,
            // Its name says the opposite.
            Some(rotates) => rotates.as_u64() != Some(0),
            None => !(layer + 1).is_multiple_of(config.size("no_rope_layer_interval")?),
        })
    }
}
