use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{Finding, Report, Result, Rule, RuleOption, Run};

use crate::adapter::{Adapter, names, tensors};

pub const RULE: Rule = Rule::new(
    "extreme-scale",
    "LoRA's scale is 0 or above 16",
    "The update is B·A times alpha / r, or alpha / sqrt(r) under rsLoRA. Usual scales lie between 1/128 and 4. At \
     0 the adapter does nothing and gets no gradient. A large one acts like a far larger learning rate, and can \
     overflow float16.\n\n\
     A scale of 0, or one whose magnitude is above `limit`, is a warning. A saved adapter is judged by the \
     alpha that was saved with it, whatever a launch script says, and one that is only planned by the recipe.\n\n\
     For a new adapter set alpha to r or twice r. For a trained one, restore the alpha that it was trained with.",
)
.options(&[&LIMIT]);

const LIMIT: RuleOption<f64> = RuleOption::new("limit", "The largest scale that passes", 16.0);

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    let limit = run.option(&RULE, &LIMIT);
    let is_extreme = |scale: f64| scale == 0.0 || !(-limit..=limit).contains(&scale);
    let planned = run.plan().adapter.planned.as_ref();
    if planned.is_some()
        && adapter.config.is_none()
        && !report.needs(&RULE, recipe, &["lora_r", "lora_alpha", "lora_rslora"])
    {
        return Ok(());
    }
    let scaled =
        || adapter.modules.iter().map(|module| (&**module, module.saved_rank())).chain(planned.map(|it| (it, it.rank)));
    if scaled().all(|(lora, _)| lora.scale().is_none()) {
        report.inapplicable(&RULE, "alpha or the rank is unknown");
    }
    let mut judged = scaled().filter_map(|(lora, rank)| Some((lora, lora.alpha?, rank?, lora.scale()?)));
    let Some((first, alpha, rank, scale)) = judged.find(|(.., scale)| is_extreme(*scale)) else { return Ok(()) };

    let extreme: Vec<_> = adapter.modules.iter().filter(|module| module.scale().is_some_and(is_extreme)).collect();
    let place = if extreme.len() == adapter.modules.len() {
        String::new()
    } else {
        format!(" in {}", names(extreme.iter().copied()))
    };
    let effect = if scale == 0.0 { "the adapter does nothing" } else { "every update is magnified that much" };
    let root = if first.divisor == Some(rank as f64) { "" } else { ", under rsLoRA," };
    let message = format!(
        "alpha = {} ({}) at rank {rank}{root} gives a scale of {}{place}, so {effect}",
        number(alpha),
        first.alpha_place,
        number(scale)
    );
    let finding = Finding::warning(&RULE, message)
        .fix("restore the alpha that it was trained with or, for a new adapter, use a usual one");
    let finding = finding.evidence("scale", scale).tensors(tensors(extreme));
    let usual_alpha = (2.0 * rank as f64).min((limit * first.divisor.unwrap_or(1.0)).floor()).max(1.0);
    let is_from_recipe = recipe.value("lora_alpha").as_f64() == Some(alpha);
    report.add(if is_from_recipe { finding.change("lora_alpha", usual_alpha) } else { finding });
    Ok(())
}
