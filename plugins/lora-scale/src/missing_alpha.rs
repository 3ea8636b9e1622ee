use std::collections::BTreeSet;

use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run};

use crate::adapter::{Adapter, Module, tensors};

pub const RULE: Rule = Rule::new(
    "missing-alpha",
    "Mixed ranks, and no alpha anywhere",
    "With no alpha in the tensors, the header or a config, a loader has to guess the scale. With one rank a wrong \
     guess only changes the adapter's strength. With several, loaders guess differently, and modules are scaled \
     against each other.\n\n\
     Several ranks with no alpha are a warning. One rank with no alpha is healthy.\n\n\
     Save adapter_config.json or the alpha tensors with the adapter.",
);

pub fn check(_: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    let ranks: BTreeSet<_> = adapter.modules.iter().filter_map(Module::saved_rank).collect();
    if ranks.is_empty() {
        report.inapplicable(&RULE, "no module has a rank");
    }
    let has_alpha = adapter.modules.iter().any(|module| module.alpha.is_some());
    if ranks.len() > 1 && !has_alpha {
        let message = format!(
            "the adapter has ranks {} and no alpha, so each loader will guess the modules' scales",
            list(&ranks, 6)
        );
        let finding = Finding::warning(&RULE, message)
            .fix("save its config or alpha tensors with it, or give the value with --set lora_alpha=ALPHA");
        report.add(finding.evidence("ranks", Vec::from_iter(ranks)).tensors(tensors(&adapter.modules)));
    }
    Ok(())
}
