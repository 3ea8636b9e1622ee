//! What each framework calls each setting.

use ckpt_audit_sdk::{Source, Value};

use crate::frameworks::Framework;
use crate::layer::{Layer, setting};
use crate::syntax::{Document, Node};
use crate::vocabulary::{Kind, kind_of};

/// Names that mean one thing wherever they stand.
const ANYWHERE: &[(&str, &[&str])] = &[
    ("dtype", &["torch_dtype", "model_dtype"]),
    ("trainable_dtype", &["trainable_dtype"]),
    ("master_weights", &["master_weights"]),
    ("optimizer", &["optim", "optimizer", "optimizer_type"]),
    ("lr", &["learning_rate", "lr", "max_lr", "peak_lr"]),
    ("eps", &["adam_epsilon", "adam_eps", "opt_eps"]),
    ("betas", &["adam_betas", "opt_betas"]),
    ("@beta1", &["adam_beta1"]),
    ("@beta2", &["adam_beta2"]),
    ("weight_decay", &["weight_decay", "adam_weight_decay"]),
    (
        "max_grad_norm",
        &["max_grad_norm", "gradient_clipping", "gradient_clip_val", "clip_grad_norm", "clip_grad", "grad_clip"],
    ),
    ("beta", &["pref_beta", "rl_beta", "dpo_beta"]),
    (
        "batch_size",
        &[
            "per_device_train_batch_size",
            "micro_train_batch_size",
            "micro_batch_size",
            "train_micro_batch_size_per_gpu",
            "per_gpu_train_batch_size",
        ],
    ),
    ("grad_accum", &["gradient_accumulation_steps", "grad_accum", "accumulate_grad_batches", "accum_iter"]),
    ("max_length", &["max_seq_length", "max_seq_len", "cutoff_len", "sequence_len", "model_max_length", "max_txt_l"]),
    ("loss_reduction", &["loss_reduction"]),
    ("drop_empty", &["drop_empty"]),
    ("supervise", &["supervise"]),
    ("text_column", &["dataset_text_field"]),
    ("prompt_column", &["input_key", "prompt_key"]),
    ("completion_column", &["output_key"]),
    ("chosen_column", &["chosen_key"]),
    ("rejected_column", &["rejected_key"]),
    ("label_column", &["label_key"]),
    ("lora_r", &["lora_r", "lora_rank"]),
    ("lora_alpha", &["lora_alpha"]),
    ("lora_targets", &["lora_targets", "lora_target", "lora_target_modules", "target_modules"]),
    ("modules_to_save", &["modules_to_save", "lora_modules_to_save", "additional_target"]),
    ("@fp16", &["fp16"]),
    ("@bf16", &["bf16"]),
    ("@pure_bf16", &["pure_bf16"]),
    ("@lora", &["use_lora", "use_peft", "lora_enable"]),
    ("@vanilla_loss", &["vanilla_loss"]),
];

/// Names that other things have too. They count at the top, or in a section about training or the optimizer.
const IN_TRAINING: &[(&str, &[&str])] = &[
    ("dtype", &["dtype"]),
    ("autocast", &["autocast"]),
    ("loss_scale", &["loss_scale"]),
    ("quantize", &["quantize"]),
    ("optimizer", &["opt"]),
    ("fused", &["fused"]),
    ("eps", &["eps", "epsilon"]),
    ("betas", &["betas"]),
    ("@beta1", &["beta1"]),
    ("@beta2", &["beta2"]),
    ("weight_decay", &["l2"]),
    ("momentum", &["momentum"]),
    ("max_grad_norm", &["max_norm"]),
    ("loss", &["loss"]),
    ("beta", &["beta"]),
    ("attention", &["attention"]),
    ("batch_size", &["batch_size"]),
    ("max_length", &["max_length", "max_len"]),
    ("order", &["order"]),
];

/// Options with which an optimizer keeps updates that half-precision weights would round away.
const COMPENSATING: [&str; 4] = ["bf16_stochastic_round", "stochastic_rounding", "use_kahan_summation", "kahan_sum"];

/// Sections whose settings are not those of training.
const OTHER_SECTIONS: &[&str] = &[
    "eval",
    "valid",
    "test",
    "generat",
    "infer",
    "predict",
    "sched",
    "quantization_config",
    "teacher",
    "wandb",
    "different_lr",
];
const TRAINING_SECTIONS: &[&str] =
    &["optim", "train", "param", "solver", "arg", "config", "cfg", "model", "data", "sft", "dpo", "kto"];

