//! Looks for a change that cures a failed run.

use ckpt_audit_compute::Precision::{F16, F32};
use ckpt_audit_sdk::Value;

use super::rates::put_best_last;
use super::verdict::try_fix;
use super::{Job, Setup};
use crate::losses::Loss;
use crate::settings::{LossScale, Order, Settings};
use crate::{Assignments, Error, Fault, Fix, Phase, Result, Run, Search, Verdict};

pub struct Candidates {
    pub by_memory: Vec<Assignments>,
    /// What costs nothing, and leaves the cause where it is.
    pub last: Option<Assignments>,
}

pub(super) struct Searcher<'a, J: Job> {
    pub job: &'a mut J,
    pub search: Search,
    baseline: &'a J::Plan,
    run: &'a Run,
}

/// Tries the `suggested` changes and others that fit the failure of `run`, the cheapest to train with first, until one
/// is confirmed. Once a run diverges, it turns to the rate.
pub fn search<J: Job>(job: &mut J, run: &Run, suggested: &[Assignments]) -> Result<Search> {
    if run.is_sound() {
        return Ok(Search::default());
    }
    let baseline = &job.plan(&Assignments::default())?;
    let mut searcher = Searcher { job, search: Search::default(), baseline, run };
    try_all(&mut searcher, suggested)?;
    put_best_last(&mut searcher.search.fixes);
    Ok(searcher.search)
}

fn try_all<J: Job>(searcher: &mut Searcher<J>, suggested: &[Assignments]) -> Result<()> {
    let (&mut Searcher { baseline, run, .. }, unchanged) = (&mut *searcher, &Assignments::default());
    let Some(fault) = &run.first_non_finite else {
        searcher.lower_the_rate(unchanged)?;
        return searcher.steady(unchanged);
    };
    let Candidates { by_memory, last } = searcher.job.candidates(J::setup(baseline), fault);
    let mut verdict = None;
    for change in searcher.by_cost(suggested.iter().cloned().chain(by_memory))? {
        verdict = searcher.try_change(change.clone())?;
        if verdict == Some(Verdict::Diverges) {
            // If an update led to the fault, the rate may be all that is wrong.
            let is_enough = fault.step > 0 && searcher.lower_the_rate(unchanged)?;
            if !is_enough {
                searcher.lower_the_rate(&change)?;
            }
            searcher.steady(if is_enough { unchanged } else { &change })?;
        }
        if matches!(verdict, Some(Verdict::Confirmed | Verdict::Diverges)) {
            break;
        }
    }
    let is_open = !matches!(verdict, Some(Verdict::Confirmed | Verdict::Diverges));
    // Rows that are enough to break a step are worth knowing of beside a cure.
    let dropping = last.filter(|_| is_open || fault.are_rows_to_blame && run.rows.len() > fault.rows.len());
    let is_dropped = dropping.map(|change| searcher.try_change(change)).transpose()? == Some(Some(Verdict::Confirmed));
    if is_open && !is_dropped && fault.step > 0 && fault.phase != Phase::Loss {
        searcher.lower_the_rate(unchanged)?;
    }
    Ok(())
}

impl<J: Job> Searcher<'_, J> {
    /// The changes that can be run and that differ from one another.
    fn by_cost(&mut self, changes: impl Iterator<Item = Assignments>) -> Result<Vec<Assignments>> {
        let mut candidates: Vec<(J::Plan, Assignments)> = Vec::new();
        for change in changes.map(|change| trimmed(change, J::setup(self.baseline))) {
            let Some(plan) = self.plan(&change)? else { continue };
            if [self.baseline].into_iter().chain(candidates.iter().map(|it| &it.0)).all(|it| !J::are_alike(it, &plan)) {
                candidates.push((plan, change));
            }
        }
        candidates.sort_by_key(|(plan, _)| J::setup(plan).training_bytes);
        Ok(candidates.into_iter().map(|(_, change)| change).collect())
    }

    /// `None` for a change that cannot be run, which is noted once.
    fn plan(&mut self, change: &Assignments) -> Result<Option<J::Plan>> {
        let why = match (J::obstacle(change), self.job.plan(change)) {
            (Some(why), _) => why.to_owned(),
            (_, Err(error @ (Error::Read(_) | Error::Device(_)))) => return Err(error),
            (_, Err(error)) => error.to_string(),
            (_, Ok(plan)) => return Ok(Some(plan)),
        };
        if self.search.untried.iter().all(|(other, _)| other != change) {
            self.search.untried.push((change.clone(), why));
        }
        Ok(None)
    }

    pub fn measure(&mut self, change: Assignments) -> Result<Option<Fix>> {
        let Some(plan) = self.plan(&change)? else { return Ok(None) };
        match try_fix(self.job, (self.baseline, self.run), (&plan, change.clone()), true) {
            Err(Error::Memory(why) | Error::Data(why) | Error::Refused(why)) => self.search.untried.push((change, why)),
            outcome => return outcome.map(Some),
        }
        Ok(None)
    }

    pub fn try_change(&mut self, change: Assignments) -> Result<Option<Verdict>> {
        let is_known = self.search.fixes.iter().any(|fix| fix.change == change);
        let fix = if is_known { None } else { self.measure(change)? };
        let verdict = fix.as_ref().map(|fix| fix.verdict);
        self.search.fixes.extend(fix);
        Ok(verdict)
    }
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
    if phase == Phase::Optimizer && settings.optimizer.has_eps() && settings.eps < 1e-6 {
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
