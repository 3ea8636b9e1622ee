//! The settings that diffusers and kohya keep in a LoRA file's header.

use ckpt_audit_sdk::{File, Value};

/// The file's settings under PEFT's keys, each after the prefix of the modules that they are for, longest first.
pub(super) fn settings(file: &File) -> Vec<(String, Value)> {
    let header = &file.metadata;
    let mut found: Vec<(String, Vec<(String, Value)>)> = Vec::new();
    let text = header.get("lora_adapter_metadata").as_str().unwrap_or_default();
    // A pipeline's file has `unet.lora_alpha`, and a single model's `lora_alpha`.
    for (key, value) in ckpt_audit_formats::json::parse(text).unwrap_or_default().entries() {
        let (prefix, key) = key.split_at(key.rfind('.').map_or(0, |dot| dot + 1));
        let place = found.iter().position(|(known, _)| known == prefix).unwrap_or(found.len());
        if place == found.len() && place < MOST_COMPONENTS {
            found.push((prefix.to_owned(), Vec::new()));
        }
        found.get_mut(place).into_iter().for_each(|(_, entries)| entries.push((key.to_owned(), value.clone())));
    }
    let alpha = ["ss_network_alpha", "lora_alpha"].iter().find_map(|key| header.get(key).as_str()?.parse::<f64>().ok());
    found.extend(alpha.map(|alpha| (String::new(), vec![("lora_alpha".to_owned(), alpha.into())])));
    found.sort_by_key(|(prefix, _)| std::cmp::Reverse(prefix.len()));
    found.into_iter().map(|(prefix, entries)| (prefix, Value::Map(entries))).collect()
}

/// More than any pipeline has.
const MOST_COMPONENTS: usize = 16;
