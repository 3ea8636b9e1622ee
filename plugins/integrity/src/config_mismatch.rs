use std::collections::{BTreeMap, BTreeSet};

use ckpt_audit_sdk::text::{fold_names, list, split_layer};
use ckpt_audit_sdk::{Finding, Report, Result, Role, Rule, Run, Tensor};

use crate::model::Model;
use crate::placeholder_tensor::is_placeholder;

pub const RULE: Rule = Rule::new(
    "config-mismatch",
    "Shapes or layers disagree with config.json",
    "from_pretrained builds the model from config.json and then loads the weights. Another shape stops it, and a \
     missing layer is left random. Resizing the embedding and then copying the old config is the usual cause.\n\n\
     A difference is an error. Every linear layer is checked for Llama, Mistral, Qwen, Gemma, Granite and SmolLM; \
     the vocabulary and the number of layers also for GPT-2, GPT-NeoX, Phi-3, BERT and RoBERTa; and the vocabulary \
     for T5, BART and Whisper. A model with code of its own is not judged.\n\n\
     Use the config that was saved with these weights.",
);

const LAYERS_CHECKED: &[&str] = &["gpt2", "gpt_neox", "phi3", "bert", "roberta", "xlm-roberta", "distilbert"];
const VOCABULARY_CHECKED: &[&str] = &["t5", "bart", "whisper"];

/// A size that the config implies, with the keys that it comes from.
type Expected = Option<(u64, String)>;

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let has_layers = |model: &Model| model.is_llama_like() || LAYERS_CHECKED.contains(&model.model_type);
    let is_known = |model: &Model| has_layers(model) || VOCABULARY_CHECKED.contains(&model.model_type);
    let (known, unknown): (Vec<_>, Vec<_>) = Model::all(run).partition(is_known);
    if known.is_empty() {
        let unknown = unknown.first().map(|model| format!("the model type {} is not known", model.model_type));
        report
            .inapplicable(&RULE, unknown.as_deref().unwrap_or("no config.json of a standard model beside the weights"));
    }
    for model in known {
        let wrong = wrong_shapes(&model);
        let mut problems: Vec<_> = (wrong.iter())
            .map(|((says, found), tensors)| {
                format!("{says}, but the size is {found} in {}", fold_names(tensors.iter().map(|t| &t.name)))
            })
            .collect();
        problems.extend(wrong_layers(&model).filter(|_| has_layers(&model)));
        if !problems.is_empty() {
            problems.truncate(3);
            let finding = Finding::error(&RULE, format!("config.json gives {}", problems.join("; ")));
            let fix = "use the config.json that was saved with these weights, or correct it";
            report.add(finding.fix(fix).file(model.config_file).tensors(wrong.into_values().flatten()));
        }
    }
    Ok(())
}

fn wrong_shapes<'a>(model: &Model<'a>) -> BTreeMap<(String, u64), Vec<&'a Tensor>> {
    let size = |key: &str| model.config.get(key).as_u64().map(|size| (size, format!("{key} = {size}")));
    let hidden = size("hidden_size").or(size("n_embd")).or(size("d_model"));
    let heads_of = |key: &str| -> Expected {
        let (heads, derived) = (size(key)?.0, hidden.as_ref()?.0.checked_div(size("num_attention_heads")?.0));
        let takes_default = model.model_type == "qwen3" || model.model_type.starts_with("gemma");
        let width = model.config.get("head_dim").as_u64().or(derived.filter(|_| !takes_default))?;
        Some((heads.checked_mul(width)?, format!("{key} = {heads} of width {width}")))
    };
    let (vocabulary, inner) = (size("vocab_size"), size("intermediate_size"));
    let (queries, keys) = (heads_of("num_attention_heads"), heads_of("num_key_value_heads"));

    let mut wrong: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let embedding = model.embedding().map(|tensor| tensor.index);
    for &tensor in model.tensors.iter().filter(|t| t.role == Role::Weight && t.shape.len() == 2 && !is_placeholder(t)) {
        let expected = match tensor.name.strip_suffix(".weight").and_then(|module| module.rsplit('.').next()) {
            _ if Some(tensor.index) == embedding => [&vocabulary, &hidden],
            _ if !model.is_llama_like() => continue,
            Some("lm_head") => [&vocabulary, &hidden],
            Some("q_proj") => [&queries, &hidden],
            Some("k_proj" | "v_proj") => [&keys, &hidden],
            Some("o_proj") => [&hidden, &queries],
            Some("gate_proj" | "up_proj") => [&inner, &hidden],
            Some("down_proj") => [&hidden, &inner],
            _ => continue,
        };
        // Multimodal models often keep their language model's type, and their other towers have other widths.
        if tensor.name.contains("vis") || tensor.name.contains("audio") {
            continue;
        }
        let mut sizes =
            expected.iter().zip(&tensor.shape).filter_map(|(expected, found)| Some((expected.as_ref()?, *found)));
        if let Some(((_, says), found)) = sizes.find(|((wanted, _), found)| wanted != found) {
            wrong.entry((says.clone(), found)).or_default().push(tensor);
        }
    }
    wrong
}

fn wrong_layers(model: &Model) -> Option<String> {
    let (key, wanted) = ["num_hidden_layers", "n_layer", "n_layers"]
        .iter()
        .find_map(|key| Some((key, model.config.get(key).as_u64()?)))?;
    let stacks = ["model.layers.", "layers.", "transformer.h.", "h.", "gpt_neox.layers."];
    let is_stack = |before: &str| {
        stacks.contains(&before) || before.ends_with("encoder.layer.") || before.ends_with("transformer.layer.")
    };
    let layers =
        model.tensors.iter().filter_map(|tensor| split_layer(&tensor.name)).filter(|(before, ..)| is_stack(before));
    let found: BTreeSet<u64> = layers.map(|(_, layer, _)| layer).collect();
    let last = *found.last()?;
    let absent: Vec<_> = (0..wanted.min(10_000)).filter(|layer| model.is_whole && !found.contains(layer)).collect();
    match absent.is_empty() {
        _ if last >= wanted => Some(format!("{key} = {wanted}, but the weights go up to layer {last}")),
        false => Some(format!("{key} = {wanted}, but the weights lack layer {}", list(absent, 5))),
        true => None,
    }
}
