//! Adam and AdamW, with or without `amsgrad`, operation by operation as in `torch.optim`.

use ckpt_audit_compute::{Formula, Later, Precision, Program, Real, Tensor, formula};

use super::{Group, Prepare};
use crate::Result;
use crate::settings::{Optimizer, Settings};

/// Below this a first moment is far under any eps, and its square vanishes even in float32, harmlessly.
const NEGLIGIBLE: f32 = 1e-15;

#[derive(Clone, Copy)]
struct Rule {
    prepare: Prepare,
    /// What results between the stored ones are rounded to. A fused kernel keeps them in float32.
    between: Precision,
    l2: f32,
    shrink: f32,
    first_share: f32,
    second_keep: f32,
    second_share: f32,
    inverse_root_correction: f32,
    eps: f32,
    step_size: f32,
}

impl Rule {
    /// The gradient as the moments take it, and the new second moment.
    #[inline(always)]
    fn second<R: Real>(self, weight: R, second: R, gradient: R) -> (R, R) {
        let Self { prepare, between, l2, second_keep, second_share, .. } = self;
        let gradient = prepare.apply(gradient);
        let gradient = if l2 == 0.0 { gradient } else { (gradient + weight * l2).round(between) };
        (gradient, ((second * second_keep).round(between) + gradient * second_share * gradient).round(between))
    }

    /// With `greatest`, it divides by that and not by the second moment.
    #[inline(always)]
    fn step<R: Real>(self, [weight, first, second, gradient]: [R; 4], greatest: Option<R>) -> [R; 10] {
        let (between, stored) = (self.between, self.prepare.precision);
        let (gradient, second) = self.second(weight, second, gradient);
        let first = (first + (gradient - first) * self.first_share).round(between);
        let root = (greatest.unwrap_or(second).sqrt().round(between) * self.inverse_root_correction).round(between);
        let denominator = (root + self.eps).round(between);
        let update = first * self.step_size / denominator;
        let updated = ((weight * self.shrink).round(between) - update).round(stored);

        let (first, second) = (first.round(stored), second.round(stored));
        let has_momentum = first.abs().exceeds(first.constant(NEGLIGIBLE));
        [
            updated,
            first,
            second,
            update.is_non_zero(),
            update.is_non_zero() * updated.equals(weight),
            updated.is_non_finite(),
            (first * 0.0 + second).is_non_finite(),
            denominator.is_zero(),
            has_momentum,
            has_momentum * second.is_zero(),
        ]
    }
}

formula! {
    Adam { rule: Rule }
    (weight, first, second, gradient) -> [Each, Each, Each, Total, Total, Total, Total, Total, Total, Total] {
        rule.step([weight, first, second, gradient], None)
    }
}

formula! {
    Amsgrad { rule: Rule }
    (weight, first, second, gradient, greatest) -> [Each, Each, Each, Total, Total, Total, Total, Total, Total, Total] {
        rule.step([weight, first, second, gradient], Some(greatest))
    }
}

formula! { Greatest { rule: Rule } (greatest, weight, second, gradient) -> [Each] {
    let (_, second) = rule.second(weight, second, gradient);
    [greatest.exceeds(second).pick(greatest, second)]
} }

/// Takes step number `step`, counted from 1. The state is the two moments, and under `amsgrad` the greatest second.
pub fn step(
    (settings, Group { lr, decay }): (&Settings, Group),
    step: u64,
    prepare: Prepare,
    [weight, gradient]: [&Tensor; 2],
    state: &[Tensor],
) -> Result<Later> {
    let (beta1, beta2) = settings.betas;
    let (l2, shrink) = if settings.optimizer == Optimizer::AdamW { (0.0, 1.0 - lr * decay) } else { (decay, 1.0) };
    let rule = Rule {
        prepare,
        between: if settings.fused { Precision::F32 } else { prepare.precision },
        l2: l2 as f32,
        shrink: shrink as f32,
        first_share: (1.0 - beta1) as f32,
        second_keep: beta2 as f32,
        second_share: (1.0 - beta2) as f32,
        inverse_root_correction: (1.0 - beta2.powf(step as f64)).sqrt().recip() as f32,
        eps: settings.eps as f32,
        step_size: (lr / (1.0 - beta1.powf(step as f64))) as f32,
    };
    let (first, second) = (&state[0], &state[1]);
    let Some(greatest) = state.get(2) else { return Ok(Adam { rule }.totals([weight, first, second, gradient])?) };
    Greatest { rule }.of([greatest, weight, second, gradient]).round_into(greatest)?;
    Ok(Amsgrad { rule }.totals([weight, first, second, gradient, greatest])?)
}

pub fn formulas(prepare: Prepare) -> Vec<Box<dyn Program>> {
    let rule = Rule {
        prepare,
        between: Precision::BF16,
        l2: 0.0,
        shrink: 0.97,
        first_share: 0.1,
        second_keep: 0.9,
        second_share: 0.2,
        inverse_root_correction: 1.7,
        eps: 1e-3,
        step_size: 0.3,
    };
    let all = |rule| [Adam { rule }.program(), Amsgrad { rule }.program(), Greatest { rule }.program()];
    [rule, Rule { l2: 0.05, ..rule }].into_iter().flat_map(all).collect()
}
