//! Recognises a training framework, and applies what its switches mean and what it does by default.

use std::collections::BTreeSet;

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_sdk::{Recipe, Setting, Source, Value};

use crate::KEYS;
use crate::layer::{Layer, setting};

/// A framework that is built on another comes after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Framework {
    DeepSpeed,
    Transformers,
    Trl,
    Axolotl,
    LlamaFactory,
    OpenRlhf,
    PaddleNlp,
    VideoChat2,
}

use Framework::*;

pub(crate) const NAMES: &[&str] =
    &["deepspeed", "transformers", "trl", "axolotl", "llama-factory", "openrlhf", "paddlenlp", "videochat2"];

/// Keys that only this framework has, and parts of the names of its programs and classes.
const SIGNS: [(Framework, &[&str], &[&str]); 8] = [
    (DeepSpeed, &["zero_optimization.stage", "train_micro_batch_size_per_gpu", "fp16.enabled", "bf16.enabled"], &[]),
    (
        Transformers,
        &["per_device_train_batch_size", "optim", "lr_scheduler_type", "num_train_epochs", "do_train"],
        &["trainingarguments"],
    ),
    (
        Trl,
        &["use_peft", "assistant_only_loss", "completion_only_loss", "dataset_text_field"],
        &["trl", "sftconfig", "dpoconfig", "ktoconfig"],
    ),
    (Axolotl, &["sequence_len", "sample_packing", "train_on_inputs", "lora_target_linear"], &["axolotl"]),
    (LlamaFactory, &["finetuning_type", "cutoff_len", "pure_bf16", "lora_target"], &["llamafactory"]),
    (OpenRlhf, &["micro_train_batch_size", "vanilla_loss", "adam_offload"], &["openrlhf"]),
    (
        PaddleNlp,
        &["scale_loss", "amp_master_grad", "amp_custom_black_list", "export_model_dir", "dynamic_max_length"],
        &["paddle"],
    ),
    (
        VideoChat2,
        &[
            "model.llama_model_path",
            "model.mistral_model_path",
            "model.videochat2_model_path",
            "model.vit_blip_model_path",
        ],
        &["videochat2"],
    ),
];

impl Framework {
    /// `keys` are `key` or `section.key`; `programs` are lower-case commands, scripts and class names.
    pub fn recognise(keys: &[String], programs: &[String]) -> BTreeSet<Self> {
        let has = |wanted: &str| keys.iter().any(|key| key == wanted || key.ends_with(&format!(".{wanted}")));
        let runs = |wanted: &str| {
            programs.iter().any(|program| {
                program.split(['/', '.', '-', '_']).any(|word| word == wanted)
                    || wanted.len() > 3 && program.contains(wanted)
            })
        };
        let mut found: BTreeSet<_> = (SIGNS.iter())
            .filter(|(_, keys, programs)| {
                keys.iter().any(|key| has(key)) || programs.iter().any(|program| runs(program))
            })
            .map(|(framework, ..)| *framework)
            .collect();
        found.extend((has("optimizer.opt") && has("model.use_lora")).then_some(VideoChat2));
        found
    }

    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        SIGNS.iter().map(|(framework, ..)| *framework).find(|framework| framework.name() == name)
    }

    pub fn uses_trainer(self) -> bool {
        matches!(self, Transformers | Trl | Axolotl | LlamaFactory)
    }

    fn defaults(self) -> Vec<(&'static str, Value)> {
        let mut defaults: Vec<(_, Value)> = match self {
            Trl => vec![
                ("lr", 2e-5.into()),
                ("max_length", 1024.into()),
                ("drop_empty", true.into()),
                ("supervise", "all".into()),
            ],
            Axolotl => vec![("batch_size", 1.into()), ("drop_empty", true.into())],
            LlamaFactory => vec![("max_length", 2048.into())],
            OpenRlhf => vec![
                ("optimizer", "adamw".into()),
                ("fused", true.into()),
                ("betas", vec![0.9, 0.95].into()),
                ("attention", "eager".into()),
            ],
            PaddleNlp => vec![("optimizer", "adamw".into()), ("lr", 5e-5.into()), ("batch_size", 8.into())],
            // The language model always runs under float16 autocast; `fp16` only turns on the scaler.
            VideoChat2 => {
                vec![
                    ("autocast", "float16".into()),
                    ("loss_scale", "none".into()),
                    ("attention", "eager".into()),
                    ("order", "shuffled".into()),
                ]
            }
            DeepSpeed | Transformers => Vec::new(),
        };
        if self.uses_trainer() {
            defaults.extend([
                ("optimizer", "adamw".into()),
                ("lr", 5e-5.into()),
                ("batch_size", 8.into()),
                ("loss_reduction", "step".into()),
            ]);
        }
        if self.uses_trainer() || matches!(self, OpenRlhf | PaddleNlp) {
            defaults.extend([
                ("max_grad_norm", 1.0.into()),
                ("weight_decay", 0.0.into()),
                ("order", "shuffled".into()),
            ]);
        }
        defaults
    }
}

