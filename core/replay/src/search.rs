//! Looks for a change that cures a failed run.

use ckpt_audit_sdk::{Recipe, Value};

use crate::losses::Loss;
use crate::memory::training_bytes;
use crate::models::Model;
use crate::settings::{LossScale, Optimizer, Order, Settings};
use crate::verdict::Judge;
use crate::{Assignments, Error, Phase, Replay, Result, Run, Search, Trial, Verdict};

/// Settings that act before the rows reach a replay, so that a search cannot try them.
const UPSTREAM: [&str; 1] = ["supervise"];

impl Replay<'_> {
    /// Tries the `suggested` changes and others that fit the failure of `run`, the cheapest to train with first,
    /// until one is confirmed.
    pub fn search(&self, baseline: Trial, run: &Run, suggested: &[Assignments]) -> Result<Search> {
        let mut search = Search::default();
        let Some(fault) = &run.first_non_finite else { return Ok(search) };
        let settings = Settings::new(baseline.recipe, baseline.rows)?;
        let own = match fault.phase {
            Phase::Loss => for_loss(&settings),
            phase => for_precision(&settings, run, phase, Model::new(self.subject, &settings)?.has_adapter()),
        };

        let mut candidates: Vec<(u64, Assignments, Recipe)> = Vec::new();
        for change in suggested.iter().cloned().chain(own) {
            let change = trimmed(change, &settings, run);
            if change.0.is_empty() || candidates.iter().any(|(_, other, _)| is_same(&change, other)) {
                continue;
            } else if UPSTREAM.iter().any(|key| !change.get(key).is_null()) {
                search.untried.push((change, "it changes how rows are tokenized; try it with --fix".to_owned()));
                continue;
            }
            let recipe = change.applied_to(baseline.recipe);
            let cost = Settings::new(&recipe, baseline.rows)
                .and_then(|settings| Ok(training_bytes(&Model::new(self.subject, &settings)?, &settings)));
            match cost {
                Ok(cost) => candidates.push((cost, change, recipe)),
                Err(error) => search.untried.push((change, error.to_string())),
            }
        }
        candidates.sort_by_key(|(cost, ..)| *cost);

        let mut judge = Judge::new(self, baseline, run, true)?;
        for (_, change, recipe) in candidates {
            match judge.judge(Trial { recipe: &recipe, ..baseline }, change.clone()) {
                Ok(fix) => search.fixes.push(fix),
                Err(Error::Memory(why) | Error::Data(why)) => search.untried.push((change, why)),
                Err(error) => return Err(error),
            }
            if search.fixes.last().is_some_and(|fix| fix.verdict == Verdict::Confirmed) {
                break;
            }
        }
        Ok(search)
    }
}

pub(crate) fn is_same(one: &Assignments, other: &Assignments) -> bool {
    one.0.len() == other.0.len() && one.0.iter().all(|entry| other.0.contains(entry))
}

fn change(words: &[(&str, &str)]) -> Assignments {
    words.iter().map(|&(key, word)| (key, word.parse::<bool>().map_or(word.into(), Value::Bool))).collect()
}

fn for_loss(settings: &Settings) -> Vec<Assignments> {
    match settings.loss {
        Loss::KtoPair if settings.order == Order::Balanced => vec![change(&[("loss", "kto")])],
        Loss::KtoPair => vec![change(&[("order", "balanced")]), change(&[("loss", "kto")])],
        _ if settings.max_length.is_some() => {
            vec![change(&[("drop_empty", "true")]), Assignments::from_iter([("max_length", Value::Null)])]
        }
        _ => vec![change(&[("drop_empty", "true")]), change(&[("loss_reduction", "step")])],
    }
}

pub(crate) fn for_precision(settings: &Settings, run: &Run, phase: Phase, has_adapter: bool) -> Vec<Assignments> {
    let is = |key, word| run.settings.get(key).as_str() == Some(word);
    let (half_model, half_autocast) = (is("dtype", "float16"), is("autocast", "float16"));
    let is_float32 = is("dtype", "float32") && is("trainable_dtype", "float32") && is("autocast", "none");
    let mut changes = Vec::new();
    let mut add = |fits: bool, words: &[(&str, &str)]| changes.extend(fits.then(|| change(words)));

    add(settings.eager_attention && phase != Phase::Optimizer && !is_float32, &[("attention", "sdpa")]);
    add(phase == Phase::Backward && settings.loss_scale != LossScale::None, &[("loss_scale", "dynamic")]);
    add(half_autocast && !half_model, &[("autocast", "bfloat16"), ("loss_scale", "none")]);
    add(half_model, &[("dtype", "bfloat16"), ("autocast", "none"), ("loss_scale", "none")]);
    let scale = if half_model || half_autocast { "dynamic" } else { "none" };
    let fits_adapter = has_adapter && !is("trainable_dtype", "float32");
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
    if settings.max_grad_norm.is_none() && run.first_non_finite.as_ref().is_some_and(|fault| fault.step > 0) {
        changes.push(Assignments::from_iter([("max_grad_norm", 1.0.into())]));
    }
    changes
}

/// The change without what it leaves as it is.
pub(crate) fn trimmed(mut change: Assignments, settings: &Settings, run: &Run) -> Assignments {
    change.0.retain(|(key, value)| run.settings.get(key) != value);
    // Unless it was set apart, the dtype of a full fine-tune's trainable weights follows the model's.
    let is_full = run.trainable_tensors == run.tensors;
    if is_full && settings.trainable_dtype.is_none() && change.get("trainable_dtype") == change.get("dtype") {
        change.0.retain(|(key, _)| key != "trainable_dtype");
    }
    change
}
