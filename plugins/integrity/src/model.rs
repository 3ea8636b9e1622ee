//! A Hugging Face model: its `config.json`, and the weights that `from_pretrained` would load with it.

use ckpt_audit_sdk::{File, Origin, Run, Tensor, Value};

/// Decoders that name and shape their layers as Llama does.
const LLAMA_LIKE: &[&str] =
    &["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "smollm3"];
const EMBEDDINGS: &[&str] =
    &["embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight", "shared.weight"];

pub struct Model<'a> {
    pub config_file: &'a File,
    pub config: &'a Value,
    pub model_type: &'a str,
    pub tensors: Vec<&'a Tensor>,
    /// Whether all of its files were given and read, so that an absent tensor means something.
    pub is_whole: bool,
}

impl<'a> Model<'a> {
    /// The subject and the base, where they are such models. One with its own code may mean anything by its config.
    pub fn all(run: &'a Run) -> impl Iterator<Item = Self> {
        Origin::ALL.iter().filter_map(move |&origin| {
            let mut files = run.files().iter().filter(|file| file.origin == origin);
            let config_file = files.find(|file| file.name() == "config.json" && !file.metadata.has("auto_map"))?;
            let is_loaded =
                |file: &File| matches!(file.name().split(['.', '-']).next(), Some("model" | "pytorch_model"));
            let is_its =
                |t: &&Tensor| t.origin == origin && t.container().is_empty() && is_loaded(&run.files()[t.file]);
            let tensors: Vec<_> = run.tensors().iter().filter(is_its).collect();
            let config = &config_file.metadata;
            let model_type = config.get("model_type").as_str().filter(|_| !tensors.is_empty())?;
            Some(Self { config_file, config, model_type, tensors, is_whole: run.is_whole(origin) })
        })
    }

    pub fn is_llama_like(&self) -> bool {
        LLAMA_LIKE.contains(&self.model_type)
    }

    pub fn is_decoder(&self) -> bool {
        let architectures = self.config.get("architectures").to_string();
        architectures.ends_with("ForCausalLM") || architectures.ends_with("LMHeadModel")
    }

    /// The tensor whose name ends with these dotted parts.
    pub fn ending(&self, end: &str) -> Option<&'a Tensor> {
        self.tensors
            .iter()
            .copied()
            .find(|t| t.name.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')))
    }

    pub fn embedding(&self) -> Option<&'a Tensor> {
        EMBEDDINGS.iter().find_map(|end| self.ending(end))
    }
}
