use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run, Tensor};

use crate::adapter::{Adapter, Module, names, tensors};

pub const RULE: Rule = Rule::new(
    "rank-mismatch",
    "The rank differs from the config, or between A and B",
    "The config's r, or its rank_pattern, sizes the matrices that the saved ones are loaded into, and sets their \
     scale. A mismatch stops the load, or leaves the adapter out when mismatched sizes are ignored.\n\n\
     Either difference is an error. Stacked experts and loralib's merged layers, whose ranks are multiples, are \
     healthy.\n\n\
     Use the config that was saved with the adapter, or set r to the tensors' rank.",
);

pub fn check(_: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    if adapter.modules.iter().all(|module| module.pair().is_none()) {
        report.inapplicable(&RULE, "no module has both of its matrices");
    }
    let is_torn =
        |module: &&Module| module.saved_rank().is_none() && module.pair().is_some_and(|(a, b)| !is_merged(a, b));
    let torn: Vec<_> = adapter.modules.iter().filter(is_torn).collect();
    if let Some((a, b)) = torn.first().and_then(|module| module.pair()) {
        let message =
            format!("A has rank {} and B has rank {} in {}", a.shape[0], b.shape[1], names(torn.iter().copied()));
        let finding =
            Finding::error(&RULE, message).fix("save the adapter again: these matrices come from different runs");
        report.add(finding.evidence("rank_a", a.shape[0]).evidence("rank_b", b.shape[1]).tensors(tensors(torn)));
    }

    let ranks = adapter.modules.iter().filter_map(|module| Some((module, module.saved_rank()?, module.rank?)));
    let (differing, agreeing): (Vec<_>, Vec<_>) = ranks.partition(|(_, rank, configured)| rank != configured);
    // A training config may describe only one of a checkpoint's several adapters.
    let is_binding = !adapter.stacks_experts() && (adapter.config.is_some() || agreeing.is_empty());
    if let Some(&(first, rank, configured)) = differing.first().filter(|_| is_binding) {
        let (modules, cause) = (names(differing.iter().map(|(module, ..)| *module)), &first.rank_place);
        let message =
            format!("the config gives rank {configured} ({cause}), but the tensors have rank {rank} in {modules}");
        let mut finding =
            Finding::error(&RULE, message).fix("use the config that was saved with this adapter, or correct its rank");
        if agreeing.is_empty() && differing.iter().all(|(_, other, _)| *other == rank) {
            finding = finding.change("lora_r", rank);
        }
        report.add(
            finding
                .evidence("rank", rank)
                .evidence("configured", configured)
                .tensors(tensors(differing.iter().map(|(module, ..)| *module))),
        );
    }
    Ok(())
}

/// loralib's MergedLinear stacks the A matrices of query and value over one grouped B.
fn is_merged(a: &Tensor, b: &Tensor) -> bool {
    a.shape[0].is_multiple_of(b.shape[1]) && (b.shape.len() > 2 || !b.name.ends_with("weight"))
}
