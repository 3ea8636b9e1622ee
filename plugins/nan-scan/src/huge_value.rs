use ckpt_audit_sdk::text::{fold_names, number};
use ckpt_audit_sdk::{Finding, Report, Result, Role, Rule, Run, Tensor};

use crate::meant;

pub const RULE: Rule = Rule::new(
    "huge-value",
    "A weight beyond 1e6",
    "Trained weights stay far below 1e6: t5-small, which is known for large ones, peaks at 792. A larger value means \
     that training diverged, that the tensor was allocated and never initialised, or that a bit flipped. Masks and \
     running statistics are not judged.\n\n\
     Go back to an earlier checkpoint. If the layer is new, initialise it before saving.",
)
.symptom();

const LIMIT: f64 = 1e6;

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let peak = |tensor: &Tensor| tensor.stats.map_or(0.0, |stats| stats.max_abs());
    let huge: Vec<_> = (run.tensors().iter())
        .filter(|tensor| {
            matches!(tensor.role, Role::Weight | Role::MasterCopy) && peak(tensor) > LIMIT && !meant::is_record(tensor)
        })
        .filter(|tensor| tensor.stats.is_some_and(|stats| !meant::is_finite_mask(tensor, &stats)))
        .collect();
    if let Some(largest) = huge.iter().map(|tensor| peak(tensor)).reduce(f64::max) {
        let names = fold_names(huge.iter().map(|tensor| &tensor.name));
        let message = format!("weights reach {} in {names}: they exploded, or were never initialised", number(largest));
        let fix = "go back to an earlier checkpoint and lower the learning rate or, if the layer is new, initialise it";
        report.add(Finding::warning(&RULE, message).fix(fix).tensors(huge).evidence("max_abs", largest));
    }
    Ok(())
}
