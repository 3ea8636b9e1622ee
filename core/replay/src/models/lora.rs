//! The settings of a LoRA adapter, saved or only planned.

use ckpt_audit_sdk::Value;
use regex_lite::Regex;

use crate::settings::Settings;
use crate::{Error, Result};

/// peft's default for both the rank and alpha.
const DEFAULT: usize = 8;
/// peft's default targets for the known architectures.
const DEFAULT_TARGETS: [&str; 3] = ["q_proj", "v_proj", "c_attn"];
/// Options of `adapter_config.json` that make it something other than plain LoRA.
const VARIANTS: [&str; 9] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
];

pub struct LoraSettings<'a> {
    config: &'a Value,
    settings: &'a Settings,
    alpha_patterns: Vec<(Regex, f64)>,
}

impl<'a> LoraSettings<'a> {
    pub fn new(config: &'a Value, settings: &'a Settings) -> Result<Self> {
        let is_set = |value: &Value| match value {
            Value::List(items) => !items.is_empty(),
            _ => !value.is_null() && *value != Value::Bool(false),
        };
        let other_type = config.get("peft_type").as_str().is_some_and(|kind| kind != "LORA").then_some("peft_type");
        if let Some(key) = other_type.or(VARIANTS.into_iter().find(|key| is_set(config.get(key)))) {
            return Err(Error::Adapter(format!(
                "replay does not implement {key}={}; merge the adapter into its base and replay that",
                config.get(key)
            )));
        }
        let pattern = |(key, alpha): &(String, Value)| {
            Regex::new(&format!(r"^(.*\.)?({key})$")).ok().zip(alpha.as_f64()).ok_or_else(|| {
                Error::Adapter(format!("alpha_pattern has {key}: {alpha}; make it a regular expression and a number"))
            })
        };
        let alpha_patterns = config.get("alpha_pattern").entries().iter().map(pattern).collect::<Result<_>>()?;
        Ok(Self { config, settings, alpha_patterns })
    }

    /// Whether the recipe asks for a new adapter.
    pub fn is_planned(&self) -> bool {
        self.settings.lora_r.is_some() || !self.settings.lora_targets.is_empty()
    }

    /// The rank of the new adapter on this module, if it gets one.
    pub fn planned_rank(&self, site: &str) -> Option<usize> {
        let targeted = match self.settings.lora_targets.as_slice() {
            [] => DEFAULT_TARGETS.iter().any(|target| is_named(site, target)),
            [all] if ["all-linear", "all"].contains(&all.as_str()) => site != "lm_head",
            targets => targets.iter().any(|target| is_named(site, target) || is_matched(site, target)),
        };
        (self.is_planned() && targeted && !self.saves(&format!("{site}.")))
            .then(|| self.settings.lora_r.unwrap_or(DEFAULT))
    }

    pub fn has_config(&self) -> bool {
        !self.config.is_null()
    }

    pub fn alpha(&self) -> Option<f64> {
        self.settings.lora_alpha.or(self.config.get("lora_alpha").as_f64())
    }

    pub fn scale(&self, site: &str, rank: usize) -> f32 {
        let by_pattern = self.alpha_patterns.iter().find(|(pattern, _)| pattern.is_match(site));
        let alpha = by_pattern.map(|(_, alpha)| *alpha).or(self.alpha()).unwrap_or(DEFAULT as f64);
        let stabilised = self.config.get("use_rslora").as_bool() == Some(true);
        (alpha / if stabilised { (rank as f64).sqrt() } else { rank as f64 }) as f32
    }

    /// Whether a whole parameter saved beside the adapter trains. peft also saves resized embeddings, which do not.
    pub fn trains_whole(&self, name: &str) -> bool {
        let biases = self.config.get("bias").as_str().is_some_and(|which| which != "none");
        !self.has_config() || self.saves(name) || (biases && name.ends_with(".bias"))
    }

    /// Whether a parameter is in one of the `modules_to_save`, of which peft trains a copy.
    pub fn saves(&self, name: &str) -> bool {
        let listed = self.config.get("modules_to_save").items().iter().filter_map(Value::as_str);
        let planned = self.settings.modules_to_save.iter().map(String::as_str).filter(|_| self.is_planned());
        listed.chain(planned).any(|module| name.contains(&format!("{module}.")))
    }

    /// Whether a copy of the embedding stays tied to the head.
    pub fn keeps_ties(&self) -> bool {
        self.config.get("ensure_weight_tying").as_bool() == Some(true)
    }
}

pub fn is_named(site: &str, target: &str) -> bool {
    site.strip_suffix(target).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

/// peft also takes the targets as one regular expression.
fn is_matched(site: &str, target: &str) -> bool {
    target.contains(['*', '(', '[', '\\'])
        && Regex::new(&format!("^({target})$")).is_ok_and(|regex| regex.is_match(site))
}