/// The recipe's key for another framework's name.
pub(crate) fn recipe_key_of(name: &str) -> Option<&'static str> {
    look_up(ANYWHERE, name).or(look_up(IN_TRAINING, name)).filter(|key| !key.starts_with('@'))
}

fn look_up(table: &[(&'static str, &[&str])], name: &str) -> Option<&'static str> {
    table.iter().find(|(_, names)| names.contains(&name)).map(|(key, _)| *key)
}

#[derive(Default)]
pub(crate) struct Found {
    pub layer: Layer,
    /// Other configs that this one names, each after the place that names it.
    pub references: Vec<(String, String)>,
    /// The first value that is plainly a mistake, with its line.
    pub invalid: Option<(usize, String)>,
}

struct Entry<'a> {
    sections: Vec<String>,
    name: String,
    spelling: String,
    node: &'a Node,
}

pub(crate) fn interpret(document: &Document, file: &str, source: Source) -> Found {
    let mut entries = Vec::new();
    flatten(&document.root, "", &mut entries);
    let mut reader = Reader { file, source, found: Found::default() };
    let names = entries
        .iter()
        .map(|entry| entry.sections.first().map_or(entry.name.clone(), |top| format!("{top}.{}", entry.name)));
    let classes = entries.iter().filter(|entry| entry.name == "__class__").map(|entry| entry.node.value.to_string());
    let programs: Vec<_> =
        document.programs.iter().map(|(_, word)| word.clone()).chain(classes).map(|word| word.to_lowercase()).collect();
    reader.found.layer.frameworks = Framework::recognise(&names.collect::<Vec<_>>(), &programs);
    for program in programs.iter().filter(|program| !program.ends_with(".json") && !program.ends_with(".jsonl")) {
        let mut words = program
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .split(['_', '-', '.'])
            .map(|word| word.trim_end_matches("config"));
        if let Some(loss) = words.find(|word| matches!(*word, "kto" | "dpo")) {
            reader.found.layer.set(setting("loss", loss, source, file, program));
        }
    }
    for (line, word) in &document.programs {
        let is_python_config =
            word.ends_with(".py") && word.rsplit('/').next().is_some_and(|name| name.contains("config"));
        if word.ends_with(".yaml") || word.ends_with(".yml") || is_python_config {
            reader.found.references.push((format!("{file}:{line}"), word.clone()));
        }
    }
    // Later entries win: those of the optimizer and the top level over those of other sections, and specific names
    // over vague ones.
    entries.sort_by_key(|entry| {
        let depth = entry.sections.len() * usize::from(!entry.sections.iter().any(|section| section.contains("optim")));
        (std::cmp::Reverse(depth), look_up(ANYWHERE, &entry.name).is_some())
    });
    entries
        .iter()
        .filter(|entry| !entry.sections.iter().any(|s| OTHER_SECTIONS.iter().any(|other| s.contains(other))))
        .for_each(|e| reader.read(e));
    reader.found
}

fn flatten<'a>(node: &'a Node, path: &str, entries: &mut Vec<Entry<'a>>) {
    for (key, child) in &node.children {
        let spelling = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        if child.children.is_empty() {
            let normal = spelling.trim_start_matches(['-', '+']).replace('-', "_").to_lowercase();
            let mut sections: Vec<_> = normal.split('.').map(str::to_owned).collect();
            entries.push(Entry { name: sections.pop().unwrap_or_default(), sections, spelling, node: child });
        } else {
            flatten(child, &spelling, entries);
        }
    }
}

struct Reader<'a> {
    file: &'a str,
    source: Source,
    found: Found,
}

