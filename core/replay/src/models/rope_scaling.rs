//! RoPE's frequencies under each scaling scheme, from either spelling of `config.json`.

use std::f64::consts::TAU;

use ckpt_audit_sdk::Value;

use super::config::{Config, unimplemented_option};
use super::decoder::Design;
use crate::ops::{Frequencies, Pairing};
use crate::{Error, Result};

pub struct Rope {
    size: usize,
    base: f64,
    scheme: Scheme,
}

enum Scheme {
    /// A factor on each frequency, whatever the length.
    Fixed { factors: Vec<f64>, amplitude: f64 },
    /// The base grows once a sequence is longer than `trained`.
    Dynamic { factor: f64, trained: usize },
    /// One set of factors up to `trained`, and another beyond.
    Long { short: Vec<f64>, long: Vec<f64>, trained: usize, amplitude: f64 },
}

impl Rope {
    /// For heads of `size` values. The second is for layers with a window, where those have their own.
    pub fn of_decoder(config: Config, design: &Design, size: usize) -> Result<(Self, Option<Self>)> {
        // transformers 4 keeps the base at the top, and the rest under `rope_scaling`.
        let key = if config.0.get("rope_scaling").is_null() { "rope_parameters" } else { "rope_scaling" };
        let (mut own, mut local) = (config.0.get(key), None);
        let local_base = design.option(config, "rope_local_base_freq")?;
        if local_base.is_some() {
            local = Some(Config(own.get("sliding_attention")));
            own = if own.has("full_attention") { own.get("full_attention") } else { own };
        }
        if let Some((name, nested)) = own.entries().iter().find(|(_, value)| matches!(value, Value::Map(_))) {
            return Err(unimplemented_option(&format!("{key}.{name}"), nested));
        }
        let (own, key) = (Config(own), "partial_rotary_factor");
        if !design.reads(key) {
            config.refuse_unless(key, 1.0)?;
            own.refuse_unless(key, 1.0)?;
        }
        let share = own.optional_number(key)?.or(config.optional_number(key)?).unwrap_or(1.0);
        let turned = (size as f64 * share) as usize;
        let fits =
            if design.pairing == Pairing::TwoPositions { 2 * turned == size } else { (2..=size).contains(&turned) };
        if !fits || !size.is_multiple_of(2) || !turned.is_multiple_of(2) {
            return Err(Error::Config(format!(
                "RoPE would turn {turned} of a head's {size} values, and needs pairs; check head_dim"
            )));
        }

        let ratio = design.option(config, "rope_ratio")?.unwrap_or(1.0);
        // ChatGLM 2 divides the positions by it, and only its name tells it from the later ones.
        if ratio != 1.0 && config.0.get("_name_or_path").to_string().to_lowercase().contains("chatglm2") {
            return Err(unimplemented_option("rope_ratio", config.0.get("rope_ratio")));
        }
        let base = config.optional_number("rope_theta")?.unwrap_or(1e4) * ratio;
        let local = local.zip(local_base).map(|(own, base)| Self::new(config, own, turned, base));
        Ok((Self::new(config, own, turned, base)?, local.transpose()?))
    }

    fn new(config: Config, own: Config, size: usize, base: f64) -> Result<Self> {
        let base = own.optional_number("rope_theta")?.unwrap_or(base);
        let longest = || config.size("max_position_embeddings");
        let trained = || {
            let key = "original_max_position_embeddings";
            config.optional_size(key)?.or(own.optional_size(key)?).map_or_else(longest, Ok)
        };
        let stretch = || match own.optional_number("factor")? {
            Some(factor) => Ok::<_, Error>(factor),
            None => Ok(longest()? as f64 / trained()? as f64),
        };
        let uniform = |factor| Scheme::Fixed { factors: vec![factor; size / 2], amplitude: 1.0 };
        let kind = own.0.get(if own.0.has("rope_type") { "rope_type" } else { "type" });
        let scheme = match kind.to_string().as_str() {
            "none" | "default" => uniform(1.0),
            "linear" => uniform(own.number("factor")?.recip()),
            "dynamic" => Scheme::Dynamic { factor: own.number("factor")?, trained: longest()? },
            "llama3" => llama3(own, size, base, trained()? as f64)?,
            // Phi-3's first configs have other names for it.
            "longrope" | "su" | "yarn" if own.0.has("short_factor") => long_rope(own, size, trained()?, stretch()?)?,
            "yarn" => yarn(own, size, base, trained()? as f64, stretch()?)?,
            _ => return Err(unimplemented_option("rope_type", kind)),
        };
        Ok(Self { size, base, scheme })
    }

