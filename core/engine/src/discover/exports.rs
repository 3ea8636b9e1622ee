//! Weights in formats that are not read, and which of them a check can do without.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::names::{is_named_as_weights, name, words};

/// Formats that hold datasets, logs and preprocessors as often as weights.
const CONTAINERS: &[&str] = &["HDF5", "Flax msgpack", "TensorFlow protobuf", "joblib"];
/// Where a Hub repository keeps its model again for another runtime.
const EXPORT_FOLDERS: &[&str] = &["onnx", "openvino", "coreml", "tflite"];
/// How the names of such copies begin, when they lie beside the model.
const EXPORT_NAMES: &[&str] = &[
    "tf_model",
    "flax_model",
    "diffusion_flax_model",
    "rust_model",
    "openvino_",
    "model.onnx",
    "encoder_model",
    "decoder_model",
    "decoder_with_past_model",
];

/// A file that may hold weights, and was not read.
#[derive(Clone, Debug)]
pub(crate) struct Unread {
    pub path: PathBuf,
    pub reason: String,
    /// Whether its format or its name says that it does.
    pub holds_weights: bool,
}

impl Unread {
    pub fn foreign(path: PathBuf, format: &str) -> Self {
        let holds_weights = !CONTAINERS.contains(&format) || is_named_as_weights(&path);
        Self { path, reason: format!("{format} files are not read"), holds_weights }
    }

    /// Whether it is, by the Hub's conventions, a copy of the model in one of these folders.
    pub fn is_export_of(&self, models: &HashSet<&Path>) -> bool {
        let is_beside_model = |path: &Path| path.parent().is_some_and(|folder| models.contains(folder));
        let file = name(&self.path);
        let is_named = EXPORT_NAMES.iter().any(|start| file.starts_with(start))
            || words(&file).last().is_some_and(|extension| extension == "tflite");
        let is_export_folder =
            |folder: &Path| EXPORT_FOLDERS.contains(&name(folder).as_str()) && is_beside_model(folder);
        is_named && is_beside_model(&self.path) || self.path.ancestors().skip(1).any(is_export_folder)
    }
}
