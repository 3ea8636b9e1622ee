use ckpt_audit_sdk::text::fold_names;
use ckpt_audit_sdk::{Dtype, Finding, Report, Result, Role, Rule, Run, Tensor};

use crate::trainables::{Trainables, cast_by, weights};

pub const RULE: Rule = Rule::new(
    "half-norm-in-quantized",
    "A quantized model is to be trained with float16 norms",
    "Loading in 8 or 4 bits leaves the norms, and the activations between layers, in float16. Large activations \
     overflow there, which shows as a NaN loss, or during sampling as \"probability tensor contains inf, nan\".\n\n\
     This is a warning, and a note when an adapter trains and nothing says whether the model is quantized. float32 \
     and bfloat16 norms are healthy, and so is a quantized model that is not to be trained.\n\n\
     Call peft's prepare_model_for_kbit_training, which casts the norms to float32.",
);

pub fn check(run: &Run, trainables: &Trainables, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    let is_norm = |t: &Tensor| {
        t.shape.len() == 1
            && t.key().to_lowercase().split('.').any(|part| part.contains("norm") || part.starts_with("ln"))
    };
    let norms: Vec<_> =
        weights(run).filter(|t| is_norm(t) && cast_by(run, "dtype").unwrap_or(t.dtype) == Dtype::F16).collect();
    if !recipe.training {
        report.inapplicable(&RULE, "no training settings");
    } else if !weights(run).any(is_norm) && !recipe.is("quantize", "none") {
        report.inapplicable(&RULE, "no norms");
    }
    let is_packed = run.tensors().iter().any(|tensor| tensor.role == Role::PackedBits && tensor.position.is_none());
    let needed = [("dtype", is_packed || recipe.get("quantize").is_some()), ("quantize", !norms.is_empty())];
    let needed: Vec<_> = needed.into_iter().filter_map(|(key, is_needed)| is_needed.then_some(key)).collect();
    if !recipe.training || recipe.is("quantize", "none") || !report.needs(&RULE, recipe, &needed) || norms.is_empty() {
        return Ok(());
    }
    let names = fold_names(norms.iter().map(|tensor| &tensor.name));
    if recipe.get("quantize").is_some() || is_packed {
        let cause = recipe.get("quantize").map_or("as stored".to_owned(), |setting| setting.cite());
        let message = format!(
            "the model is quantized ({cause}) and its norms stay float16, where large activations overflow: {names}"
        );
        let fix = "call peft's prepare_model_for_kbit_training, or keep what is not quantized in float32";
        report.add(Finding::warning(&RULE, message).fix(fix).tensors(norms).change("dtype", "float32"));
    } else if trainables.is_adapter {
        let message = "the norms are float16, and nothing says whether the script quantizes the model";
        report.add(
            Finding::note(&RULE, message)
                .fix("if it passes load_in_8bit or load_in_4bit, add --set quantize=int8 or --set quantize=nf4"),
        );
    }
    Ok(())
}
