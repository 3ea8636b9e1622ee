use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run};

use crate::trainables::{Trainables, is_captured, is_unscaled};

pub const RULE: Rule = Rule::new(
    "unscaled-fp16",
    "float16 autocast with no loss scale",
    "Under float16 autocast the backward pass is in float16 too, where gradients under 6e-8 become 0. A loss scaler \
     lifts them into range, and skips a step whose gradients overflow. Without one, small gradients vanish and one \
     overflow ruins the weights.\n\n\
     This is a warning. A fixed scale above 1 counts as a scale, and inference needs none.\n\n\
     Turn on the scaler, or autocast to bfloat16, which needs none.",
);

pub fn check(run: &Run, _: &Trainables, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    if !recipe.training {
        report.inapplicable(&RULE, "no training settings");
    } else if is_captured(run) && recipe.get("loss_scale").is_none() {
        report.inapplicable(&RULE, "no backward pass was captured");
    } else if report.needs(&RULE, recipe, &["autocast", "loss_scale"])
        && recipe.is("autocast", "float16")
        && is_unscaled(recipe)
    {
        let message = format!(
            "float16 autocast ({}) runs with no loss scale ({}), so small gradients vanish and an overflowing step is not skipped",
            recipe.cite("autocast"),
            recipe.cite("loss_scale"),
        );
        let finding = Finding::warning(&RULE, message)
            .fix("scale the loss")
            .evidence("loss_scale", recipe.value("loss_scale").clone());
        report.add(finding.change("loss_scale", "dynamic"));
    }
    Ok(())
}
