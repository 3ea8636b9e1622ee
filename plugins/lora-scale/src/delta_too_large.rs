use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{Finding, Report, Result, Role, Rule, Run, Tensor};

use crate::adapter::{Adapter, names};
use crate::base::{Base, fits};

pub const RULE: Rule = Rule::new(
    "delta-too-large",
    "An update is larger than the weight that it adapts",
    "A fine-tune's update is usually a few percent of the base weight. When the Frobenius norm of scale·B·A exceeds \
     the weight's own, the adapter has overwritten the layer: training diverged, or alpha is not the one that it was \
     trained with.\n\n\
     Go back to an earlier checkpoint and lower the learning rate, or restore alpha.",
)
.symptom();

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    let base = Base::find(run);
    let norm = |tensor: &Tensor| tensor.stats.filter(|stats| stats.non_finite() == 0).map(|stats| stats.norm());
    let (mut large, mut worst, mut unjudged) = (Vec::new(), 0f64, None);
    for module in adapter.modules.iter().filter(|module| module.rank().is_some()) {
        let (Some((a, b)), Some(scale), Some(weight)) = (module.pair(), adapter.scale(module), base.weight_of(module))
        else {
            unjudged = unjudged
                .or(module.alpha.map_or(Some("alpha is unknown"), |_| (!base.is_given()).then_some("no --base")));
            continue;
        };
        if weight.role != Role::Weight || weight.dtype.is_float8() {
            unjudged = Some("the base is quantized");
        } else if let (Some(norm_a), Some(norm_b), Some(limit @ f64::MIN_POSITIVE..)) = (norm(a), norm(b), norm(weight))
            // The norms' product bounds the product's norm, which spares reading most adapters again.
            && scale.abs() * norm_a * norm_b > limit
            && fits(a, b, weight)
            && b.numel() == b.shape[0] * b.shape[1]
        {
            let ratio = scale.abs()
                * product_norm(&run.values(a, 0..a.numel())?, &run.values(b, 0..b.numel())?, a.shape[0] as usize)
                / limit;
            large.extend((ratio > 1.0).then_some(module));
            worst = worst.max(ratio);
        }
    }
    unjudged.into_iter().for_each(|reason| report.skip(&RULE, reason));
    if !large.is_empty() {
        let message = format!(
            "the update is up to {} times as large as the base weight in {}",
            number(worst),
            names(large.iter().copied())
        );
        let finding = Finding::warning(&RULE, message)
            .fix("go back to an earlier checkpoint and lower the learning rate, or check alpha");
        report.add(finding.evidence("largest_ratio", worst).tensors(large.iter().flat_map(|module| module.tensors())));
    }
    Ok(())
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
