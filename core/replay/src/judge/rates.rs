//! What the search tries when a run diverges: a lower rate, warm-up and clipping.

use super::Job;
use super::search::Searcher;
use crate::{Assignments, Result, Verdict};

/// No model is fine-tuned at more, so the search skips what lies above.
const HIGHEST_RATE: f64 = 0.1;
const LOWEST_RATE: f64 = 1e-8;
const WARMUP: usize = 10;

/// The powers of 10 and three times each, from the highest that is at most half of `rate`.
fn rates_below(rate: f64) -> Vec<f64> {
    let all = (1..=8).flat_map(|power| [3, 1].map(|digit| format!("{digit}e-{power}").parse().unwrap_or(0.0)));
    all.filter(|lower| (LOWEST_RATE..=HIGHEST_RATE.min(rate / 2.0)).contains(lower)).collect()
}

fn with(change: &Assignments, key: &str, value: impl Into<ckpt_audit_sdk::Value>) -> Assignments {
    change.0.iter().filter(|(known, _)| known != key).cloned().chain([(key.to_owned(), value.into())]).collect()
}

impl<J: Job> Searcher<'_, J> {
    /// Adds to `change`, under which the run diverges or breaks after an update. Says whether a rate held.
    pub(super) fn lower_the_rate(&mut self, change: &Assignments) -> Result<bool> {
        let rates = rates_below(J::setup(&self.job.plan(change)?).settings.lr);
        let (mut tried, mut has_held) = (Vec::new(), false);
        // It goes down by tens, and then back up to the one that it passed.
        for at in (0..rates.len()).step_by(2) {
            let Some(fix) = self.measure(with(change, "lr", rates[at]))? else { break };
            let fault = fix.run.first_non_finite.as_ref();
            let is_otherwise_bad = fix.verdict == Verdict::Drifts || fault.is_some_and(|fault| fault.step == 0);
            has_held = fix.verdict == Verdict::Confirmed && !fix.run.has_risen;
            let higher = rates[..at].last().filter(|_| has_held).map(|&rate| self.measure(with(change, "lr", rate)));
            tried.extend(higher.transpose()?.flatten().into_iter().chain([fix]));
            if has_held || is_otherwise_bad {
                break;
            }
        }
        // A rate at which the loss rises, though not far, is no advice. One rate that held is enough.
        let is_confirmed = |fix: &crate::Fix| fix.verdict == Verdict::Confirmed;
        let best = tried
            .iter()
            .position(|fix| is_confirmed(fix) && !fix.run.has_risen)
            .or(tried.iter().rposition(is_confirmed));
        for (at, mut fix) in tried.into_iter().enumerate() {
            fix.is_highest_rate = Some(at) == best;
            self.search.fixes.extend((fix.is_highest_rate || !is_confirmed(&fix)).then_some(fix));
        }
        Ok(has_held || best.is_some())
    }

    /// The ways to keep the rate.
    pub(super) fn steady(&mut self, change: &Assignments) -> Result<()> {
        let settings = J::setup(&self.job.plan(change)?).settings.clone();
        let warmup = (self.job.has_many_steps() && settings.warmup == 0).then(|| with(change, "warmup", WARMUP));
        let clipping = settings.max_grad_norm.is_none().then(|| with(change, "max_grad_norm", 1.0));
        warmup.into_iter().chain(clipping).try_for_each(|change| self.try_change(change).map(drop))
    }
}
