//! Checked reads of `config.json`.

use std::collections::BTreeMap;

use ckpt_audit_sdk::Value;

use crate::ops::Activation;
use crate::{Error, Result};

/// No real dimension comes near this, and products of two stay far inside a `usize`.
const LARGEST_SIZE: u64 = 1 << 24;

#[derive(Clone, Copy)]
pub struct Config<'a>(pub &'a Value);

impl Config<'_> {
    pub fn size(self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| missing(key))
    }

    pub fn optional_size(self, key: &str) -> Result<Option<usize>> {
        let size = |value: &Value| Some(value.as_u64().filter(|size| (1..=LARGEST_SIZE).contains(size))? as usize);
        self.read(key, &format!("a whole number from 1 to {LARGEST_SIZE}"), size)
    }

    pub fn number(self, key: &str) -> Result<f64> {
        self.optional_number(key)?.ok_or_else(|| missing(key))
    }

    pub fn optional_number(self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number, 0 or more", |value| value.as_f64().filter(|n| n.is_finite() && *n >= 0.0))
    }

    pub fn flag(self, key: &str, default: bool) -> Result<bool> {
        Ok(self.read(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn activation(self, key: &str, default: Activation) -> Result<Activation> {
        match self.0.get(key) {
            Value::Null => Ok(default),
            value => match Activation::NAMES.iter().find(|(name, _)| value.as_str() == Some(name)) {
                Some((_, activation)) => Ok(*activation),
                None => Err(unimplemented_option(key, value)),
            },
        }
    }

    /// Refuses an option that changes the maths, unless it is absent or has the value that does nothing.
    pub fn refuse_unless(self, key: &str, harmless: impl Into<Value>) -> Result<()> {
        let (value, harmless) = (self.0.get(key), harmless.into());
        let same_number = value.as_f64().is_some() && value.as_f64() == harmless.as_f64();
        if value.is_null() || *value == harmless || same_number {
            Ok(())
        } else {
            Err(unimplemented_option(key, value))
        }
    }

    /// Refuses the options with which any model is something else.
    pub fn refuse_other_models(self) -> Result<()> {
        if let Some(method) = self.0.get("quantization_config").get("quant_method").as_str()
            && method != "bitsandbytes"
        {
            return Err(Error::Config(format!(
                "replay does not implement quant_method={method}, only bitsandbytes; replay the model it was quantized from"
            )));
        }
        self.refuse_unless("is_causal", true)?;
        self.refuse_unless("add_cross_attention", false)?;
        self.refuse_unless("per_layer_config", Value::Map(Vec::new()))?;
        self.refuse_unless("pruned_heads", Value::Map(Vec::new()))
    }

    fn read<T>(self, key: &str, wanted: &str, parse: impl FnOnce(&Value) -> Option<T>) -> Result<Option<T>> {
        let value = self.0.get(key);
        match parse(value) {
            None if !value.is_null() => Err(Error::Config(format!("{key} is {value}; make it {wanted}"))),
            parsed => Ok(parsed),
        }
    }
}

/// The entries of a text such as `eps=1e-5 tied=true`.
pub fn entries(text: &str) -> impl Iterator<Item = (&str, Value)> {
    text.split_whitespace().filter_map(|entry| entry.split_once('=')).map(|(key, word)| {
        let typed = word.parse().map(Value::Int).or(word.parse().map(Value::Float)).or(word.parse().map(Value::Bool));
        (key, typed.unwrap_or_else(|_| if word == "none" { Value::Null } else { word.into() }))
    })
}

/// A config with `defaults` for the keys that it lacks, and with each second of `spellings` under the first.
pub fn completed(saved: &Value, defaults: &str, spellings: &[(&str, &str)]) -> Value {
    let respelled = spellings.iter().map(|&(key, own)| (key, saved.get(own).clone())).filter(|it| !it.1.is_null());
    let own = saved.entries().iter().map(|(key, value)| (key.as_str(), value.clone()));
    Value::map(entries(defaults).chain(own).chain(respelled).collect::<BTreeMap<_, _>>())
}

fn missing(key: &str) -> Error {
    Error::Config(format!("it has no {key}; use the config.json that came with the model"))
}

pub fn unimplemented_option(key: &str, value: &Value) -> Error {
    Error::Config(format!(
        "replay does not implement {key}={value}, which changes what the model computes; \
         `audit` without `replay` still checks the files"
    ))
}
