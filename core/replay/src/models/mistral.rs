//! Mistral: Llama with a sliding window in every layer.

use super::config::unimplemented_option;
use super::decoder::{self, Variant};
use super::{Architecture, Builder, Config};
use crate::Result;

pub fn build(config: Config, builder: &mut Builder) -> Result<Box<dyn Architecture>> {
    // With this key, transformers loads the model as Ministral.
    if !config.0.get("layer_types").is_null() {
        return Err(unimplemented_option("layer_types", config.0.get("layer_types")));
    }
    let windows = vec![config.sliding_window()?; config.size("num_hidden_layers")?];
    decoder::build(config, builder, &Variant { windows, ..Variant::default() })
}
