//! Llama 1 to 3, and models saved as one, such as SmolLM2.

use super::decoder::{self, Variant};
use super::{Architecture, Builder, Config};
use crate::Result;

pub fn build(config: Config, builder: &mut Builder) -> Result<Box<dyn Architecture>> {
    config.refuse_unless("rope_interleaved", false)?;
    let (bias, mlp_bias) = (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
    decoder::build(config, builder, &Variant { qkv_bias: bias, output_bias: bias, mlp_bias, ..Variant::default() })
}
