use std::collections::HashMap;

use ckpt_audit_sdk::text::{count, fold_names, percent};
use ckpt_audit_sdk::{Finding, Report, Result, Role, Rule, RuleOption, Run, Tensor};

use crate::optimizers;

pub const RULE: Rule = Rule::new(
    "second-moment-lost",
    "exp_avg_sq is 0 where exp_avg is not",
    "Adam's two moments come from the same gradients, so they are zero together, as for a token that was never \
     seen. A second moment that is 0 alone has underflowed, in float16 training or in a cast to float16 on saving. \
     The next step divides by almost nothing.\n\n\
     It is an error when that holds for more than `share` of a tensor. First moments under 1e-12 are too small to \
     matter, and are not counted. 8-bit state is not judged, nor is SOAP's, whose moments are in different bases.\n\n\
     Resume with fresh optimizer state and a short warm-up, and keep the state in float32.",
)
.options(&[&SHARE])
.symptom();

const SHARE: RuleOption<f64> = RuleOption::new("share", "The largest fraction of a tensor that may be lost", 0.01);
const NEGLIGIBLE: f32 = 1e-12;
const STEP: u64 = 1 << 18;

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let pairs = pairs(run);
    if pairs.is_empty() {
        report.inapplicable(&RULE, "no first and second moments that are stored as floats");
    }
    let allowed = run.option(&RULE, &SHARE);
    let (mut lost, mut worst) = (Vec::new(), 0f64);
    for (first, second) in pairs {
        if second.stats.is_some_and(|stats| stats.zeros as f64 > allowed * second.numel() as f64) {
            let share = share_lost(run, first, second)?;
            lost.extend((share > allowed).then_some(second));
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

/// Each parameter's first moment, with the first of its second moments that has the same shape.
fn pairs<'a>(run: &'a Run) -> Vec<(&'a Tensor, &'a Tensor)> {
    let rotated = |file| optimizers::in_file(file).into_iter().filter(|it| it.kind == Some("soap")).map(|it| it.path);
    let rotated: Vec<Vec<_>> = run.files().iter().map(|file| rotated(file).collect()).collect();
    let is_judged = |t: &&Tensor| {
        t.dtype.is_float() && t.stats.is_some() && !rotated[t.file].iter().any(|path| t.name.starts_with(path))
    };
    let moments = |role| run.subjects().filter(is_judged).filter(move |t| t.role == role);
    let owner = |tensor: &'a Tensor| {
        let name = match tensor.position {
            Some(_) => tensor.container(),
            None => tensor.name.rsplit_once(['/', '.']).map_or("", |(owner, _)| owner),
        };
        (tensor.file, name, tensor.position, &tensor.shape)
    };
    let mut firsts: HashMap<_, _> = moments(Role::FirstMoment).map(|first| (owner(first), first)).collect();
    moments(Role::SecondMoment).filter_map(|second| Some((firsts.remove(&owner(second))?, second))).collect()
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
