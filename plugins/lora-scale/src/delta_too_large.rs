use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{Finding, Report, Result, Role, Rule, RuleOption, Run, Tensor};

use crate::adapter::{Adapter, fits, lack_of_base, names, tensors};

pub const RULE: Rule = Rule::new(
    "delta-too-large",
    "An update is larger than the weight that it adapts",
    "A fine-tune's update is usually a few percent of the base weight. One that is larger than the weight has \
     overwritten the layer: training diverged, or alpha is not the one that it was trained with.\n\n\
     It is a warning when the Frobenius norm of scale·B·A is more than `limit` times the weight's own. The rule \
     needs alpha, and a base that is not quantized.\n\n\
     Go back to an earlier checkpoint and lower the learning rate, or restore alpha.",
)
.options(&[&LIMIT])
.symptom();

const LIMIT: RuleOption<f64> = RuleOption::new("limit", "The largest ratio of update to weight that passes", 1.0);

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    let (lack, limit) = (lack_of_base(run), run.option(&RULE, &LIMIT));
    let (mut large, mut worst, mut unchecked, mut has_judged) = (Vec::new(), 0f64, None, false);
    for module in adapter.modules.iter().filter(|module| module.saved_rank().is_some()) {
        match (module.pair(), module.scale(), module.weight) {
            (_, None, _) => unchecked = unchecked.or(Some("alpha is unknown")),
            (None, ..) | (.., None) => unchecked = unchecked.or(lack),
            (.., Some(weight)) if weight.role != Role::Weight || weight.dtype.is_float8() => {
                unchecked = Some("the base is quantized");
            }
            (Some((a, b)), Some(scale), Some(weight)) => {
                let Some(ratio) = ratio(run, [a, b, weight], scale, limit)? else { continue };
                has_judged = true;
                if ratio > limit {
                    large.push(module);
                    worst = worst.max(ratio);
                }
            }
        }
    }
    match unchecked {
        Some(reason) => report.skip(&RULE, reason),
        None if !has_judged => report.inapplicable(&RULE, "no module is finite and fits a weight of the base"),
        None => {}
    }
    if !large.is_empty() {
        let (times, modules) = (number(worst), names(large.iter().copied()));
        let message = format!("the update is up to {times} times as large as the base weight in {modules}");
        let fix = "go back to an earlier checkpoint and lower the learning rate, or check alpha";
        report.add(Finding::warning(&RULE, message).fix(fix).evidence("largest_ratio", worst).tensors(tensors(large)));
    }
    Ok(())
}

/// The norm of scale·B·A over the weight's, or a bound on it that is within `limit`. `None` if they do not compare.
fn ratio(run: &Run, [a, b, weight]: [&Tensor; 3], scale: f64, limit: f64) -> Result<Option<f64>> {
    let norm = |tensor: &Tensor| tensor.stats.filter(|stats| stats.non_finite() == 0).map(|stats| stats.norm());
    let (Some(of_a), Some(of_b), Some(of_weight @ f64::MIN_POSITIVE..)) = (norm(a), norm(b), norm(weight)) else {
        return Ok(None);
    };
    if !fits(a, b, weight) || b.numel() != b.shape[0] * b.shape[1] {
        return Ok(None);
    }
    // The norms' product bounds the product's norm, which spares reading most adapters again.
    let bound = scale.abs() * of_a * of_b / of_weight;
    if bound <= limit {
        return Ok(Some(bound));
    }
    let product = product_norm(&run.values(a, 0..a.numel())?, &run.values(b, 0..b.numel())?, a.shape[0] as usize);
    Ok(Some(scale.abs() * product / of_weight))
}

/// The Frobenius norm of B·A. Its square is the sum of (BᵀB) ∘ (AAᵀ), which are only `rank` by `rank`.
fn product_norm(a: &[f32], b: &[f32], rank: usize) -> f64 {
    let rows_of_a: Vec<_> = a.chunks(a.len() / rank).collect();
    let columns_of_b: Vec<Vec<f32>> =
        (0..rank).map(|column| b[column..].iter().step_by(rank).copied().collect()).collect();
    let term = |i: usize, j: usize| dot(rows_of_a[i], rows_of_a[j]) * dot(&columns_of_b[i], &columns_of_b[j]);
    (0..rank).map(|i| term(i, i) + 2.0 * (0..i).map(|j| term(i, j)).sum::<f64>()).sum::<f64>().max(0.0).sqrt()
}

fn dot(x: &[f32], y: &[f32]) -> f64 {
    // Separate sums let the compiler use vectors.
    let mut sums = [0f64; 8];
    let ((x, x_rest), (y, y_rest)) = (x.as_chunks::<8>(), y.as_chunks::<8>());
    let mut add = |x: &[f32], y: &[f32]| {
        sums.iter_mut().zip(x).zip(y).for_each(|((sum, x), y)| *sum += f64::from(*x) * f64::from(*y))
    };
    x.iter().zip(y).for_each(|(x, y)| add(x, y));
    add(x_rest, y_rest);
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_norm_is_that_of_the_formed_product() {
        let (outputs, rank, inputs) = (11, 3, 19);
        let a: Vec<_> = (0..rank * inputs).map(|at| (at as f32).sin()).collect();
        let b: Vec<_> = (0..outputs * rank).map(|at| (at as f32 * 0.7).cos()).collect();
        let element = |row: usize, column: usize| {
            (0..rank).map(|k| f64::from(b[row * rank + k]) * f64::from(a[k * inputs + column])).sum::<f64>()
        };
        let formed = (0..outputs * inputs).map(|at| element(at / inputs, at % inputs).powi(2)).sum::<f64>().sqrt();
        assert!((super::product_norm(&a, &b, rank) / formed - 1.0).abs() < 1e-12);
    }
}