/// TRL loads a model that it is given by name as float32. A save from its run shows the real dtype instead.
pub(crate) fn assume_loading(saved: &mut Layer, given: &Layer) {
    if chosen(given) == Some(Trl) && saved.frameworks.is_empty() {
        saved.imply(&setting("", true, Source::Framework, Trl.name(), ""), "dtype", "float32");
    }
}

/// Only PaddleNLP trains a model that has its config beside Paddle's weights, and UIE has only one loss.
pub(crate) fn recognise_model(saved: &mut Layer, files: &[&Checkpoint]) {
    let Some(config) = files.iter().rfind(|file| file.name() == "config.json" && file.metadata.has("model_type"))
    else {
        return;
    };
    if files.iter().any(|file| file.name().ends_with(".pdparams")) {
        saved.frameworks.insert(PaddleNlp);
    }
    if config.metadata.get("architectures").items().iter().any(|class| matches!(class.as_str(), Some("UIE" | "UIEM"))) {
        saved.set(setting("loss", "span", Source::Checkpoint, &config.name(), "architectures"));
    }
}

fn chosen(layer: &Layer) -> Option<Framework> {
    layer.value("framework").as_str().and_then(Framework::named).or(layer.frameworks.last().copied())
}

/// Turns layered settings into a recipe.
pub(crate) fn resolve(mut layer: Layer, is_training: bool, has_adapter: bool) -> Recipe {
    let framework = chosen(&layer);
    let by_framework = setting("", true, Source::Framework, framework.map_or("", Framework::name), "");
    let by_default = setting("", true, Source::Default, "", "");

    if framework == Some(Trl) && layer.switch("@fp16").is_none() {
        layer.imply(&by_framework, "@bf16", true);
    }
    resolve_precision(&mut layer, framework);
    resolve_lora(&mut layer, framework, has_adapter, &by_framework);
    if let Some(cause) = layer.switch("@vanilla_loss").or(layer.switch("@paired_kto")) {
        layer.settings.retain(|key, known| key != "loss" || known.source > cause.source);
        layer.imply(&cause, "loss", "kto-pair");
        layer.imply(&cause, "order", "balanced");
    }
    if let Some(cause) = layer.get("@beta2").or(layer.get("@beta1")).cloned() {
        let betas =
            [("@beta1", 0.9), ("@beta2", 0.999)].map(|(key, default)| layer.value(key).as_f64().unwrap_or(default));
        layer.imply(&cause, "betas", betas.to_vec());
    }
    if layer.switch("@fp4").is_some()
        && let Some(quantize) = layer.settings.get_mut("quantize")
        && quantize.value.as_str() == Some("nf4")
        && quantize.source == Source::Config
    {
        quantize.value = "fp4".into();
    }
    if let Some(framework) = framework {
        layer.imply(&by_framework, "framework", framework.name());
        // UIE's script sets the trainer's optimizer aside for a bare AdamW, which decays and does not clip.
        if framework == PaddleNlp && layer.value("loss").as_str() == Some("span") {
            layer.imply(&by_framework, "weight_decay", 0.01);
            layer.imply(&by_framework, "max_grad_norm", Value::Null);
        }
        if framework.uses_trainer() && layer.get("optimizer").is_none() {
            layer.imply(&by_framework, "fused", true);
        }
        let is_preference = layer.value("loss").as_str().is_some_and(|loss| loss != "causal-lm");
        // Only the supervised trainers drop rows and choose what to supervise.
        let applies = |(key, _): &(&str, Value)| !(is_preference && matches!(*key, "drop_empty" | "supervise"));
        framework
            .defaults()
            .into_iter()
            .filter(applies)
            .for_each(|(key, value)| layer.imply(&by_framework, key, value));
    }
    if let Some(cause) = layer.switch("@compensated")
        && layer.value("optimizer").as_str().is_some_and(|name| name.starts_with("adam"))
        && layer.get("optimizer").is_some_and(|optimizer| optimizer.source < Source::CommandLine)
    {
        layer.set(setting("optimizer", "adamw-compensated", cause.source, &cause.place, &cause.spelling));
    }
    if is_training {
        layer.imply(&by_default, "optimizer", "adamw");
        if layer.value("optimizer").as_str().is_some_and(|name| name.starts_with("adam")) {
            layer.imply(&by_default, "eps", 1e-8);
        }
    }
    let mut recipe = Recipe::default();
    recipe.training = is_training;
    recipe.settings =
        KEYS.iter().filter_map(|key| layer.settings.remove(*key)).filter(|setting| !setting.value.is_null()).collect();
    recipe
}

