use ckpt_audit_sdk::text::{fold_names, number};
use ckpt_audit_sdk::{Finding, Report, Result, Role, Rule, Run, Tensor};

pub const RULE: Rule = Rule::new(
    "negative-variance",
    "A running variance or second moment below 0",
    "Batch normalisation and Adam take the square root of these, so a negative one becomes NaN at its next use. \
     Training cannot make one: it comes from merging, extrapolating or editing checkpoints, or from corruption.\n\n\
     Any value below 0 is an error.\n\n\
     Take the tensor from an untouched checkpoint, and leave buffers and optimizer state out of weight arithmetic.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let is_variance = |t: &Tensor| {
        t.role == Role::SecondMoment || ["running_var", "._variance"].iter().any(|end| t.name.ends_with(end))
    };
    let least = |tensor: &Tensor| tensor.stats.map_or(0.0, |stats| stats.min);
    let variances: Vec<_> =
        run.tensors().iter().filter(|tensor| is_variance(tensor) && tensor.stats.is_some()).collect();
    if variances.is_empty() {
        report.inapplicable(&RULE, "no running variance or second moment");
    }
    let negative: Vec<_> = variances.into_iter().filter(|tensor| least(tensor) < 0.0).collect();
    if let Some(min) = negative.iter().map(|tensor| least(tensor)).reduce(f64::min) {
        let names = fold_names(negative.iter().map(|tensor| run.describe(tensor)));
        let message = format!("a variance goes down to {} in {names}, and its square root will be NaN", number(min));
        let fix = "restore it from a checkpoint that was not merged or edited, or reset it";
        report.add(Finding::error(&RULE, message).fix(fix).tensors(negative).evidence("min", min));
    }
    Ok(())
}
