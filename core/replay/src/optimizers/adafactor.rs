//! transformers' Adafactor as a Trainer sets it up: with a given rate and no momentum, in float32.

use ckpt_audit_compute::formulas::{Dots, RowSums};
use ckpt_audit_compute::{Formula, Later, Precision, Program, Tensor, formula};

use super::{Group, Prepare};
use crate::Result;

const EPS: f32 = 1e-30;
/// The power of the step's number that says how much of the mean squares is new.
const DECAY_RATE: f64 = -0.8;

formula! { Squares { prepare: Prepare } (gradient) -> [Each] {
    let gradient = prepare.apply(gradient);
    [gradient * gradient + EPS]
} }

formula! { Blend { keep: f32, share: f32 } (mean, sums) -> [Each] { [mean * keep + sums * share] } }

formula! { Direction { prepare: Prepare } (gradient, rows, total, columns) -> [Each] {
    [prepare.apply(gradient) / (rows / total).sqrt() / columns.sqrt()]
} }

formula! { Descend { stored: Precision, shrink: f32, lr: f32 } (weight, direction) -> [Each, Total, Total, Total] {
    let (updated, has_update) = ((weight * shrink - direction * lr).round(stored), (direction * lr).is_non_zero());
    [updated, has_update, has_update * updated.equals(weight), updated.is_non_finite()]
} }

/// Takes step number `step`, counted from 1. The state is the mean squares of a matrix's rows and of its columns, or
/// of each value of a vector.
pub fn step(
    group: Group,
    step: u64,
    prepare: Prepare,
    [weight, gradient]: [&Tensor; 2],
    state: &[Tensor],
) -> Result<Later> {
    let (new, device) = ((step as f64).powf(DECAY_RATE), weight.device());
    let blend = |mean: &Tensor, sums: Tensor, terms: usize| {
        let blend = Blend { keep: (1.0 - new) as f32, share: (new / terms as f64) as f32 };
        blend.of([mean, &sums.reshape(mean.shape())?]).round_into(mean)
    };
    let squares = Squares { prepare }.of([gradient]).exact()?;
    let direction = if let [rows, columns] = state {
        let [height, width] = weight.sizes();
        blend(rows, RowSums {}.of([&squares]).exact()?, width)?;
        blend(columns, squares.column_sums()?.exact()?, height)?;
        let mean = rows.to_vec()?.into_iter().map(f64::from).sum::<f64>() / height as f64;
        Direction { prepare }.of([gradient, &rows.unsqueeze(1), &device.full(&[1], mean as f32)?, columns])
    } else {
        blend(&state[0], squares, 1)?;
        let one = device.full(&[1], 1.0)?;
        Direction { prepare }.of([gradient, &one, &one, &state[0]])
    }
    .exact()?;
    let size = (Dots { by: 1.0 }.totals([&direction, &direction])?.get()?.totals[0] / weight.count() as f64).sqrt();
    let (shrink, lr) = ((1.0 - group.decay * group.lr) as f32, (group.lr / size.max(1.0)) as f32);
    Ok(Descend { stored: prepare.precision, shrink, lr }.totals([weight, &direction])?)
}

pub fn formulas(prepare: Prepare) -> Vec<Box<dyn Program>> {
    vec![
        Squares { prepare }.program(),
        Blend { keep: 0.9, share: 0.2 }.program(),
        Direction { prepare }.program(),
        Descend { stored: prepare.precision, shrink: 0.97, lr: 0.3 }.program(),
    ]
}
