//! Finds the weights that `from_pretrained` would load with each `config.json`.

use std::path::Path;

use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{File, Tensor, Value};

/// How transformers and diffusers begin the names of their files.
const STEMS: [&str; 3] = ["model", "pytorch_model", "diffusion_pytorch_model"];

pub(crate) struct Weights<'a> {
    pub config_file: &'a File,
    pub config: &'a Value,
    pub tensors: Vec<&'a Tensor>,
    /// Whether all of its files were given and read, so that an absent tensor means something.
    pub is_whole: bool,
    /// Whether another library, such as MLX or Paddle, saved them in a layout of its own.
    pub is_foreign: bool,
    /// Whether sentence-transformers' `modules.json` is beside them.
    pub is_for_embeddings: bool,
}

pub(crate) fn folder(file: &File) -> Option<&Path> {
    Path::new(&file.path).parent()
}

pub(crate) fn beside_configs<'a>(tables: &'a Tables) -> Vec<Weights<'a>> {
    let describes_model = |file: &&File| ["model_type", "_class_name"].iter().any(|key| file.metadata.has(key));
    let configs = tables.files.iter().filter(|file| file.name() == "config.json").filter(describes_model);
    let beside = |config_file: &'a File| {
        let is_beside = |file: &File| file.origin == config_file.origin && folder(file) == folder(config_file);
        let is_loaded = |file: &File| {
            let has_stem = STEMS.contains(&file.name().split(['.', '-']).next().unwrap_or_default());
            let has_ending = [".safetensors", ".bin"].iter().any(|ending| file.name().ends_with(ending));
            is_beside(file) && has_stem && has_ending
        };
        let loaded: Vec<_> = tables.files.iter().map(is_loaded).collect();
        let is_its = |tensor: &&Tensor| loaded[tensor.file] && tensor.container().is_empty();
        let tensors: Vec<_> = tables.tensors.iter().filter(is_its).collect();
        let library = tables.files[tensors.first()?.file].metadata.get("format").as_str();
        let (config, is_whole) = (&config_file.metadata, tables.is_whole(config_file.origin));
        let is_foreign = library.is_some_and(|library| library != "pt") || config.has("paddlenlp_version");
        let is_for_embeddings = tables.files.iter().any(|it| it.name() == "modules.json" && is_beside(it));
        Some(Weights { config_file, config, tensors, is_whole, is_foreign, is_for_embeddings })
    };
    configs.filter_map(beside).collect()
}

impl Weights<'_> {
    pub fn is_quantized(&self) -> bool {
        let says = |config: &Value| ["quantization_config", "compression_config"].map(|key| config.get(key).is_null());
        [self.config, self.config.get("text_config")].into_iter().flat_map(says).any(|is_absent| !is_absent)
    }

    /// Whether a class that is not transformers' own may be what loads them.
    pub fn may_have_own_code(&self) -> bool {
        self.config.get("auto_map").entries().iter().any(|(auto_class, _)| auto_class.starts_with("AutoModel"))
    }
}
