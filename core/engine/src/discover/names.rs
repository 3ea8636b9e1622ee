//! What a file's name says about it.

use std::path::Path;

use ckpt_audit_formats::Stack;
use ckpt_audit_formats::shards::{ShardName, is_index_name};

use super::Expectation;

const CHECKPOINT_EXTENSIONS: &[&str] = &["safetensors", "pt", "pth", "ckpt", "sft", "pdparams", "pdopt", "gguf"];
/// Checkpoints use these, and so do datasets and caches.
const SHARED_EXTENSIONS: &[&str] = &["bin", "pkl", "pickle", "tar", "th", "torch", "ptl", "npy", "npz"];
/// What a shell's `folder/*` passes along with the checkpoint.
pub(super) const TEXT_EXTENSIONS: &[&str] = &["json", "md", "txt", "jinja", "model", "yaml", "yml", "py", "log"];
/// The names that Hugging Face libraries load, most preferred first.
pub(super) const MODEL_STEMS: &[&str] = &["adapter_model", "model", "pytorch_model", "diffusion_pytorch_model"];
/// Training state that is saved beside a model.
pub(super) const COMPANION_STEMS: &[&str] = &[
    "optimizer",
    "scheduler",
    "scaler",
    "rng_state",
    "random_states",
    "training_args",
    "custom_checkpoint",
    "sampler",
    "dl_state_dict",
];
/// Parts of names that promise weights.
const WEIGHT_WORDS: &[&str] = &["weight", "param", "model", "ckpt", "checkpoint", "adapter", "optim"];
/// Words that do so when they stand alone.
const MODEL_WORDS: &[&str] = &["best", "last", "latest", "final", "ema", "lora", "net", "encoder", "decoder"];
/// Words for what a model gave.
const OUTPUTS: &[&str] = &["pred", "preds", "prediction", "predictions", "logits", "activations", "generations"];
/// Those that a save's name may have too, as in `best_eval.pt`.
const RESULTS: &[&str] = &["outputs", "results", "samples", "eval", "metrics", "scores", "features"];

pub(super) fn expectation_of(path: &Path) -> Option<Expectation> {
    let (name, extension) = (name(path).to_lowercase(), extension(path));
    let is_known_name = has_stem(path, &MODEL_STEMS[2..])
        .or(has_stem(path, &MODEL_STEMS[..1]))
        .or(has_stem(path, COMPANION_STEMS))
        .is_some();
    match extension.as_str() {
        _ if is_index_name(&name) || name.ends_with(".pth.tar") || name.ends_with(".pt.tar") => {
            Some(Expectation::Checkpoint)
        }
        _ if Stack::of(path).is_some() => Some(Expectation::Checkpoint),
        known if CHECKPOINT_EXTENSIONS.contains(&known) => Some(Expectation::Checkpoint),
        "bin" | "pkl" if is_known_name => Some(Expectation::Checkpoint),
        shared => SHARED_EXTENSIONS.contains(&shared).then_some(Expectation::Possible),
    }
}

/// Whether a NumPy file is more likely data or predictions than weights, when a model was found too.
pub(super) fn is_loose_array(path: &Path) -> bool {
    matches!(extension(path).as_str(), "npy" | "npz") && !has_weight_word(path)
}

fn has_weight_word(path: &Path) -> bool {
    let name = name(path).to_lowercase();
    WEIGHT_WORDS.iter().any(|word| name.contains(word))
}

fn has_word(path: &Path, wanted: &[&str]) -> bool {
    words(&name(path)).iter().any(|word| wanted.contains(&word.as_str()))
}

/// Whether a file's name says that it holds weights, whatever its extension says.
pub(crate) fn is_named_as_weights(path: &Path) -> bool {
    let is_other =
        has_word(path, OUTPUTS) || has_word(path, &["args", "config", "hparams", "tokenizer", "data", "log"]);
    !is_other && (has_weight_word(path) || has_word(path, MODEL_WORDS))
}

/// Whether a file or folder is named as a model's predictions or the like.
pub(crate) fn is_result(path: &Path) -> bool {
    has_word(path, OUTPUTS)
        || has_word(path, RESULTS) && !is_named_as_weights(path) && !has_word(path, &["loss", "acc"])
}

/// The same, or as an export. Resuming has no use for either.
pub(crate) fn is_byproduct(path: &Path) -> bool {
    is_result(path) || is_gguf(path) || has_word(path, &["merged", "export", "exported"])
}

pub(super) fn is_gguf(path: &Path) -> bool {
    extension(path) == "gguf"
}

/// The kind of training state that a file is named after: `rng_state` for `rng_state_3.pth`.
pub(crate) fn state_kind(path: &Path) -> Option<&'static str> {
    has_stem(path, COMPANION_STEMS).map(|place| COMPANION_STEMS[place])
}

/// Whether a file is a checkpoint's, or the temporary one that will be renamed to it.
pub(crate) fn is_written_by_saving(path: &Path) -> bool {
    expectation_of(path).is_some() || name(path).starts_with(".tmp") || has_weight_word(path)
}

/// The runs of letters in a name, in lower case.
pub(crate) fn words(name: &str) -> Vec<String> {
    name.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// Whether a folder is named as one of a run's saves.
pub(crate) fn is_save_folder(path: &Path) -> bool {
    let name = name(path);
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    stem.len() < name.len()
        && matches!(stem.trim_end_matches(['-', '_']), "checkpoint" | "global_step" | "step" | "epoch")
        || name.starts_with("checkpoint-")
}

/// Which of `stems` a file is named after: `model.fp16.safetensors`, `model-00001-of-00002.bin`, `rng_state_3.pth`.
pub(super) fn has_stem(path: &Path, stems: &[&str]) -> Option<usize> {
    let name = name(path);
    let stem = name.split('.').next().unwrap_or_default();
    let stem = match ShardName::parse(&name) {
        Some(_) => stem.split('-').next().unwrap_or_default(),
        None if stems == COMPANION_STEMS => stem.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_'),
        None => stem,
    };
    stems.iter().position(|known| *known == stem)
}

pub(crate) fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// A key that puts `checkpoint-9` before `checkpoint-10`.
pub(crate) fn natural_order(path: &Path) -> Vec<(String, u64)> {
    let text = path.to_string_lossy();
    let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(String::from_utf8_lossy);
    let key = runs.map(|run| run.parse().map_or_else(|_| (run.to_string(), 0), |number| (String::new(), number)));
    key.chain([(String::new(), 0), (text.to_string(), 0)]).collect()
}
