use ckpt_audit_sdk::{Finding, Origin, Report, Result, Rule, Run};

use crate::adapter::{Adapter, names, tensors};

pub const RULE: Rule = Rule::new(
    "unpaired",
    "An A matrix without its B, or a B without its A",
    "LoRA's update is the product of two matrices. PEFT leaves a missing one as it was initialised, so the module \
     loads with no update or with a random one.\n\n\
     This is an error. It is not checked when the other matrix may be in a shard that was not read.\n\n\
     Save the adapter again, and check any filter or renaming of its keys.",
);

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    for (lacks_b, present, absent) in [(true, "A", "B"), (false, "B", "A")] {
        let alone: Vec<_> =
            adapter.modules.iter().filter(|module| if lacks_b { module.b } else { module.a }.is_none()).collect();
        if alone.is_empty() {
            continue;
        }
        if !run.is_whole(Origin::Subject) {
            report.skip(&RULE, "not all of the weights were read");
            break;
        }
        let message = format!("LoRA's {present} matrix has no {absent} in {}", names(alone.iter().copied()));
        let fix = "save the adapter again, and check any filter or renaming of its keys";
        report.add(Finding::error(&RULE, message).fix(fix).evidence("modules", alone.len()).tensors(tensors(alone)));
    }
    Ok(())
}
