//! Adam and AdamW, operation by operation as in `torch.optim`.

use ckpt_audit_compute::{Formula, Later, Precision, Program, Tensor, formula};

use super::{Group, Prepare};
use crate::Result;
use crate::settings::{Optimizer, Settings};

formula! {
    Adam {
        prepare: Prepare,
        stored: Precision,
        // What results between the stored ones are rounded to. A fused kernel keeps them in float32.
        between: Precision,
        l2: f32,
        shrink: f32,
        first_share: f32,
        second_keep: f32,
        second_share: f32,
        inverse_root_correction: f32,
        eps: f32,
        step_size: f32,
    } (weight, first, second, gradient) -> [Each, Each, Each, Total, Total, Total, Total, Total, Total, Total] {
        let gradient = prepare.apply(gradient);
        let gradient = if l2 == 0.0 { gradient } else { (gradient + weight * l2).round(between) };
        let first = (first + (gradient - first) * first_share).round(between);
        let second = ((second * second_keep).round(between) + gradient * second_share * gradient).round(between);
        let root = (second.sqrt().round(between) * inverse_root_correction).round(between);
        let denominator = (root + eps).round(between);
        let update = first * step_size / denominator;
        let updated = ((weight * shrink).round(between) - update).round(stored);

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

/// Below this a first moment is far under any eps, and its square vanishes even in float32, harmlessly.
const NEGLIGIBLE: f32 = 1e-15;

/// Takes step number `step`, counted from 1, on `[weight, first moment, second moment, gradient]`.
pub fn step(settings: &Settings, group: Group, step: u64, prepare: Prepare, tensors: [&Tensor; 4]) -> Result<Later> {
    let (Group { lr, decay, .. }, eps, (beta1, beta2)) = (group, settings.eps, settings.betas);
    let (l2, shrink) = if settings.optimizer == Optimizer::AdamW { (0.0, 1.0 - lr * decay) } else { (decay, 1.0) };
    let adam = Adam {
        prepare,
        stored: prepare.precision,
        between: if settings.fused { Precision::F32 } else { prepare.precision },
        l2: l2 as f32,
        shrink: shrink as f32,
        first_share: (1.0 - beta1) as f32,
        second_keep: beta2 as f32,
        second_share: (1.0 - beta2) as f32,
        inverse_root_correction: (1.0 - beta2.powf(step as f64)).sqrt().recip() as f32,
        eps: eps as f32,
        step_size: (lr / (1.0 - beta1.powf(step as f64))) as f32,
    };
    Ok(adam.totals(tensors)?)
}

pub fn formulas(prepare: Prepare) -> [Box<dyn Program>; 2] {
    let (stored, between) = (prepare.precision, Precision::BF16);
    let [shrink, first_share, second_keep, second_share, inverse_root_correction] = [0.97, 0.1, 0.9, 0.2, 1.7];
    let (eps, step_size) = (1e-3, 0.3);
    [0.0, 0.05].map(|l2| {
        Adam {
            prepare,
            stored,
            between,
            l2,
            shrink,
            first_share,
            second_keep,
            second_share,
            inverse_root_correction,
            eps,
            step_size,
        }
        .program()
    })
}
