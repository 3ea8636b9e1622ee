use ckpt_audit_sdk::text::fold_names;
use ckpt_audit_sdk::{Dtype, Finding, Report, Result, Rule, Run};

use crate::trainables::Trainables;

pub const RULE: Rule = Rule::new(
    "float-index",
    "Ids are stored as non-integers",
    "Merging or casting a whole state dict also turns position_ids into floats. Loading truncates them, so 40.99999 \
     becomes 40 and a token gets its neighbour's position. It is a warning when an id has a fraction, or is \
     larger than its dtype can count exactly. Whole ids in a float tensor are healthy.\n\n\
     Restore the tensor from the original model, and leave integer tensors out of merges and casts.",
);

pub fn check(run: &Run, _: &Trainables, report: &mut Report) -> Result<()> {
    let is_ids = |name: &str| {
        ["position_ids", "token_type_ids", "input_ids", "relative_position_index"].iter().any(|end| name.ends_with(end))
    };
    if !run.tensors().iter().any(|tensor| is_ids(&tensor.name)) {
        report.inapplicable(&RULE, "no tensor of ids");
    }
    let (mut wrong, mut example) = (Vec::new(), None);
    for tensor in run.tensors().iter().filter(|t| t.dtype.is_float() && t.stats.is_some() && is_ids(&t.name)) {
        let exact_up_to = match tensor.dtype {
            Dtype::BF16 => 256.0,
            Dtype::F16 => 2048.0,
            _ => 16_777_216.0,
        };
        let mut first = None;
        run.chunks(tensor, 0..tensor.numel(), |_, ids| {
            first = first.or_else(|| ids.iter().copied().find(|id| id.fract() != 0.0 || *id > exact_up_to));
        })?;
        wrong.extend(first.map(|_| tensor));
        example = example.or(first);
    }
    if let Some(example) = example {
        let names = fold_names(wrong.iter().map(|tensor| &tensor.name));
        let message =
            format!("ids in {names} are stored as {} and are no longer exact, such as {example}", wrong[0].dtype);
        let fix = "restore them from the original model, as int64";
        report.add(Finding::warning(&RULE, message).fix(fix).tensors(wrong).evidence("example", f64::from(example)));
    }
    Ok(())
}
