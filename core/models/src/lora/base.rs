//! Finds the weight that a LoRA module adapts by the likeness of their names, which serves for any layout and any model.

use std::collections::HashMap;

use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{Adapter, Fit, Origin, Role, Tensor};

use super::pairs::Pair;
use crate::names;
use crate::weights::folder;

/// Parts that a name has or lacks depending on the class that loads the model.
const OPTIONAL_PARTS: [&str; 7] =
    ["model", "base_model", "transformer", "text_model", "unet", "processor", "diffusion_model"];
/// How each component of a diffusers pipeline is prefixed: by diffusers, and by kohya.
const COMPONENTS: [(&str, &[&str]); 5] = [
    ("unet", &["unet.", "lora_unet_"]),
    ("transformer", &["transformer.", "lora_transformer_"]),
    ("text_encoder", &["text_encoder.", "lora_te_", "lora_te1_"]),
    ("text_encoder_2", &["text_encoder_2.", "lora_te2_"]),
    ("text_encoder_3", &["text_encoder_3.", "lora_te3_"]),
];
/// Names from a diffusion model's original code, which diffusers translates as it loads.
const ORIGINAL_NAMES: [&str; 7] = [
    "input_blocks",
    "middle_block",
    "output_blocks",
    "double_blocks",
    "single_blocks",
    "joint_blocks",
    "diffusion_model",
];

/// The module whose weight, or whose quantized weight, this is.
pub(super) fn module_of(tensor: &Tensor) -> Option<&str> {
    let mut endings = [".weight", ".qweight", ".weight_packed"].into_iter();
    let module = endings.find_map(|ending| tensor.plain_key().strip_suffix(ending));
    module.filter(|_| matches!(tensor.role, Role::Weight | Role::PackedBits) && tensor.position.is_none())
}

/// The folder of a pipeline that holds the model which a LoRA's tensor adapts.
pub fn component_of(key: &str) -> Option<&'static str> {
    COMPONENTS.iter().find(|(_, prefixes)| prefixes.iter().any(|it| key.starts_with(it))).map(|(name, _)| *name)
}

/// kohya joins a module's path with underscores, so all paths are compared that way.
fn comparable(module: &str) -> String {
    let mut prefixes = COMPONENTS.iter().flat_map(|(_, prefixes)| *prefixes);
    let module = prefixes.find_map(|prefix| module.strip_prefix(prefix)).unwrap_or(module);
    let module = module.strip_prefix("text_model_").unwrap_or(module);
    module.split('.').filter(|part| !OPTIONAL_PARTS.contains(part)).collect::<Vec<_>>().join("_")
}

/// Gives each module its weight, and its fit where that can be told.
pub(super) fn fit(tables: &Tables, pairs: &[Pair], adapter: &mut Adapter) {
    let component = |tensor: &Tensor| {
        let folder = folder(&tables.files[tensor.file])?.file_name()?;
        COMPONENTS.iter().map(|(name, _)| *name).find(|name| folder == *name)
    };
    let (mut beside, mut separate) = (HashMap::new(), HashMap::<_, HashMap<_, _>>::new());
    for (tensor, module) in tables.tensors.iter().filter_map(|tensor| Some((tensor, module_of(tensor)?))) {
        if tensor.origin == Origin::Subject {
            beside.insert((tensor.container(), module), tensor.index);
        } else {
            separate.entry(component(tensor)).or_default().insert(comparable(module), tensor.index);
        }
    }
    let is_whole = tables.is_whole(Origin::Base);
    let mut judged = HashMap::<_, Vec<_>>::new();
    for (place, (pair, lora)) in pairs.iter().zip(&mut adapter.modules).enumerate() {
        let weight = names::plain(&format!("{}.weight", pair.key())).into_owned();
        let module = weight.strip_suffix(".weight").unwrap_or(&weight);
        let named = component_of(pair.key()).filter(|_| adapter.config.is_none());
        let only =
            || separate.iter().next().filter(|(own, _)| separate.len() == 1 && (own.is_none() || named.is_none()));
        let denoiser = || [Some("unet"), Some("transformer")].iter().find_map(|name| separate.get(name));
        let is_for_denoiser = matches!(named, None | Some("unet" | "transformer"));
        let base = separate.get(&named).or_else(|| denoiser().filter(|_| is_for_denoiser)).or(only().map(|it| it.1));
        let in_base = |base: &HashMap<String, usize>| {
            let name = comparable(module);
            // A tied head is not saved, and a model without its head lacks the first part of every name.
            let tied = ["embed_tokens", "wte"].map(str::to_owned).into_iter().filter(|_| name == "lm_head");
            let headless = module.split_once('.').filter(|(_, inner)| inner.contains('.')).map(|it| comparable(it.1));
            [name.clone()].into_iter().chain(tied).chain(headless).find_map(|name| base.get(&name).copied())
        };
        let container = pair.first().map_or("", Tensor::container);
        lora.weight = beside.get(&(container, module)).copied().or(base.and_then(in_base));
        if lora.weight.is_some() {
            lora.fit = Fit::Fits;
        }
        if base.is_some() && is_whole {
            judged.entry(named).or_default().push(place);
        }
    }
    // A file may adapt several models, of which the base is only one, so only a file that fits nowhere is at fault.
    // diffusers' own keys say which model each is for.
    let fits_nowhere = adapter.modules.iter().all(|lora| lora.weight.is_none());
    let is_original = |pair: &Pair| ORIGINAL_NAMES.iter().any(|name| pair.key().contains(name));
    for (named, places) in judged {
        let is_translated = places.iter().any(|&place| is_original(&pairs[place]));
        let says_where = named.is_some() && separate.contains_key(&named) && pairs[places[0]].key().contains('.');
        for place in
            places.into_iter().filter(|_| adapter.config.is_some() || !is_translated && (fits_nowhere || says_where))
        {
            let lora = &mut adapter.modules[place];
            lora.fit = if lora.weight.is_some() { Fit::Fits } else { Fit::NoPlace };
        }
    }
}
