use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run};

use crate::adapter::{Adapter, names};

pub const RULE: Rule = Rule::new(
    "extreme-scale",
    "LoRA's scale is 0 or above 16",
    "The update is B·A times alpha / r, or alpha / sqrt(r) under rsLoRA. Usual scales lie between 1/128 and 4. At 0 \
     the adapter does nothing and gets no gradient. Above 16 it acts like a far larger learning rate, and can \
     overflow float16. An adapter that is only planned is judged by the recipe.\n\n\
     For a new adapter set alpha to r or twice r. For a trained one, restore the alpha that it was trained with.",
);

const LARGEST: f64 = 16.0;

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    let is_extreme = |scale: f64| scale == 0.0 || !(-LARGEST..=LARGEST).contains(&scale);
    let extreme: Vec<_> =
        adapter.modules.iter().filter(|module| adapter.scale(module).is_some_and(is_extreme)).collect();
    let planned =
        recipe.value("lora_alpha").as_f64().zip(recipe.value("lora_r").as_u64()).filter(|_| adapter.modules.is_empty());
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
    let finding = finding.evidence("scale", scale).tensors(extreme.iter().flat_map(|module| module.tensors()));
    report.add(if is_from_recipe { finding.change("lora_alpha", 2.0 * rank as f64) } else { finding });
    Ok(())
}
