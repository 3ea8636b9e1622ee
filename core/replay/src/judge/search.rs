//! Looks for a change that cures a failed run.

use ckpt_audit_compute::Precision::{F16, F32};
use ckpt_audit_sdk::Value;

use super::verdict::try_fix;
use super::{Job, Setup};
use crate::losses::Loss;
use crate::settings::{LossScale, Optimizer, Order, Settings};
use crate::{Assignments, Error, Fault, Phase, Result, Run, Search, Verdict};

pub struct Candidates {
    pub by_memory: Vec<Assignments>,
    /// What costs nothing, and leaves the cause where it is.
    pub last: Option<Assignments>,
}

/// Tries the `suggested` changes and others that fit the failure of `run`, the cheapest to train with first, until one
/// is confirmed.
pub fn search<J: Job>(job: &mut J, run: &Run, suggested: &[Assignments]) -> Result<Search> {
    let mut search = Search::default();
    let Some(fault) = &run.first_non_finite else { return Ok(search) };
    let baseline = job.plan(&Assignments::default())?;
    let setup = J::setup(&baseline);
    let Candidates { by_memory, last } = job.candidates(setup, fault);

    let mut candidates: Vec<(J::Plan, Assignments)> = Vec::new();
    for change in suggested.iter().cloned().chain(by_memory).chain(last.clone()).map(|change| trimmed(change, setup)) {
        let is_new =
            |plan| [&baseline].into_iter().chain(candidates.iter().map(|it| &it.0)).all(|it| !J::are_alike(it, plan));
        match (J::obstacle(&change), job.plan(&change)) {
            _ if search.untried.iter().any(|(other, _)| *other == change) => {}
            (Some(why), _) => search.untried.push((change, why.to_owned())),
            (_, Err(error @ (Error::Read(_) | Error::Device(_)))) => return Err(error),
            (_, Err(error)) => search.untried.push((change, error.to_string())),
            (_, Ok(plan)) if is_new(&plan) => candidates.push((plan, change)),
            (_, Ok(_)) => {}
        }
    }
    candidates.sort_by_key(|(plan, change)| (Some(change) == last.as_ref(), J::setup(plan).training_bytes));

    for (plan, change) in candidates {
        match try_fix(job, (&baseline, run), (&plan, change.clone()), true) {
            Ok(fix) => search.fixes.push(fix),
            Err(Error::Memory(why) | Error::Data(why) | Error::Refused(why)) => search.untried.push((change, why)),
            Err(error) => return Err(error),
        }
        if search.fixes.last().is_some_and(|fix| fix.verdict == Verdict::Confirmed) {
            break;
        }
    }
    Ok(search)
}

/// A change as the user would give it to `--fix`.
pub fn change(words: &[(&str, &str)]) -> Assignments {
    words.iter().map(|&(key, word)| (key, word.parse::<bool>().map_or(word.into(), Value::Bool))).collect()
}

pub fn for_loss(settings: &Settings) -> Vec<Assignments> {
    match settings.loss {
        Loss::KtoPair if settings.order == Order::Balanced => vec![change(&[("loss", "kto")])],
        Loss::KtoPair => vec![change(&[("order", "balanced")]), change(&[("loss", "kto")])],
        _ if settings.max_length.is_some() => {
            vec![change(&[("drop_empty", "true")]), Assignments::from_iter([("max_length", Value::Null)])]
        }
        _ => vec![change(&[("drop_empty", "true")]), change(&[("loss_reduction", "step")])],
    }
}

pub fn for_precision(setup: &Setup, &Fault { phase, step, .. }: &Fault) -> Vec<Assignments> {
    let &Setup { ref settings, dtype, trainable_dtype, has_adapter, .. } = setup;
    let (half_model, half_autocast) = (dtype == F16, settings.autocast == Some(F16));
    let is_float32 = dtype == F32 && trainable_dtype == F32 && settings.autocast.is_none();
    let mut changes = Vec::new();
    let mut add = |fits: bool, words: &[(&str, &str)]| changes.extend(fits.then(|| change(words)));

    add(settings.eager_attention && phase != Phase::Optimizer && !is_float32, &[("attention", "sdpa")]);
    add(phase == Phase::Backward && settings.loss_scale != LossScale::None, &[("loss_scale", "dynamic")]);
    add(half_autocast && !half_model, &[("autocast", "bfloat16"), ("loss_scale", "none")]);
    add(half_model, &[("dtype", "bfloat16"), ("autocast", "none"), ("loss_scale", "none")]);
    let scale = if half_model || half_autocast { "dynamic" } else { "none" };
    let fits_adapter = has_adapter && trainable_dtype != F32;
    add(fits_adapter && phase != Phase::Forward, &[("trainable_dtype", "float32"), ("loss_scale", scale)]);
    add(
        fits_adapter && half_model,
        &[("dtype", "bfloat16"), ("trainable_dtype", "float32"), ("autocast", "none"), ("loss_scale", "none")],
    );
    for autocast in ["bfloat16", "none"] {
        add(
            !is_float32,
            &[("dtype", "float32"), ("trainable_dtype", "float32"), ("autocast", autocast), ("loss_scale", "none")],
        );
    }
    if phase == Phase::Optimizer && settings.optimizer != Optimizer::Sgd && settings.eps < 1e-6 {
        // The usual advice in forums. It costs nothing, and is tried so that its verdict is seen.
        changes.insert(0, Assignments::from_iter([("eps", 1e-6.into())]));
    }
    if settings.max_grad_norm.is_none() && step > 0 {
        changes.push(Assignments::from_iter([("max_grad_norm", 1.0.into())]));
    }
    changes
}

/// The change without what it leaves as it is.
fn trimmed(mut change: Assignments, setup: &Setup) -> Assignments {
    change.0.retain(|(key, value)| setup.in_effect.get(key) != value);
    // Unless it was set apart, the dtype of a full fine-tune's trainable weights follows the model's.
    let follows = setup.trains_everything && setup.settings.trainable_dtype.is_none();
    if follows && change.get("trainable_dtype") == change.get("dtype") {
        change.0.retain(|(key, _)| key != "trainable_dtype");
    }
    change
}
