use ckpt_audit_sdk::{File, Finding, Report, Result, Rule, Run};

use crate::adapter::{Adapter, names};

pub const RULE: Rule = Rule::new(
    "unpaired",
    "An A matrix without its B, or a B without its A",
    "LoRA's update is the product of two matrices. PEFT leaves a missing one as it was initialised, so the module \
     loads with no update or with a random one.\n\n\
     Save the adapter again, and check any filter or renaming of its keys.",
);

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    // The other half may be in a shard that was not read.
    let has_index = run.files().iter().any(|file| file.name().contains(".index."));
    if run.files().iter().any(|file| File::is_damaged(file) || file.name().contains("-of-") && !has_index) {
        return Ok(());
    }
    for (lacks_b, present, absent) in [(true, "A", "B"), (false, "B", "A")] {
        let alone: Vec<_> =
            adapter.modules.iter().filter(|module| if lacks_b { module.b } else { module.a }.is_none()).collect();
        if !alone.is_empty() {
            let message = format!("LoRA's {present} matrix has no {absent} in {}", names(alone.iter().copied()));
            let finding = Finding::error(&RULE, message)
                .fix("save the adapter again, and check any filter or renaming of its keys");
            report.add(
                finding.evidence("modules", alone.len()).tensors(alone.iter().flat_map(|module| module.tensors())),
            );
        }
    }
    Ok(())
}
