//! Lion as bitsandbytes has it, in float32 whatever the weights are.

use ckpt_audit_compute::{Formula, Later, Precision, Program, Tensor, formula};

use super::{Group, Prepare};
use crate::Result;
use crate::settings::Settings;

formula! {
    Lion { prepare: Prepare, shrink: f32, first_keep: f32, second_keep: f32, lr: f32 }
    (weight, moment, gradient) -> [Each, Each, Total, Total, Total, Total] {
        let (gradient, zero) = (prepare.apply(gradient), weight.constant(0.0));
        let blend = |keep: f32| gradient + (moment - gradient) * keep;
        let (direction, moment) = (blend(first_keep), blend(second_keep));
        let sign = direction.exceeds(zero) - zero.exceeds(direction) + direction * 0.0;
        let updated = ((weight * shrink).round(prepare.precision) - sign * lr).round(prepare.precision);
        let has_update = (sign * lr).is_non_zero();
        [updated, moment, has_update, has_update * updated.equals(weight), updated.is_non_finite(), moment.is_non_finite()]
    }
}

/// Takes a step on `[weight, moment, gradient]`.
pub fn step(settings: &Settings, Group { lr, decay }: Group, prepare: Prepare, tensors: [&Tensor; 3]) -> Result<Later> {
    let (shrink, (first, second)) = ((1.0 - lr * decay) as f32, settings.betas);
    Ok(Lion { prepare, shrink, first_keep: first as f32, second_keep: second as f32, lr: lr as f32 }.totals(tensors)?)
}

pub fn formulas(prepare: Prepare) -> Vec<Box<dyn Program>> {
    let prepare = Prepare { precision: Precision::BF16, ..prepare };
    vec![Lion { prepare, shrink: 0.97, first_keep: 0.9, second_keep: 0.8, lr: 0.3 }.program()]
}
