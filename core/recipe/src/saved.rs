//! Settings in a checkpoint's own files.

use ckpt_audit_formats::{Checkpoint, Format, SavedOptimizer, saved_optimizers};
use ckpt_audit_sdk::text::is_lora;
use ckpt_audit_sdk::{Role, Setting, Source, Value};

use crate::frameworks::Framework;
use crate::keys;
use crate::layer::{Layer, setting};
use crate::syntax::{Document, Node};

/// Where training loops pickle their configs.
const CONFIG_KEYS: &[&str] = &[
    "config",
    "cfg",
    "args",
    "opt",
    "opts",
    "hparams",
    "hyper_parameters",
    "train_args",
    "training_args",
    "ds_config",
];

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
/// Its keys that are read, here or by replay.
const ADAPTER_KEYS: [&str; 6] = ["r", "lora_alpha", "use_rslora", "use_dora", "target_modules", "modules_to_save"];

#[derive(Default)]
pub(crate) struct Saved {
    pub layer: Layer,
    pub is_training: bool,
    pub has_adapter: bool,
}

/// What the optimizer really held overrides what a config asked for.
pub(crate) fn read(files: &[&Checkpoint]) -> Saved {
    let mut saved = Saved::default();
    for file in files {
        saved.read_configs(file);
    }
    let mut optimizers = Vec::new();
    for file in files {
        optimizers.extend(saved_optimizers(&file.metadata).into_iter().map(|optimizer| (optimizer, *file)));
        saved.read_state(file);
    }
    saved.is_training |= !optimizers.is_empty();
    // A recipe has one optimizer. Of several it takes an Adam, which half precision harms first.
    let known = optimizers.iter().filter_map(|(optimizer, file)| Some((optimizer.kind()?, optimizer, file)));
    if let Some((kind, optimizer, file)) = known.min_by_key(|(kind, ..)| !is_plain_adam(kind)) {
        saved.read_optimizer(optimizer, kind, file);
    }
    saved
}

/// The other entries of an adapter's config.
pub(crate) fn unused_of_adapter(file: &Checkpoint) -> Vec<Setting> {
    let unused =
        file.metadata.entries().iter().filter(|(key, value)| !value.is_null() && !ADAPTER_KEYS.contains(&&**key));
    unused.map(|(key, value)| setting(key, value.clone(), Source::Checkpoint, ADAPTER_CONFIG, key)).collect()
}

fn is_plain_adam(kind: &str) -> bool {
    matches!(kind, "adamw" | "adam")
}

/// The greatest rate that saved parameter groups have on record, and its key. Their `lr` is wherever the schedule stood.
pub fn peak_rate<'a>(groups: impl IntoIterator<Item = &'a Value>) -> Option<(f64, &'static str)> {
    let of_group = |group: &'a Value| ["lr", "initial_lr", "max_lr"].map(|key| Some((group.get(key).as_f64()?, key)));
    let rates = groups.into_iter().flat_map(of_group).flatten().filter(|(rate, _)| rate.is_finite());
    rates.map(|(rate, key)| (rate.max(0.0), key)).max_by(|a, b| a.0.total_cmp(&b.0))
}

/// What findings cite. A folder of rank files has another name at each save.
fn place(file: &Checkpoint) -> String {
    match file.format {
        Format::Zero => "ZeRO state".to_owned(),
        Format::Megatron => "Megatron checkpoint".to_owned(),
        Format::Distributed => "distributed checkpoint".to_owned(),
        _ => file.name(),
    }
}

impl Saved {
    fn set(&mut self, key: &str, value: impl Into<Value>, file: &Checkpoint, spelling: &str) {
        let value = value.into();
        if !value.is_null() {
            self.layer.set(setting(key, value, Source::Checkpoint, &place(file), spelling));
        }
    }

