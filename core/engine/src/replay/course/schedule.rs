//! transformers' schedules, as shares of the peak rate.

use std::f64::consts::PI;

use ckpt_audit_sdk::Value;

use super::{Files, word};

/// The share at the save, where the scheduler recorded it.
pub(super) fn saved_share(files: Files) -> Option<f64> {
    let rates = |key| files.scheduler.get(key).items().iter().filter_map(Value::as_f64);
    rates("_last_lr")
        .zip(rates("base_lrs"))
        .find(|(_, peak)| *peak > 0.0)
        .map(|(now, peak)| now / peak)
        .filter(|it| *it >= 0.0)
}

/// Those of the next `count` updates, or why they are not known.
pub(super) fn shares(files: Files, count: usize) -> Result<Vec<f64>, String> {
    let Files { arguments, state, scheduler } = files;
    let (kind, options) = (word(arguments.get("lr_scheduler_type")), arguments.get("lr_scheduler_kwargs"));
    let (number, option) = (|key| arguments.get(key).as_f64().unwrap_or(0.0), |key| options.get(key).as_f64());
    let (total, peak) = (state.get("max_steps").as_f64().unwrap_or(0.0), number("learning_rate"));
    let warmup = match number("warmup_steps") {
        steps if steps >= 1.0 => steps.floor(),
        share => (total * if share > 0.0 { share } else { number("warmup_ratio") }).ceil(),
    };
    let floor = option("min_lr_rate").or(option("min_lr").map(|rate| rate / peak)).unwrap_or(0.0);
    let share = |step: f64| {
        let done = (step - warmup) / (total - warmup).max(1.0);
        let wave = |turns: f64| 0.5 * (1.0 + (PI * turns).cos());
        let after_warmup = match kind.as_str() {
            "constant" => return Some(1.0),
            "constant_with_warmup" => 1.0,
            "linear" => 1.0 - done,
            "cosine" | "cosine_with_min_lr" => {
                floor + (1.0 - floor) * wave(2.0 * option("num_cycles").unwrap_or(0.5) * done)
            }
            "cosine_with_restarts" if done >= 1.0 => 0.0,
            "cosine_with_restarts" => wave(option("num_cycles").unwrap_or(1.0) * done % 1.0),
            "polynomial" => {
                let end = option("lr_end").unwrap_or(1e-7) / peak;
                end + (1.0 - end) * (1.0 - done).max(0.0).powf(option("power").unwrap_or(1.0))
            }
            "inverse_sqrt" => {
                let scale = option("timescale").unwrap_or(if warmup > 0.0 { warmup } else { 1e4 });
                (scale / (step + scale - warmup)).sqrt()
            }
            _ => return None,
        };
        Some(if step < warmup { step / warmup } else { after_warmup.max(0.0) }).filter(|share| share.is_finite())
    };

    // A step that the loss scale skipped does not count.
    let first = scheduler.get("last_epoch").as_f64().or(state.get("global_step").as_f64()).unwrap_or(0.0);
    let shares: Option<Vec<_>> = (0..count).map(|at| share(first + at as f64)).collect();
    let shares = shares.ok_or_else(|| format!("replay does not implement the schedule {kind}"))?;
    match saved_share(files) {
        Some(saved) if (saved - shares[0]).abs() > 1e-6 => {
            Err("the saved rate is not that of the Trainer's own schedule".into())
        }
        _ => Ok(shares),
    }
}
