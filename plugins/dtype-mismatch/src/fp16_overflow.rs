use ckpt_audit_sdk::text::{fold_names, number};
use ckpt_audit_sdk::{Dtype, Finding, Report, Result, Role, Rule, Run, Tensor};

use crate::trainables::{Trainables, cast_by, is_lora};

pub const RULE: Rule = Rule::new(
    "fp16-overflow",
    "A value beyond 65504 that the recipe casts to float16",
    "65504 is the largest float16, and anything beyond it becomes infinity. Loading the model as float16 casts every \
     weight and running statistic; float16 autocast casts the matrices.\n\n\
     This is an error. Such values are healthy in a model that stays in float32 or bfloat16, and in masks.\n\n\
     Use bfloat16, which has float32's range.",
);

const LARGEST: f64 = 65504.0;

pub fn check(run: &Run, trainables: &Trainables, report: &mut Report) -> Result<()> {
    let peak = |tensor: &Tensor| tensor.stats.map_or(0.0, |stats| stats.max_abs());
    let is_model_state = |t: &Tensor| t.dtype.is_float() && (t.role == Role::Weight || t.name.contains("running_"));
    let keys = ["dtype", "trainable_dtype", "autocast"];
    let has_large = run.tensors().iter().any(|tensor| is_model_state(tensor) && peak(tensor) > LARGEST);
    let is_unresolved = |key: &&str| run.recipe().unresolved.iter().any(|setting| setting.key == *key);
    if has_large && !report.needs(&RULE, run.recipe(), &keys) {
        return Ok(());
    } else if keys.iter().all(|key| run.recipe().get(key).is_none() && !is_unresolved(key)) {
        report.inapplicable(&RULE, "no setting names a dtype");
    }
    for key in keys.into_iter().filter(|key| cast_by(run, key) == Some(Dtype::F16)) {
        let is_cast = |tensor: &Tensor| match key {
            "dtype" => true,
            "trainable_dtype" => is_lora(tensor) || !trainables.is_adapter,
            _ => tensor.shape.len() >= 2 && !tensor.name.contains("embed"),
        };
        let over: Vec<_> =
            run.tensors().iter().filter(|t| is_model_state(t) && peak(t) > LARGEST && is_cast(t)).collect();
        let Some(largest) = over.iter().map(|tensor| peak(tensor)).reduce(f64::max) else { continue };
        let (names, cause) = (fold_names(over.iter().map(|tensor| &tensor.name)), run.recipe().cite(key));
        let message =
            format!("values reach {} in {names}, and become infinite when cast to float16 ({cause})", number(largest));
        let finding = Finding::error(&RULE, message).fix("use a dtype with float32's range").tensors(over);
        report.add(
            finding.evidence("max_abs", largest).change(key, if key == "autocast" { "bfloat16" } else { "float32" }),
        );
        break;
    }
    Ok(())
}