/// `fp16` and `bf16` mean autocast to most frameworks, and half weights with float32 masters to DeepSpeed.
fn resolve_precision(layer: &mut Layer, framework: Option<Framework>) {
    let on = [("@fp16", "float16"), ("@bf16", "bfloat16")]
        .into_iter()
        .filter_map(|(key, dtype)| Some((layer.switch(key)?, dtype)));
    let on = on.rev().max_by_key(|(switch, _)| switch.source);
    let keeps_masters = layer.switch("@deepspeed").or(layer.switch("@o2").filter(|_| framework == Some(PaddleNlp)));
    let keeps_masters = keeps_masters.is_some() || matches!(framework, Some(DeepSpeed | OpenRlhf));

    if let Some(cause) = layer.switch("@pure_bf16") {
        layer.imply(&cause, "dtype", "bfloat16");
        layer.imply(&cause, "trainable_dtype", "bfloat16");
    }
    match on {
        Some((cause, dtype)) => {
            layer.imply(&cause, if keeps_masters { "dtype" } else { "autocast" }, dtype);
            // accelerate's FSDP casts half parameters up to float32 under mixed precision.
            if keeps_masters || layer.switch("@fsdp").is_some() {
                layer.imply(&cause, "master_weights", true);
            }
            if dtype == "float16" {
                let scale = layer.get("@fp16_scale").map_or("dynamic".into(), |scale| scale.value.clone());
                layer.imply(&cause, "loss_scale", scale);
            }
            // These two also choose the dtype that the model is loaded in.
            if framework == Some(Axolotl) || framework == Some(LlamaFactory) {
                layer.imply(&cause, "dtype", dtype);
            }
        }
        None => {
            if let Some(off) = layer.get("@fp16").filter(|_| framework == Some(VideoChat2)).cloned() {
                layer.imply(&off, "loss_scale", "none");
            }
            // With neither switch DeepSpeed updates in float32, and under "auto" it keeps masters.
            if let Some(cause) = layer.switch("@deepspeed") {
                layer.imply(&cause, "master_weights", true);
            }
        }
    }
}

fn resolve_lora(layer: &mut Layer, framework: Option<Framework>, has_adapter: bool, by_framework: &Setting) {
    // LLaMA-Factory casts whatever trains to float32, unless DeepSpeed keeps masters.
    if framework == Some(LlamaFactory) && layer.switch("master_weights").is_none() {
        layer.imply(by_framework, "trainable_dtype", "float32");
    }
    let is_off = match layer.value("@lora").as_bool() {
        Some(is_on) => !is_on,
        None => framework == Some(Axolotl) && !has_adapter,
    };
    if is_off {
        let strength = layer.get("@lora").map_or(Source::Config, |off| off.source);
        layer
            .settings
            .retain(|key, known| !key.starts_with("lora_") && key != "modules_to_save" || known.source > strength);
    } else if layer.switch("@lora").is_some() && !has_adapter {
        let guess = setting("", true, Source::Default, "", "");
        layer.imply(
            if framework.is_some() { by_framework } else { &guess },
            "lora_r",
            if framework == Some(Trl) { 16 } else { 8 },
        );
        if matches!(framework, Some(Trl | VideoChat2)) {
            layer.imply(by_framework, "lora_alpha", 32.0);
        }
        if framework == Some(LlamaFactory) {
            layer.imply(by_framework, "lora_alpha", layer.value("lora_r").as_f64().map(|rank| 2.0 * rank));
            layer.imply(by_framework, "lora_targets", vec!["all-linear"]);
        }
        // The peft versions that VideoChat2 is run with leave a new adapter in the language model's float16.
        if framework == Some(VideoChat2) {
            layer.imply(&guess, "trainable_dtype", "float16");
        }
    }
}
