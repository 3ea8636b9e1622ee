//! RMSprop, operation by operation as in `torch.optim`.

use ckpt_audit_compute::{Formula, Later, Program, Tensor, formula};

use super::{Group, Prepare};
use crate::Result;
use crate::settings::Settings;

/// How much of the mean square each step keeps: PyTorch's default `alpha`.
pub const KEEP: f64 = 0.99;

formula! {
    RmsProp { prepare: Prepare, decay: f32, eps: f32, momentum: f32, lr: f32 }
    (weight, square, velocity, gradient) -> [Each, Each, Each, Total, Total, Total, Total, Total] {
        let stored = prepare.precision;
        let gradient = (prepare.apply(gradient) + weight * decay).round(stored);
        let square = ((square * KEEP as f32).round(stored) + gradient * (1.0 - KEEP) as f32 * gradient).round(stored);
        let denominator = (square.sqrt().round(stored) + eps).round(stored);
        let (update, velocity) = if momentum == 0.0 {
            (gradient * lr / denominator, velocity)
        } else {
            let velocity = ((velocity * momentum).round(stored) + gradient / denominator).round(stored);
            (velocity * lr, velocity)
        };
        let (updated, has_update) = ((weight - update).round(stored), update.is_non_zero());
        let (is_stuck, is_bad) = (has_update * updated.equals(weight), updated.is_non_finite());
        [updated, square, velocity, has_update, is_stuck, is_bad, square.is_non_finite(), denominator.is_zero()]
    }
}

/// Takes a step on `[weight, mean square, momentum buffer, gradient]`.
pub fn step(settings: &Settings, Group { lr, decay }: Group, prepare: Prepare, tensors: [&Tensor; 4]) -> Result<Later> {
    let [decay, eps, momentum, lr] = [decay, settings.eps, settings.momentum, lr].map(|number| number as f32);
    Ok(RmsProp { prepare, decay, eps, momentum, lr }.totals(tensors)?)
}

pub fn formulas(prepare: Prepare) -> Vec<Box<dyn Program>> {
    [0.0, 0.9].map(|momentum| RmsProp { prepare, decay: 0.05, eps: 1e-3, momentum, lr: 0.3 }.program()).into()
}
