//! A change of settings, in the words of the user's own trainer.

use ckpt_audit_sdk::{Recipe, Source, Value};

use crate::frameworks::Framework;
use crate::keys::recipe_key_of;

/// What to type for each setting of `change` that is not in force already.
pub fn advise(recipe: &Recipe, change: &[(String, Value)]) -> Vec<String> {
    let mut steps = Vec::new();
    for (key, value) in change.iter().filter(|(key, value)| recipe.value(key) != value) {
        let word = value.to_string();
        let step = in_their_file(recipe, key, value)
            .or_else(|| in_their_framework(recipe, key, &word))
            .unwrap_or_else(|| in_pytorch(key, &word));
        if !step.is_empty() && !steps.contains(&step) {
            steps.push(step);
        }
    }
    steps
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

/// The advice of the framework, or of those that it runs on. Empty advice says that it has no such setting.
fn in_their_framework(recipe: &Recipe, key: &str, word: &str) -> Option<String> {
    let framework = recipe.value("framework").as_str().and_then(Framework::named)?;
    let is_deepspeeds = recipe.flag("master_weights") && key != "loss_scale" || key == "master_dtype";
    let beneath = [
        is_deepspeeds.then_some(Framework::DeepSpeed),
        framework.facts().uses_trainer.then_some(Framework::Transformers),
    ];
    let mut advice = [framework].into_iter().chain(beneath.into_iter().flatten()).flat_map(|it| it.facts().advice);
    let (.., text) = advice.find(|(known, value, _)| *known == key && ["*", word].contains(value))?;
    Some(text.replace("{}", word))
}

fn in_pytorch(key: &str, word: &str) -> String {
    match (key, word) {
        ("dtype", _) => format!("load the model with dtype=torch.{word} and do not call .half()"),
        ("trainable_dtype", _) => {
            format!("before creating the optimizer, run p.data = p.data.to(torch.{word}) on each p that requires grad")
        }
        ("autocast", "none") => "turn autocast off".to_owned(),
        ("autocast", _) => format!("run the forward pass under torch.autocast(device, torch.{word})"),
        ("loss_scale", "none") => String::new(),
        ("loss_scale", "dynamic") => "scale the loss with torch.amp.GradScaler".to_owned(),
        ("master_weights", "true") => {
            "train under DeepSpeed or FSDP mixed precision, which keep float32 masters".to_owned()
        }
        ("attention", _) => format!("load the model with attn_implementation=\"{word}\""),
        ("lr" | "eps" | "fused" | "weight_decay", _) => format!("pass {key}={word} to the optimizer"),
        ("warmup", _) => format!("raise the rate from 0 over the first {word} steps or more"),
        ("max_grad_norm", _) => format!("call torch.nn.utils.clip_grad_norm_(parameters, {word}) before the update"),
        ("float32_modules", _) => {
            format!("keep {word} in float32, with autocast off: cast its inputs up, and its outputs back")
        }
        ("drop_rows", _) => "mend those rows or filter them out; others like them will break the same way".to_owned(),
        ("drop_empty", "true") => "filter out the rows that have no label".to_owned(),
        ("loss_reduction", "step") => "sum the loss and divide by the whole step's count of labels".to_owned(),
        ("order", "balanced") => "sample both classes into every batch".to_owned(),
        _ => format!("set {key} to {word}"),
    }
}
