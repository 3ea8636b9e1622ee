use std::collections::HashMap;

use ckpt_audit_sdk::text::{count, fold_names, percent};
use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run, Tensor};

pub const RULE: Rule = Rule::new(
    "second-moment-lost",
    "exp_avg_sq is 0 where exp_avg is not",
    "Adam's two moments come from the same gradients, so they are zero together, as for a token that was never seen. \
     A second moment that is 0 alone has underflowed, in float16 training or in a cast to float16 on saving. The next \
     step divides by almost nothing.\n\n\
     The rule fires when that holds for over 1% of a tensor. First moments under 1e-12 are too small to matter, and \
     are not counted.\n\n\
     Resume with fresh optimizer state and a short warm-up, and keep the state in float32.",
)
.symptom();

const SHARE: f64 = 0.01;
const NEGLIGIBLE: f32 = 1e-12;
const STEP: u64 = 1 << 18;

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let firsts: HashMap<_, _> =
        run.subjects().filter(|t| t.name.ends_with("exp_avg")).map(|t| ((t.file, t.name.as_str()), t)).collect();
    let (mut lost, mut worst) = (Vec::new(), 0f64);
    for second in run.subjects().filter(|tensor| tensor.name.ends_with("exp_avg_sq") && tensor.dtype.is_float()) {
        let Some(first) = firsts.get(&(second.file, second.name.trim_end_matches("_sq"))) else { continue };
        let has_zeros = second.stats.is_some_and(|stats| stats.zeros as f64 > SHARE * second.numel() as f64);
        if has_zeros && first.shape == second.shape && first.stats.is_some() {
            let share = share_lost(run, first, second)?;
            lost.extend((share > SHARE).then_some(second));
            worst = worst.max(share);
        }
    }
    if !lost.is_empty() {
        let (how_many, names) =
            (count(lost.len(), "tensor"), fold_names(lost.iter().map(|tensor| run.describe(tensor))));
        let message = format!(
            "the second moment is 0 where the first is not in up to {} of {how_many}, so the next step will be far too large: {names}",
            percent(worst)
        );
        let fix = "resume with fresh optimizer state, and neither train nor save it in float16";
        report.add(Finding::error(&RULE, message).fix(fix).tensors(lost).evidence("largest_share", worst));
    }
    Ok(())
}

fn share_lost(run: &Run, first: &Tensor, second: &Tensor) -> Result<f64> {
    let mut lost = 0;
    for start in (0..second.numel()).step_by(STEP as usize) {
        let range = start..second.numel().min(start + STEP);
        let (means, squares) = (run.values(first, range.clone())?, run.values(second, range)?);
        lost += means.iter().zip(squares).filter(|(mean, square)| *square == 0.0 && mean.abs() > NEGLIGIBLE).count();
    }
    Ok(lost as f64 / second.numel() as f64)
}