impl Reader<'_> {
    fn place(&self, entry: &Entry) -> String {
        if entry.node.line == 0 { self.file.to_owned() } else { format!("{}:{}", self.file, entry.node.line) }
    }

    fn set(&mut self, entry: &Entry, key: &str, value: impl Into<Value>) {
        self.found.layer.set(setting(key, value, self.source, &self.place(entry), &entry.spelling));
    }

    fn read(&mut self, entry: &Entry) {
        let word = entry.node.value.to_string().trim().to_lowercase();
        let is_unset = matches!(word.as_str(), "none" | "null" | "~" | "");
        match entry.name.as_str() {
            "autocast" | "loss_scale" | "adapter" => {}
            // No limit, which keeps the framework's default away.
            "max_length" | "max_grad_norm" if is_unset && entry.sections.is_empty() => {
                return self.set(entry, &entry.name, Value::Null);
            }
            _ if is_unset => return,
            _ => {}
        }
        if self.read_special(entry, &word) || word == "auto" {
            return;
        }
        let in_training =
            entry.sections.iter().all(|section| TRAINING_SECTIONS.iter().any(|known| section.contains(known)));
        let in_model =
            entry.sections.last().is_some_and(|section| section.contains("model") || section.contains("data"));
        // A model's `eps` and `momentum` are its norms', and a dataset's `dtype` is not the model's.
        let is_theirs = in_model
            && !matches!(entry.name.as_str(), "batch_size" | "max_length" | "max_len")
            && !(entry.name == "dtype" && entry.sections.last().is_some_and(|section| section.contains("model")));
        let specific = look_up(ANYWHERE, &entry.name);
        if let Some(key) = specific.or(look_up(IN_TRAINING, &entry.name).filter(|_| in_training && !is_theirs)) {
            self.read_as(entry, key, specific.is_some() && in_training);
        } else {
            let name = entry.sections.iter().chain([&entry.name]).cloned().collect::<Vec<_>>().join(".");
            let unused = setting(&name, entry.node.value.clone(), self.source, &self.place(entry), &entry.spelling);
            self.found.layer.unused.push(unused);
        }
    }

    fn read_as(&mut self, entry: &Entry, key: &str, is_certain: bool) {
        let kind = kind_of(key).unwrap_or(if key.starts_with("@beta") { Kind::Number } else { Kind::Flag });
        let given = &entry.node.value;
        // A flag takes every word up to the next flag, which may include the name of a script.
        let first = given.items().first().filter(|_| entry.spelling.starts_with("--"));
        match kind.normalise(given).or_else(|| kind.normalise(first?)) {
            _ if given.to_string().contains('$') && kind != Kind::Names || given.to_string().starts_with('$') => {
                let (place, name) = (self.place(entry), &entry.spelling);
                let hint =
                    if key.starts_with('@') { String::new() } else { format!("; give it with --set {key}=VALUE") };
                self.found.layer.unread.push(format!("{place}: {name} is only known when the file runs{hint}"));
            }
            Some(value) if key == "max_grad_norm" => self.set(entry, key, value.as_f64().map(|norm| norm.max(0.0))),
            Some(value) => {
                if key == "optimizer" && given.to_string().contains(['_', 'F']) {
                    self.set(entry, "fused", given.to_string().to_lowercase().contains("fused"));
                }
                self.set(entry, key, value);
            }
            // 0 and -1 are how frameworks say "no LoRA" and "no limit".
            None if kind == Kind::Count && Kind::Number.normalise(given).is_some() => {
                if key == "lora_r" {
                    self.set(entry, "@lora", false);
                }
            }
            None if kind == Kind::Optimizer && is_certain => self.set(entry, key, given.to_string().to_lowercase()),
            None => {
                let cause = format!("{} takes {}, not {:?}", entry.spelling, kind.expects(), given.to_string());
                match is_certain && given.items().is_empty() {
                    true => _ = self.found.invalid.get_or_insert((entry.node.line, cause)),
                    false => self.found.layer.unread.push(format!("{}: {cause}", self.place(entry))),
                }
            }
        }
    }

    /// Keys whose value needs translating, or that depend on their section. Says whether `entry` was one.
    fn read_special(&mut self, entry: &Entry, word: &str) -> bool {
        let is_on = Kind::Flag.normalise(&entry.node.value).and_then(|flag| flag.as_bool());
        let section = entry.sections.last().map_or("", String::as_str);
        match (section, entry.name.as_str(), word) {
            (_, "deepspeed" | "deepspeed_config" | "deepspeed_config_file" | "config" | "config_file", _) => {
                if entry.name.starts_with("deepspeed") && is_on != Some(false) {
                    self.found.layer.frameworks.insert(Framework::DeepSpeed);
                    self.set(entry, "@deepspeed", true);
                }
                let path = entry.node.value.items().first().unwrap_or(&entry.node.value).to_string();
                if [".json", ".yaml", ".yml", ".toml"].iter().any(|end| path.ends_with(end)) {
                    self.found.references.push((self.place(entry), path));
                }
            }
            ("zero_optimization", "stage", _) | (_, "zero_stage", _) | (_, "distributed_type", "deepspeed") => {
                self.set(entry, "@deepspeed", true)
            }
            // To axolotl these are the switch. Elsewhere they are only options, which Trainer always saves.
            (_, "fsdp_version", _) | ("fsdp_config", ..)
                if self.found.layer.frameworks.contains(&Framework::Axolotl) =>
            {
                self.set(entry, "@fsdp", true)
            }
            (_, "optim_args", _)
                if COMPENSATING.iter().any(|name| word.replace(' ', "").contains(&format!("{name}=true"))) =>
            {
                self.set(entry, "@compensated", true)
            }
            (_, name, _) if COMPENSATING.contains(&name) => self.set(entry, "@compensated", is_on),
            (_, "fsdp", _) | (_, "distributed_type", "fsdp") => self.set(entry, "@fsdp", is_on != Some(false)),
            ("fp16" | "bf16" | "bfloat16", "enabled", _) => {
                self.set(entry, "@deepspeed", true);
                if word != "auto" {
                    self.read_as(entry, if section == "fp16" { "@fp16" } else { "@bf16" }, true);
                }
            }
            ("fp16", "loss_scale", _) => match Kind::LossScale.normalise(&entry.node.value) {
                Some(scale) => self.set(entry, "@fp16_scale", scale),
                None => self.set(entry, "@fp16_scale", "dynamic"),
            },
            (_, "bf16", "auto") if self.found.layer.frameworks.contains(&Framework::Axolotl) => {
                self.set(entry, "@bf16", true)
            }
            (_, "float16" | "bfloat16", _) if is_on == Some(true) => self.set(entry, "dtype", entry.name.as_str()),
            (_, "mixed_precision" | "precision", "fp16" | "16" | "16-mixed") => self.set(entry, "@fp16", true),
            (_, "mixed_precision" | "precision", "bf16" | "bf16-mixed") => self.set(entry, "@bf16", true),
            (_, "param_dtype", "fp16" | "bf16") => self.set(entry, &format!("@{word}"), true),
            (_, "precision", "16-true") => self.set(entry, "dtype", "float16"),
            (_, "precision", "bf16-true") => self.set(entry, "dtype", "bfloat16"),
            (_, "fp16_opt_level" | "amp_level", "o2") => self.set(entry, "@o2", true),
            (_, "type" | "name" | "_target_" | "_component_" | "class_path" | "__class__", _)
                if section.contains("optim") =>
            {
                self.read_as(entry, "optimizer", false);
            }
            (_, "r" | "rank", _) if section.contains("lora") || section.contains("peft") => {
                self.read_as(entry, "lora_r", true)
            }
            (_, "alpha", _) if section.contains("lora") => self.read_as(entry, "lora_alpha", true),
            (_, "finetuning_type" | "adapter", _) => self.set(entry, "@lora", word.contains("lora")),
            (_, "lora_target_linear", _) if is_on == Some(true) => self.set(entry, "lora_targets", vec!["all-linear"]),
            (_, "lora_target", "all") => self.set(entry, "lora_targets", vec!["all-linear"]),
            (_, "bnb_4bit_quant_type" | "quantization_type" | "quant_type", "fp4") => self.set(entry, "@fp4", true),
            (_, "use_flash_attention" | "low_resource", _)
                if !self.found.layer.frameworks.contains(&Framework::VideoChat2) => {}
            (_, "use_flash_attention", _) => {
                self.set(entry, "attention", if is_on == Some(true) { "sdpa" } else { "eager" })
            }
            (_, "load_in_8bit" | "load_in_4bit" | "low_resource", _) if is_on != Some(true) => {}
            (_, "load_in_8bit" | "low_resource", _) | (_, "quantization_bit" | "bits", "8") => {
                self.set(entry, "quantize", "int8")
            }
            (_, "load_in_4bit", _) | (_, "quantization_bit" | "bits", "4") => self.set(entry, "quantize", "nf4"),
            (_, "attn_implementation" | "flash_attn", "eager" | "disabled") => self.set(entry, "attention", "eager"),
            (_, "flash_attn" | "flash_attention" | "sdp_attention", _) if is_on == Some(false) => {}
            (_, "attn_implementation" | "flash_attn" | "flash_attention" | "sdp_attention", _) => {
                self.set(entry, "attention", "sdpa")
            }
            (_, "loss_type" | "pref_loss", "kto_pair") => self.set(entry, "@paired_kto", true),
            (_, "stage" | "rl", "dpo" | "kto") => self.set(entry, "loss", word),
            (_, "assistant_only_loss" | "completion_only_loss", _) if is_on == Some(true) => {
                self.set(entry, "supervise", "completion")
            }
            (_, "train_on_inputs" | "train_on_prompt", _) if is_on == Some(true) => self.set(entry, "supervise", "all"),
            (_, "completion_only_loss", _) if is_on == Some(false) => self.set(entry, "supervise", "all"),
            (_, "train_sampling_strategy", "sequential") => self.set(entry, "order", "file"),
            (_, "disable_shuffling", _) if is_on == Some(true) => self.set(entry, "order", "file"),
            _ => return false,
        }
        true
    }
}
