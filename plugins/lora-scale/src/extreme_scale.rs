use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{Finding, Report, Result, Rule, RuleOption, Run};

use crate::adapter::{Adapter, names, tensors};

pub const RULE: Rule = Rule::new(
    "extreme-scale",
    "LoRA's scale is 0 or above 16",
    "The update is B·A times alpha / r, or alpha / sqrt(r) under rsLoRA. Usual scales lie between 1/128 and 4. At \
     0 the adapter does nothing and gets no gradient. A large one acts like a far larger learning rate, and can \
     overflow float16.\n\n\
     A scale of 0, or one whose magnitude is above `limit`, is a warning. An adapter that is only planned is \
     judged by the recipe.\n\n\
     For a new adapter set alpha to r or twice r. For a trained one, restore the alpha that it was trained with.",
)
.options(&[&LIMIT]);

const LIMIT: RuleOption<f64> = RuleOption::new("limit", "The largest scale that passes", 16.0);

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    let limit = run.option(&RULE, &LIMIT);
    let is_extreme = |scale: f64| scale == 0.0 || !(-limit..=limit).contains(&scale);
    let extreme: Vec<_> =
        adapter.modules.iter().filter(|module| adapter.scale(module).is_some_and(is_extreme)).collect();
    let planned =
        recipe.value("lora_alpha").as_f64().zip(recipe.value("lora_r").as_u64()).filter(|_| adapter.modules.is_empty());
    if planned.is_none() && adapter.modules.iter().all(|module| adapter.scale(module).is_none()) {
        report.inapplicable(&RULE, "alpha or the rank is unknown");
    }
    let Some((alpha, rank)) = extreme.first().and_then(|module| module.alpha.zip(module.rank())).or(planned) else {
        return Ok(());
    };
    let scale = adapter.scale_of(alpha, rank);
    if !is_extreme(scale) {
        return Ok(());
    }

    let is_from_recipe = recipe.value("lora_alpha").as_f64() == Some(alpha);
    let cause = if is_from_recipe { format!(" ({})", recipe.cite("lora_alpha")) } else { String::new() };
    let place = if extreme.len() == adapter.modules.len() {
        String::new()
    } else {
        format!(" in {}", names(extreme.iter().copied()))
    };
    let effect = if scale == 0.0 { "the adapter does nothing" } else { "every update is magnified that much" };
    let message = format!(
        "alpha = {}{cause} at rank {rank} gives a scale of {}{place}, so {effect}",
        number(alpha),
        number(scale)
    );
    let finding = Finding::warning(&RULE, message)
        .fix("restore the alpha that it was trained with or, for a new adapter, use a usual one");
    let finding = finding.evidence("scale", scale).tensors(tensors(extreme));
    let usual_alpha = (2.0 * rank as f64).min((limit / adapter.scale_of(1.0, rank)).floor()).max(1.0);
    report.add(if is_from_recipe { finding.change("lora_alpha", usual_alpha) } else { finding });
    Ok(())
}
