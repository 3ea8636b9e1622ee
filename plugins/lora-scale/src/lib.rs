//! The `lora-scale` plugin: will this adapter load, and change its base by a sane amount?

#![forbid(unsafe_code)]

mod adapter;
mod base_mismatch;
mod delta_too_large;
mod extreme_scale;
mod key_layout;
mod merge;
mod missing_alpha;
mod missing_head;
mod no_adapter;
mod not_merged;
mod rank_mismatch;
#[cfg(test)]
mod tests;
mod unpaired;
mod untrained;
mod zero_norm;

use ckpt_audit_sdk::{Plugin, Report, Result, Rule, Run};

const NEED_TENSORS: &[Rule] = &[
    unpaired::RULE,
    rank_mismatch::RULE,
    missing_head::RULE,
    untrained::RULE,
    missing_alpha::RULE,
    delta_too_large::RULE,
    not_merged::RULE,
    key_layout::RULE,
];

pub struct LoraScale;

impl Plugin for LoraScale {
    const NAME: &str = "lora-scale";
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    const SUMMARY: &str = "Checks LoRA adapters against their config and base model";
    const RULES: &[Rule] = &[
        no_adapter::RULE,
        unpaired::RULE,
        rank_mismatch::RULE,
        base_mismatch::RULE,
        missing_head::RULE,
        untrained::RULE,
        extreme_scale::RULE,
        missing_alpha::RULE,
        delta_too_large::RULE,
        zero_norm::RULE,
        not_merged::RULE,
        key_layout::RULE,
    ];

    fn check(run: &Run, report: &mut Report) -> Result<()> {
        let adapter = adapter::Adapter::of(run);
        if adapter.modules.is_empty() {
            if let Some(tensor) = run.subjects().find(|tensor| tensor.name.ends_with(".lora_a")) {
                let layout = if run.files()[tensor.file].format == "gguf" { "GGUF" } else { "MLX" };
                report.skip_all(format!("the adapter is in {layout}'s layout, which is not read"));
            }
            // These also judge an adapter that is only described, or only planned.
            no_adapter::check(run, &adapter, report)?;
            base_mismatch::check(run, &adapter, report)?;
            extreme_scale::check(run, &adapter, report)?;
            zero_norm::check(run, &adapter, report)?;
            if run.plan().adapter.planned.is_none() {
                report.inapplicable_all("no LoRA adapter");
            }
            NEED_TENSORS.iter().for_each(|rule| report.inapplicable(rule, "no LoRA tensors"));
            return Ok(());
        }
        [
            no_adapter::check,
            unpaired::check,
            rank_mismatch::check,
            base_mismatch::check,
            missing_head::check,
            untrained::check,
            extreme_scale::check,
            missing_alpha::check,
            delta_too_large::check,
            zero_norm::check,
            not_merged::check,
            key_layout::check,
        ]
        .iter()
        .try_for_each(|check| check(run, &adapter, report))
    }
}
