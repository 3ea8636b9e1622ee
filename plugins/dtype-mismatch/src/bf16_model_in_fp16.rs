use ckpt_audit_sdk::text::percent;
use ckpt_audit_sdk::{Dtype, Finding, Report, Result, Rule, Run};

use crate::trainables::{Trainables, weights};

pub const RULE: Rule = Rule::new(
    "bf16-model-in-fp16",
    "A bfloat16 model is run in float16",
    "Nothing kept a model that was trained in bfloat16 from growing activations past 65504, the largest float16. Its \
     weights may all fit while one layer's output does not. The rule fires when most weights are stored as bfloat16 \
     and the recipe loads or autocasts them to float16.\n\n\
     Use bfloat16 or, on a GPU without it, float32.",
);

pub fn check(run: &Run, trainables: &Trainables, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    let keys: Vec<_> = ["dtype", "autocast"].into_iter().filter(|key| recipe.dtype(key) == Some(Dtype::F16)).collect();
    let elements = |only: Option<Dtype>| {
        weights(run).filter(|t| only.is_none_or(|dtype| t.dtype == dtype)).map(|t| t.numel() as f64).sum::<f64>()
    };
    let share = elements(Some(Dtype::BF16)) / elements(None);
    if let Some(first) = keys.first().filter(|_| share > 0.5) {
        let (stored, cause) = (percent(share), recipe.cite(first));
        let message = format!(
            "{stored} of the weights are stored as bfloat16 and will run in float16 ({cause}), where activations past 65504 overflow"
        );
        let finding = Finding::warning(&RULE, message).fix("compute in bfloat16").evidence("share", share);
        // Weights that train would lose their updates in bfloat16, so only the arithmetic should move there.
        let trains_them = !recipe.flag("master_weights") && trainables.all.iter().any(|t| t.set_by == Some("dtype"));
        report.add(match trains_them && *first == "dtype" {
            true => finding.change("dtype", "float32").change("autocast", "bfloat16"),
            false => keys.iter().fold(finding, |finding, key| finding.change(key, "bfloat16")),
        });
    }
    Ok(())
}
