//! SGD with momentum and weight decay, operation by operation as in `torch.optim`.

use ckpt_audit_compute::{Formula, Later, Precision, Program, Tensor, formula};

use super::{Group, Prepare};
use crate::Result;
use crate::settings::Settings;

formula! {
    Sgd { prepare: Prepare, between: Precision, decay: f32, momentum: f32, nesterov: bool, lr: f32 }
    (weight, velocity, gradient) -> [Each, Each, Total, Total, Total, Total] {
        let gradient = (prepare.apply(gradient) + weight * decay).round(between);
        let velocity = ((velocity * momentum).round(between) + gradient).round(between);
        let update = if nesterov { (gradient + velocity * momentum).round(between) } else { velocity } * lr;
        let (updated, velocity) = ((weight - update).round(prepare.precision), velocity.round(prepare.precision));
        let has_update = update.is_non_zero();
        [updated, velocity, has_update, has_update * updated.equals(weight), updated.is_non_finite(), velocity.is_non_finite()]
    }
}

/// Takes a step on `[weight, momentum buffer, gradient]`.
pub fn step(settings: &Settings, group: Group, prepare: Prepare, tensors: [&Tensor; 3]) -> Result<Later> {
    let between = if settings.fused { Precision::F32 } else { prepare.precision };
    let (Group { lr, decay }, momentum, nesterov) = (group, settings.momentum as f32, settings.nesterov);
    let sgd = Sgd { prepare, between, decay: decay as f32, momentum, nesterov, lr: lr as f32 };
    Ok(sgd.totals(tensors)?)
}

pub fn formulas(prepare: Prepare) -> Vec<Box<dyn Program>> {
    let (between, decay, momentum, lr) = (Precision::BF16, 0.05, 0.9, 0.3);
    [false, true].map(|nesterov| Sgd { prepare, between, decay, momentum, nesterov, lr }.program()).into()
}
