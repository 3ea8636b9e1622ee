//! Qwen2, which biases its queries, keys and values, and Qwen3, which normalises its heads.

use super::config::unimplemented_option;
use super::decoder::{self, Variant};
use super::{Architecture, Builder, Config};
use crate::Result;

pub fn build_qwen2(config: Config, builder: &mut Builder) -> Result<Box<dyn Architecture>> {
    config.refuse_unless("use_mrope", false)?;
    decoder::build(config, builder, &Variant { qkv_bias: true, windows: windows(config)?, ..Variant::default() })
}

pub fn build_qwen3(config: Config, builder: &mut Builder) -> Result<Box<dyn Architecture>> {
    let bias = config.flag("attention_bias", false)?;
    let variant = Variant {
        qkv_bias: bias,
        output_bias: bias,
        head_norms: true,
        head_size: Some(128),
        windows: windows(config)?,
        ..Variant::default()
    };
    decoder::build(config, builder, &variant)
}

fn windows(config: Config) -> Result<Vec<Option<usize>>> {
    let window = if config.flag("use_sliding_window", false)? { config.sliding_window()? } else { None };
    let kinds = config.0.get("layer_types").items();
    if kinds.is_empty() {
        let first = config.0.get("max_window_layers").as_u64().unwrap_or(28) as usize;
        return Ok((0..config.size("num_hidden_layers")?).map(|layer| window.filter(|_| layer >= first)).collect());
    }
    let windows = kinds.iter().map(|kind| match kind.as_str() {
        Some("full_attention") => Ok(None),
        Some("sliding_attention") => Ok(window),
        _ => Err(unimplemented_option("layer_types", kind)),
    });
    windows.collect()
}
