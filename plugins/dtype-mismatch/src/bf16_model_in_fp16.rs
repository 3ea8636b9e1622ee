use ckpt_audit_sdk::text::percent;
use ckpt_audit_sdk::{Dtype, Finding, Report, Result, Rule, Run};

use crate::trainables::{Trainables, cast_by, is_captured, weights};

pub const RULE: Rule = Rule::new(
    "bf16-model-in-fp16",
    "A bfloat16 model is run in float16",
    "Nothing kept a model that was trained in bfloat16 from growing activations past 65504, the largest float16. Its \
     weights may all fit while one layer's output does not. It is a warning when over half of the weights are \
     stored as bfloat16 and the recipe loads or autocasts them to float16.\n\n\
     Use bfloat16 or, on a GPU without it, float32.",
);

pub fn check(run: &Run, trainables: &Trainables, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    if !report.needs(&RULE, recipe, &["dtype", "autocast"]) {
        return Ok(());
    }
    let keys: Vec<_> = ["dtype", "autocast"].into_iter().filter(|key| cast_by(run, key) == Some(Dtype::F16)).collect();
    let elements = |only: Option<Dtype>| {
        weights(run).filter(|t| only.is_none_or(|dtype| t.dtype == dtype)).map(|t| t.numel() as f64).sum::<f64>()
    };
    let share = elements(Some(Dtype::BF16)) / elements(None);
    if recipe.get("dtype").or(recipe.get("autocast")).is_none() {
        report.inapplicable(&RULE, "no setting names a dtype");
    }
    // A captured step leaves out the frozen matrices, and says what most weights are.
    let is_bf16 = if is_captured(run) {
        recipe.is("dtype", "bfloat16") || share > 0.5 && cast_by(run, "dtype").is_some()
    } else {
        share > 0.5
    };
    if let Some(first) = keys.first().filter(|_| is_bf16) {
        let (stored, cause) = (if is_captured(run) { "most".to_owned() } else { percent(share) }, recipe.cite(first));
        let message = format!(
            "{stored} of the weights are stored as bfloat16 and will run in float16 ({cause}), where activations past 65504 overflow"
        );
        let finding = Finding::warning(&RULE, message).fix("compute in bfloat16").evidence("share", share);
        // Weights that train would lose their updates in bfloat16, so only the arithmetic should move there.
        let trains_them = run.plan().master_dtype.is_none() && trainables.all.iter().any(|t| t.set_by == Some("dtype"));
        report.add(match trains_them && *first == "dtype" {
            true => finding.change("dtype", "float32").change("autocast", "bfloat16"),
            false => keys.iter().fold(finding, |finding, key| finding.change(key, "bfloat16")),
        });
    }
    Ok(())
}
