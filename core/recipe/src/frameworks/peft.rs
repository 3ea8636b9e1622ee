//! PEFT, which most frameworks make their adapters with.

use ckpt_audit_sdk::Source;

use super::Draft;
use crate::keys::{Entry, Name, OTHERWISE, Reader, Words, name};

pub(crate) const NAMES: &[Name] = &[
    name("@lora", "use_lora use_peft lora_enable"),
    name("lora_r", "lora_r lora_rank"),
    name("lora_alpha", "lora_alpha"),
    name("lora_rslora", "lora_rslora use_rslora peft_use_rslora lora_use_rslora"),
    name("lora_dora", "lora_dora use_dora peft_use_dora"),
    name("@classifies", "task_type lora_task_type").meaning(&[("seq_cls", "true")]),
    name("lora_targets", "lora_targets lora_target lora_target_modules target_modules"),
    name("modules_to_save", "modules_to_save lora_modules_to_save additional_target"),
    name("@upcasts_adapter", "autocast_adapter_dtype peft_autocast_adapter_dtype"),
    name("@lora", "adapter")
        .meaning(&[("none false", "false"), (OTHERWISE, "true")])
        .plain_only("lora qlora false")
        .vague(),
];

/// The key of a name that is too short to mean anything outside an adapter's section.
pub(crate) fn key_of(entry: &Entry) -> Option<&'static str> {
    match entry.name.as_str() {
        "r" | "rank" if entry.belongs_to("lora qlora peft") => Some("lora_r"),
        "alpha" if entry.belongs_to("lora qlora") => Some("lora_alpha"),
        _ => None,
    }
}

/// The defaults of PEFT's and bitsandbytes' classes, which are not those of the flags that frameworks give them.
pub(crate) fn read(entries: &[Entry], reader: &mut Reader) {
    for entry in entries.iter().filter(|entry| entry.name == "__class__" && !entry.is_elsewhere()) {
        if Words::of(entry.class).has("loraconfig") && reader.found.layer.get("@lora").is_none() {
            reader.set(entry, "@lora_config", true);
        }
    }
    let four_bits = entries.iter().find(|entry| entry.name == "load_in_4bit" && entry.belongs_to("bitsandbytesconfig"));
    if let Some(entry) = four_bits.filter(|_| reader.found.layer.get("@fp4").is_none()) {
        reader.set(entry, "@fp4", true);
    }
}

impl Draft {
    /// Says whether LoRA is on when a config does not. A save shows that by itself.
    pub(super) fn lora_by_default(&mut self, is_on: bool) {
        if !self.has_adapter && (self.is_on("@is_launched") || !is_on) {
            self.default("@lora", is_on);
        }
    }

    /// Whether an adapter trains, saved or new.
    pub(super) fn trains_adapter(&self) -> bool {
        self.has_adapter || self.layer.get("lora_r").is_some()
    }

    /// [`Self::plan_lora_of`] with PEFT's rank, and no alpha, since a script may well pass one that was not found.
    pub(super) fn plan_lora(&mut self) {
        self.plan_lora_of(8, None);
    }

    /// Drops an adapter's settings if LoRA is off, and otherwise completes those of a new one.
    pub(super) fn plan_lora_of(&mut self, rank: i64, alpha: Option<f64>) {
        if let Some(off) = self.layer.get("@lora").filter(|switch| switch.value.as_bool() == Some(false)) {
            // A framework that has LoRA off by default ignores a config's rank too.
            let strength = if off.source == Source::Framework { Source::Config } else { off.source };
            let is_kept = |key: &str| !key.starts_with("lora_") && key != "modules_to_save";
            let is_saved = |source| self.has_adapter && source == Source::Checkpoint;
            self.layer.settings.retain(|key, known| is_kept(key) || known.source > strength || is_saved(known.source));
        } else if self.is_on("@lora_config") && !self.has_adapter {
            self.default("lora_r", 8);
            self.default("lora_alpha", 8.0);
        } else if self.is_on("@lora") && !self.has_adapter {
            self.default("lora_r", rank);
        }
        if !self.has_adapter && self.trains_adapter() {
            alpha.into_iter().for_each(|alpha| self.default("lora_alpha", alpha));
        }
        // Without its cast to float32, an adapter has the dtype of the layer that it is on.
        if let Some(cause) = self.layer.get("@upcasts_adapter").filter(|it| it.value.as_bool() == Some(false)).cloned()
            && let Some(dtype) = self.model_dtype().filter(|_| self.trains_adapter())
        {
            self.layer.imply(&cause, "trainable_dtype", dtype);
        }
    }

    /// Puts a new adapter on every linear layer, unless its targets are given.
    pub(super) fn target_all_linear(&mut self) {
        if !self.has_adapter && self.trains_adapter() {
            self.default("lora_targets", vec!["all-linear"]);
        }
    }
}
