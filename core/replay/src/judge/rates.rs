//! What the search tries when a run diverges: a lower rate, warm-up and clipping.

use super::Job;
use super::search::Searcher;
use crate::{Assignments, Fix, Result, Verdict};

/// No model is fine-tuned at more, so the search skips what lies above.
const HIGHEST_RATE: f64 = 0.1;
const LOWEST_RATE: f64 = 1e-8;
/// The steps of a warm-up that replay chooses.
pub const WARMUP: usize = 10;

/// The powers of 10 and three times each, from the highest that is at most half of `rate`.
fn rates_below(rate: f64) -> Vec<f64> {
    let all = (1..=8).flat_map(|power| [3, 1].map(|digit| format!("{digit}e-{power}").parse().unwrap_or(0.0)));
    all.filter(|lower| (LOWEST_RATE..=HIGHEST_RATE.min(rate / 2.0)).contains(lower)).collect()
}

fn with(change: &Assignments, key: &str, value: impl Into<ckpt_audit_sdk::Value>) -> Assignments {
    change.0.iter().filter(|(known, _)| known != key).cloned().chain([(key.to_owned(), value.into())]).collect()
}

/// A rate at which the loss rises, though not far, is no advice.
fn held(fix: &Fix) -> bool {
    fix.verdict == Verdict::Confirmed && !fix.run.has_risen
}

/// Puts the fix to use at the end of a search's: the highest rate that held, or else the first that was confirmed. Other
/// rates that were confirmed are left out.
pub fn put_best_last(fixes: &mut Vec<Fix>) {
    let rate = |fix: &Fix| fix.change.get("lr").as_f64().filter(|_| fix.verdict == Verdict::Confirmed);
    let worth = |fix: &Fix| rate(fix).map(|rate| (held(fix), if held(fix) { rate } else { -rate }));
    let rated = (0..fixes.len()).filter_map(|at| Some((worth(&fixes[at])?, at)));
    let highest = rated.max_by(|a, b| a.0.0.cmp(&b.0.0).then(a.0.1.total_cmp(&b.0.1))).map(|(_, at)| at);
    if let Some(at) = highest.or(fixes.iter().position(|fix| fix.verdict == Verdict::Confirmed)) {
        let best = Fix { is_highest_rate: highest.is_some(), ..fixes.remove(at) };
        fixes.retain(|fix| rate(fix).is_none());
        fixes.push(best);
    }
}

impl<J: Job> Searcher<'_, J> {
    /// Adds to `change`, under which the run diverges or breaks after an update. Says whether a rate is confirmed.
    pub(super) fn lower_the_rate(&mut self, change: &Assignments) -> Result<bool> {
        let rates = rates_below(J::setup(&self.job.plan(change)?).settings.lr);
        let mut is_cured = false;
        // It goes down by tens, and then back up to the one that it passed.
        for at in (0..rates.len()).step_by(2) {
            let Some(fix) = self.measure(with(change, "lr", rates[at]))? else { break };
            let fault = fix.run.first_non_finite.as_ref();
            let is_otherwise_bad = fix.verdict == Verdict::Drifts || fault.is_some_and(|fault| fault.step == 0);
            let (is_confirmed, has_held) = (fix.verdict == Verdict::Confirmed, held(&fix));
            self.search.fixes.push(fix);
            if let Some(&passed) = rates[..at].last().filter(|_| has_held) {
                self.try_change(with(change, "lr", passed))?;
            }
            is_cured |= is_confirmed;
            if has_held || is_otherwise_bad {
                break;
            }
        }
        Ok(is_cured)
    }

    /// The ways to keep the rate.
    pub(super) fn steady(&mut self, change: &Assignments) -> Result<()> {
        let settings = J::setup(&self.job.plan(change)?).settings.clone();
        let warmup = (self.job.has_many_steps() && settings.warmup == 0).then(|| with(change, "warmup", WARMUP));
        let clipping = settings.max_grad_norm.is_none().then(|| with(change, "max_grad_norm", 1.0));
        warmup.into_iter().chain(clipping).try_for_each(|change| self.try_change(change).map(drop))
    }
}
