//! A change of settings, in the words of the user's own trainer.

use ckpt_audit_sdk::{Recipe, Source, Value};

use crate::frameworks::Framework;
use crate::keys::recipe_key_of;

/// What to type for each setting of `change` that is not in force already.
pub fn advise(recipe: &Recipe, change: &[(String, Value)]) -> Vec<String> {
    let framework = recipe.value("framework").as_str().and_then(Framework::named);
    let differs = |(key, value): &&(String, Value)| recipe.value(key) != value;
    change
        .iter()
        .filter(differs)
        .filter_map(|(key, value)| {
            in_their_file(recipe, key, value).or_else(|| in_their_trainer(recipe, framework, key, value))
        })
        .collect()
}

/// Where a config spells this very setting, that line is what to edit.
fn in_their_file(recipe: &Recipe, key: &str, value: &Value) -> Option<String> {
    let given = recipe.get(key).filter(|setting| setting.source == Source::Config)?;
    let name = given.spelling.rsplit('.').next()?.trim_start_matches('-').replace('-', "_");
    match (recipe_key_of(&name), name.as_str(), key) {
        (Some(spelled), ..) if spelled == key => Some(format!("at {} set {} to {value}", given.place, given.spelling)),
        (_, "fp16" | "enabled", "dtype" | "autocast") if value.as_str() == Some("bfloat16") => {
            Some(format!("at {} turn on bf16 in place of fp16", given.place))
        }
        (_, "fp16", "loss_scale") => Some(format!("at {} set {} to true", given.place, given.spelling)),
        (_, "vanilla_loss", "loss") => Some(format!("at {} remove {}", given.place, given.spelling)),
        _ => None,
    }
}

fn in_their_trainer(recipe: &Recipe, framework: Option<Framework>, key: &str, value: &Value) -> Option<String> {
    let has_switches = framework.is_some_and(|framework| framework != Framework::VideoChat2);
    let uses_trainer = framework.is_some_and(Framework::uses_trainer);
    let word = value.to_string();
    Some(match (key, word.as_str()) {
        ("dtype", "float16" | "bfloat16") if has_switches && recipe.flag("master_weights") => {
            format!("turn on {}", if word == "float16" { "fp16" } else { "bf16" })
        }
        ("dtype", _) => format!("load the model with dtype=torch.{word} and do not call .half()"),
        ("trainable_dtype", _) => {
            format!("before creating the optimizer, run p.data = p.data.to(torch.{word}) on each p that requires grad")
        }
        ("autocast", "none") => "turn autocast off".to_owned(),
        ("autocast", "bfloat16") if has_switches => "set bf16 to true".to_owned(),
        ("autocast", "float16") | ("loss_scale", "dynamic") if has_switches => "set fp16 to true".to_owned(),
        ("autocast", _) => format!("run the forward pass under torch.autocast(device, torch.{word})"),
        ("loss_scale", "none") => return None,
        ("loss_scale", "dynamic") => "scale the loss with torch.amp.GradScaler".to_owned(),
        ("master_weights", "true") => {
            "train under DeepSpeed or FSDP mixed precision, which keep float32 masters".to_owned()
        }
        ("attention", _) if framework == Some(Framework::OpenRlhf) && word == "sdpa" => "pass --flash_attn".to_owned(),
        ("attention", _) => format!("load the model with attn_implementation=\"{word}\""),
        ("lr", _) if uses_trainer => format!("set learning_rate to {word}"),
        ("eps", _) if uses_trainer => format!("set adam_epsilon to {word}"),
        ("batch_size", _) if uses_trainer => format!("set per_device_train_batch_size to {word}"),
        ("grad_accum", _) if uses_trainer => format!("set gradient_accumulation_steps to {word}"),
        ("lr" | "eps" | "fused" | "weight_decay", _) => format!("pass {key}={word} to the optimizer"),
        ("drop_empty", "true") => "filter out the rows that have no label".to_owned(),
        ("loss_reduction", "step") => "sum the loss and divide by the whole step's count of labels".to_owned(),
        ("order", "balanced") => "sample both classes into every batch".to_owned(),
        _ => format!("set {key} to {word}"),
    })
}