    pub fn frequencies(&self, length: usize) -> Frequencies {
        let size = self.size as f64;
        let (base, factors, amplitude) = match &self.scheme {
            Scheme::Fixed { factors, amplitude } => (self.base, Some(factors), *amplitude),
            &Scheme::Dynamic { factor, trained } => {
                let growth = factor * length.max(trained) as f64 / trained as f64 - (factor - 1.0);
                (self.base * growth.powf(size / (size - 2.0)), None, 1.0)
            }
            Scheme::Long { short, long, trained, amplitude } => {
                (self.base, Some(if length > *trained { long } else { short }), *amplitude)
            }
        };
        let radians = |pair| plain(base, self.size, pair) * factors.map_or(1.0, |factors| factors[pair]);
        Frequencies {
            radians: (0..self.size / 2).map(|pair| radians(pair) as f32).collect(),
            amplitude: amplitude as f32,
        }
    }
}

fn plain(base: f64, size: usize, pair: usize) -> f64 {
    base.powf(-2.0 * pair as f64 / size as f64)
}

/// Slow pairs are stretched by `factor`, fast ones are kept, and those between are blended.
fn blend(factor: f64, kept: f64) -> f64 {
    let kept = kept.clamp(0.0, 1.0);
    (1.0 - kept) / factor + kept
}

fn llama3(own: Config, size: usize, base: f64, trained: f64) -> Result<Scheme> {
    let (factor, low, high) = (own.number("factor")?, own.number("low_freq_factor")?, own.number("high_freq_factor")?);
    let turns = |pair| trained * plain(base, size, pair) / TAU;
    let factors = (0..size / 2).map(|pair| blend(factor, (turns(pair) - low) / (high - low))).collect();
    Ok(Scheme::Fixed { factors, amplitude: 1.0 })
}

fn yarn(own: Config, size: usize, base: f64, trained: f64, factor: f64) -> Result<Scheme> {
    let given = |key| Ok::<_, Error>(own.optional_number(key)?.filter(|&number| number != 0.0));
    let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
    let implied = given("mscale")?.zip(given("mscale_all_dim")?).map_or(gain(1.0), |(one, all)| gain(one) / gain(all));

    let pair_with = |turns: f64| size as f64 * (trained / (turns * TAU)).ln() / (2.0 * base.ln());
    let (low, high) = (pair_with(given("beta_fast")?.unwrap_or(32.0)), pair_with(given("beta_slow")?.unwrap_or(1.0)));
    let (low, high) = if own.flag("truncate", true)? { (low.floor(), high.ceil()) } else { (low, high) };
    let (low, high) = (low.max(0.0), high.min(size as f64 - 1.0));
    let span = if low == high { 0.001 } else { high - low };
    let factors = (0..size / 2).map(|pair| blend(factor, 1.0 - (pair as f64 - low) / span)).collect();
    Ok(Scheme::Fixed { factors, amplitude: own.optional_number("attention_factor")?.unwrap_or(implied) })
}

fn long_rope(own: Config, size: usize, trained: usize, factor: f64) -> Result<Scheme> {
    let factors = |key: &str| {
        let factors: Option<Vec<_>> = own.0.get(key).items().iter().map(|it| it.as_f64().map(f64::recip)).collect();
        factors
            .filter(|factors| factors.len() == size / 2)
            .ok_or_else(|| Error::Config(format!("{key} does not fit the heads; make it {} numbers", size / 2)))
    };
    let implied = (1.0 + factor.max(1.0).ln() / (trained as f64).ln()).sqrt();
    let amplitude = own.optional_number("attention_factor")?.unwrap_or(implied);
    Ok(Scheme::Long { short: factors("short_factor")?, long: factors("long_factor")?, trained, amplitude })
}
