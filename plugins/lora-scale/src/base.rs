//! Finds the weight that a LoRA module adapts.

use std::collections::HashMap;

use ckpt_audit_sdk::{Origin, Role, Run, Tensor};

use crate::adapter::Module;

/// Wrappers that a model has or lacks depending on the class that loads it.
const OPTIONAL_PARTS: &[&str] =
    &["model", "base_model", "transformer", "bert", "roberta", "distilbert", "vit", "gpt_neox", "unet", "processor"];

pub struct Base<'a> {
    /// Weights that the checkpoint itself holds beside its adapter, by module.
    beside: HashMap<&'a str, &'a Tensor>,
    separate: HashMap<String, &'a Tensor>,
    is_whole: bool,
}

/// kohya joins a module's path with underscores, so all paths are compared that way.
fn comparable(module: &str) -> String {
    let module = module.rsplit_once("base_model.model.").or(module.rsplit_once('/')).map_or(module, |(_, inner)| inner);
    let module = ["lora_unet_", "lora_transformer_", "lora_te_"]
        .iter()
        .find_map(|prefix| module.strip_prefix(prefix))
        .unwrap_or(module);
    module.split('.').filter(|part| !OPTIONAL_PARTS.contains(part)).collect::<Vec<_>>().join("_")
}

impl<'a> Base<'a> {
    pub fn find(run: &'a Run) -> Self {
        let mut base = Self { beside: HashMap::new(), separate: HashMap::new(), is_whole: run.is_whole(Origin::Base) };
        for tensor in run.tensors().iter().filter(|tensor| matches!(tensor.role, Role::Weight | Role::PackedBits)) {
            let endings = [".base_layer.weight", ".weight", ".qweight", ".weight_packed"];
            let Some(module) = endings.iter().find_map(|ending| tensor.name.strip_suffix(ending)) else { continue };
            match tensor.origin {
                Origin::Base => base.separate.insert(comparable(module), tensor),
                _ => base.beside.insert(module, tensor),
            };
        }
        base
    }

    /// Why a module may have no weight here through no fault of its own.
    pub fn lack(&self) -> Option<&'static str> {
        match (self.is_whole, self.separate.is_empty()) {
            (false, _) => Some("not all of the base was read"),
            (true, true) => Some("no --base"),
            (true, false) => None,
        }
    }

    pub fn weight_of(&self, module: &Module) -> Option<&'a Tensor> {
        let name = comparable(module.name);
        // A tied head is not saved.
        let tied = || {
            ["embed_tokens", "wte"]
                .iter()
                .find_map(|embedding| self.separate.get(*embedding))
                .filter(|_| name == "lm_head")
        };
        self.beside.get(module.name).or(self.separate.get(&name)).or_else(tied).copied()
    }
}

/// Whether B·A has the weight's shape. GPT-2's layers and embeddings store it transposed.
pub fn fits(a: &Tensor, b: &Tensor, weight: &Tensor) -> bool {
    let (outputs, inputs) = (b.shape[0], a.numel() / a.shape[0]);
    match weight.shape[..] {
        [rows, columns] if (rows, columns) == (inputs, outputs) => true,
        [rows, ..] => {
            rows == outputs
                && (weight.numel() == outputs.saturating_mul(inputs)
                    || weight.shape.len() > 2 && weight.shape[1] == a.shape[1])
        }
        [] => false,
    }
}