    fn read_configs(&mut self, file: &Checkpoint) {
        let (name, root) = (file.name(), &file.metadata);
        match name.as_str() {
            ADAPTER_CONFIG if root.get("peft_type").as_str().is_none_or(|kind| kind.eq_ignore_ascii_case("lora")) => {
                self.set("lora_r", root.get("r").as_i64(), file, "r");
                self.set("lora_alpha", root.get("lora_alpha").as_f64(), file, "lora_alpha");
                self.set("lora_rslora", root.get("use_rslora").as_bool().filter(|&is_on| is_on), file, "use_rslora");
                self.set("lora_dora", root.get("use_dora").as_bool().filter(|&is_on| is_on), file, "use_dora");
                let targets = root.get("target_modules");
                self.set(
                    "lora_targets",
                    targets.as_str().map_or(targets.clone(), |pattern| vec![pattern].into()),
                    file,
                    "target_modules",
                );
            }
            "trainer_state.json" => {
                self.is_training = true;
                self.layer.frameworks.insert(Framework::Transformers);
            }
            // A model's own config describes its architecture, and its dtype is just what it was saved in.
            "config.json" if root.has("model_type") || root.has("architectures") => {
                let quantization = root.get("quantization_config");
                let four_bits =
                    if quantization.get("bnb_4bit_quant_type").as_str() == Some("fp4") { "fp4" } else { "nf4" };
                for (switch, method) in [("load_in_8bit", "int8"), ("load_in_4bit", four_bits)] {
                    if quantization.get(switch).as_bool() == Some(true) {
                        self.set("quantize", method, file, switch);
                    }
                }
            }
            "config.json" | "training_args.bin" => self.read_config(root.clone(), file),
            _ if file.format != Format::Json => {
                let configs = root.entries().iter().filter(|(key, _)| CONFIG_KEYS.contains(&key.as_str()));
                configs.for_each(|entry| self.read_config(Value::Map(vec![entry.clone()]), file));
            }
            _ => {}
        }
    }

    fn read_config(&mut self, config: Value, file: &Checkpoint) {
        let document = Document { root: Node::from_value(&config), programs: Vec::new() };
        let layer = keys::interpret(&document, &place(file), Source::Checkpoint).layer;
        // Exports keep the config of a finished run, so only a config of its own says that training is ahead.
        let is_own_file = file.tensors.is_empty();
        // DeepSpeed's config sets the precision, even where the script makes the optimizer.
        if ["lr", "optimizer", "@deepspeed"].iter().any(|key| layer.get(key).is_some()) {
            self.is_training |= is_own_file;
            self.layer.cover_with(layer);
        } else {
            layer
                .settings
                .into_values()
                .filter(|found| found.key.starts_with("lora_"))
                .for_each(|found| self.layer.set(found));
        }
    }

    fn read_optimizer(&mut self, optimizer: &SavedOptimizer, kind: &str, file: &Checkpoint) {
        let first = &optimizer.groups[0];
        let all = |key: &'static str| {
            optimizer.groups.iter().filter_map(move |group| group.get(key).as_f64()).filter(|v| v.is_finite())
        };

        let configured = self.layer.value("lr").as_f64();
        if let Some((rate, key)) = peak_rate(optimizer.groups)
            && configured.is_none_or(|configured| rate > configured)
        {
            self.set("lr", rate, file, key);
        }

        // Some relatives save just what Adam does, so only the config tells them from any Adam but PyTorch's own.
        let is_relative = match self.layer.value("optimizer").as_str() {
            Some("adamw-32bit" | "adamw-compensated") => true,
            Some(named) => !first.has("capturable") && !is_plain_adam(named) && named != "sgd",
            None => false,
        };
        if !(is_relative && is_plain_adam(kind)) {
            self.set("optimizer", kind, file, "param_groups");
        }
        self.set("fused", first.has("fused").then(|| first.get("fused").as_bool() == Some(true)), file, "fused");
        ["amsgrad", "nesterov"].into_iter().for_each(|key| self.set(key, first.get(key).as_bool(), file, key));
        self.set("weight_decay", all("weight_decay").reduce(f64::max), file, "weight_decay");
        self.set("momentum", all("momentum").next(), file, "momentum");
        if !matches!(kind, "lion" | "sgd" | "lars") {
            self.set("eps", all("eps").reduce(f64::min), file, "eps");
        }
        let betas: Option<Vec<f64>> = first.get("betas").items().iter().map(Value::as_f64).collect();
        match (kind, betas.as_deref()) {
            // These have `betas` only in bitsandbytes, which keeps other things there.
            ("sgd" | "lars", Some(&[momentum, _])) => self.set("momentum", momentum, file, "betas"),
            ("rmsprop" | "adagrad", _) => {}
            (_, Some(betas @ [_, _])) => self.set("betas", betas.to_vec(), file, "betas"),
            _ => {}
        }
    }

    fn read_state(&mut self, file: &Checkpoint) {
        let mut has_scaler = false;
        file.metadata.walk(&mut |_, node| has_scaler |= node.has("scale") && node.has("growth_factor"));
        if has_scaler {
            self.set("loss_scale", "dynamic", file, "GradScaler");
        }
        for tensor in &file.tensors {
            self.has_adapter |= is_lora(&tensor.name);
            self.is_training |= matches!(tensor.role, Some(Role::FirstMoment | Role::SecondMoment));
        }
        let masters = || file.tensors.iter().filter(|tensor| tensor.role == Some(Role::MasterCopy));
        self.set("master_weights", masters().next().map(|_| true), file, "");
        let half = masters().find(|master| master.dtype.is_half());
        self.set("master_dtype", half.map(|master| master.dtype.name()), file, "");
    }
}
