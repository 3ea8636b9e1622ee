//! A recipe in the making, and the steps that frameworks share.

use ckpt_audit_sdk::{Setting, Source, Value};

use super::{Facts, Framework};
use crate::KEYS;
use crate::layer::{Layer, setting};

/// Of two defaults for one key the first counts, so a framework gives its own before those that it builds on.
pub(super) struct Draft {
    pub layer: Layer,
    pub has_adapter: bool,
    /// The cause of the framework's defaults.
    pub by_default: Setting,
}

impl Draft {
    /// The recipe's settings. One that is `Null` was turned off on purpose.
    pub fn finish(layer: Layer, is_training: bool, has_adapter: bool) -> Vec<Setting> {
        let facts = Framework::of(&layer).map(Framework::facts);
        let assumed = setting("", true, Source::Default, "", "");
        let by_default = facts.map_or(assumed.clone(), |facts| setting("", true, Source::Framework, facts.name, ""));
        let mut draft = Self { layer, has_adapter, by_default };
        draft.read_switches();
        (facts.unwrap_or(&Facts::NONE).resolve)(&mut draft);
        if let Some(facts) = facts {
            draft.default("framework", facts.name);
        }
        let mut layer = draft.layer;
        if let Some(cause) = layer.get("@beta2").or(layer.get("@beta1")).cloned() {
            let betas =
                [("@beta1", 0.9), ("@beta2", 0.999)].map(|(key, default)| layer.value(key).as_f64().unwrap_or(default));
            layer.imply(&cause, "betas", betas.to_vec());
        }
        if let Some(cause) = layer.switch("@compensated")
            && is_adam(&layer)
            && layer.get("optimizer").is_some_and(|optimizer| optimizer.source < Source::CommandLine)
        {
            layer.set(setting("optimizer", "adamw-compensated", cause.source, &cause.place, &cause.spelling));
        }
        if is_training {
            layer.imply(&assumed, "optimizer", "adamw");
            if is_adam(&layer) {
                layer.imply(&assumed, "eps", 1e-8);
            }
        }
        KEYS.iter().filter_map(|key| layer.settings.remove(*key)).filter(|setting| !is_idle(setting)).collect()
    }

    /// The switches that mean the same to everyone.
    fn read_switches(&mut self) {
        let layer = &mut self.layer;
        if let Some(cause) = layer.switch("@vanilla_loss").or(layer.switch("@paired_kto")) {
            layer.overrule(&cause, "loss", "kto-pair");
            layer.imply(&cause, "order", "balanced");
        }
        if let Some(cause) = layer.switch("@classifies").filter(|_| layer.get("loss").is_none()) {
            layer.imply(&cause, "loss", "classification");
        }
        // A trainer of preferences has the Trainer's own smoothing among its arguments, and does not use it.
        if ["dpo", "ipo", "cpo", "simpo", "orpo", "kto", "kto-pair"].contains(&layer.value("loss").to_string().as_str())
        {
            layer.settings.retain(|key, setting| key != "label_smoothing" || setting.source == Source::CommandLine);
        }
        if let Some(cause) = layer.get("@pair_smoothing").cloned() {
            layer.overrule(&cause, "label_smoothing", cause.value.clone());
        }
        if layer.switch("@fp4").is_some()
            && let Some(quantize) = layer.settings.get_mut("quantize")
            && quantize.value.as_str() == Some("nf4")
            && quantize.source == Source::Config
        {
            quantize.value = "fp4".into();
        }
    }

    pub fn default(&mut self, key: &str, value: impl Into<Value>) {
        self.layer.imply(&self.by_default, key, value);
    }

    /// The dtype that a starting model is loaded as. A save from the run shows the real one instead.
    pub fn load_as(&mut self, dtype: &str) {
        if !self.is_on("@is_a_save") {
            self.default("dtype", dtype);
        }
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.layer.switch(key).is_some()
    }

    pub fn word(&self, key: &str) -> &str {
        self.layer.value(key).as_str().unwrap_or_default()
    }

    pub fn loss(&self) -> String {
        self.layer.value("loss").as_str().unwrap_or("causal-lm").to_owned()
    }

    /// The dtype of the loaded model, if it is known.
    pub fn model_dtype(&self) -> Option<String> {
        ["dtype", "@stored_dtype"].into_iter().find_map(|key| self.layer.value(key).as_str()).map(str::to_owned)
    }

    /// Which of `fp16` and `bf16` is on. Of both, the stronger source counts, and then `fp16`.
    pub fn half_switch(&self) -> Option<(Setting, &'static str)> {
        let on = [("@bf16", "bfloat16"), ("@fp16", "float16")].into_iter();
        on.filter_map(|(key, dtype)| Some((self.layer.switch(key)?, dtype))).max_by_key(|(switch, _)| switch.source)
    }

    /// `fp16` and `bf16` as autocast or, under DeepSpeed, as it takes them.
    pub fn mix_precision(&mut self) {
        if self.is_on("@deepspeed") {
            return super::deepspeed::cast_the_model(self);
        }
        let Some((cause, dtype)) = self.half_switch() else { return };
        self.layer.imply(&cause, "autocast", dtype);
        self.scale_loss(&cause, dtype);
        // accelerate's FSDP casts half parameters up to float32 under mixed precision.
        if self.is_on("@fsdp") {
            self.layer.imply(&cause, "master_weights", true);
        }
    }

    /// `fp16` and `bf16` as half weights with master copies, whatever the model was loaded as.
    pub fn keep_masters(&mut self) {
        let Some((cause, dtype)) = self.half_switch() else { return };
        self.layer.overrule(&cause, "dtype", dtype);
        self.layer.imply(&cause, "master_weights", true);
        self.scale_loss(&cause, dtype);
    }

    pub fn scale_loss(&mut self, cause: &Setting, dtype: &str) {
        if dtype == "float16" {
            let fixed = self.layer.value("@fp16_scale").as_f64().filter(|scale| *scale > 0.0);
            self.layer.imply(cause, "loss_scale", fixed.map_or("dynamic".into(), Value::from));
        }
    }

    /// Casts whatever trains, unless it has master copies.
    pub fn train_in(&mut self, dtype: &str) {
        if !self.is_on("master_weights") {
            self.default("trainable_dtype", dtype);
        }
    }

    /// What most training loops do.
    pub fn shuffle_and_clip(&mut self) {
        self.default("order", "shuffled");
        self.default("max_grad_norm", 1.0);
    }
}

/// Whether it is an option that every save of some trainer has, at the value that does nothing.
fn is_idle(setting: &Setting) -> bool {
    let word = setting.value.to_string();
    match setting.key.as_str() {
        "amsgrad" | "nesterov" | "lora_dora" => word == "false" && setting.source < Source::CommandLine,
        "label_smoothing" => setting.value.as_f64() == Some(0.0),
        "loss_type" => ["nll", "chunked_nll", "cross_entropy", "sigmoid", "kto", "kto_pair"].contains(&word.as_str()),
        _ => false,
    }
}

fn is_adam(layer: &Layer) -> bool {
    layer.value("optimizer").as_str().is_some_and(|name| name.starts_with("adam"))
}
