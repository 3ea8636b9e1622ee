//! Judges a fix by comparing the update that it makes with the one that float32 makes.

use std::ops::RangeInclusive;

use ckpt_audit_sdk::text::{number, percent};

use super::{Asked, Group, Job, Outcome, Reference};
use crate::{Assignments, Fix, Number, Result, Run, Step, Verdict};

const RATIOS: RangeInclusive<f64> = 0.8..=1.25;
const LEAST_COSINE: f64 = 0.9;
/// The share of one tensor's second moments that may be lost.
const MOST_LOST: f64 = 0.01;

#[derive(Clone, Copy)]
struct Comparison {
    group: Group,
    ratio: f64,
    cosine: f64,
}

impl Comparison {
    /// The worst group, or `None` when the reference does not move one of them.
    fn worst(reference: &Reference) -> Option<Self> {
        let compared = reference.sums.0.iter().map(|(&group, &[own, wanted, shared])| {
            let cosine = if own > 0.0 { shared / (own * wanted).sqrt() } else { 0.0 };
            (wanted > 0.0 && wanted.is_finite()).then(|| Self { group, ratio: (own / wanted).sqrt(), cosine })
        });
        let worst =
            compared.collect::<Option<Vec<_>>>()?.into_iter().max_by(|a, b| a.badness().total_cmp(&b.badness()));
        // Weight decay moves the weights even when no gradient does.
        worst.filter(|_| reference.has_gradient)
    }

    /// How far it is towards the edge of what is accepted; over 1 is beyond it.
    fn badness(self) -> f64 {
        (self.ratio.ln().abs() / RATIOS.end().ln()).max((1.0 - self.cosine) / (1.0 - LEAST_COSINE))
    }
}

/// Judges one change of the user's. `baseline` is what their own settings gave.
pub fn judge<J: Job>(job: &mut J, baseline: &Run, change: Assignments) -> Result<Fix> {
    let (plan, own) = (job.plan(&change)?, job.plan(&Assignments::default())?);
    try_fix(job, (&own, baseline), (&plan, change), false)
}

pub(super) fn try_fix<J: Job>(
    job: &mut J,
    (baseline, failed): (&J::Plan, &Run),
    (plan, change): (&J::Plan, Assignments),
    stops_at_fault: bool,
) -> Result<Fix> {
    let failed_on = failed.first_non_finite.as_ref().map_or(&[][..], |fault| &fault.rows);
    let asked = Asked { name: &change.to_string(), baseline, failed_on, stops_at_fault };
    let Outcome { run, steps, reference } = job.measure(plan, &asked)?;
    let comparison = Comparison::worst(&reference).filter(|_| run.first_non_finite.is_none());
    let (verdict, reason) = match &run.first_non_finite {
        Some(fault) => (Verdict::Fails, format!("not finite in step {}, {}", fault.step, fault.phase.name())),
        None => match (decide(&steps, comparison, reference.is_finite), &run.divergence) {
            ((Verdict::Confirmed, figures), Some(divergence)) => {
                (Verdict::Diverges, format!("{figures}, but {divergence}"))
            }
            (decided, _) => decided,
        },
    };
    Ok(Fix {
        how_to_apply: Vec::new(),
        is_highest_rate: false,
        change,
        verdict,
        reason,
        update_ratio: comparison.map(|comparison| Number(comparison.ratio)),
        update_cosine: comparison.map(|comparison| Number(comparison.cosine)),
        run,
    })
}

fn decide(steps: &[Step], comparison: Option<Comparison>, is_reference_finite: bool) -> (Verdict, String) {
    let worst = |share: fn(&Step) -> f64| steps.iter().map(share).fold(0.0, f64::max);
    let (rounded_away, lost) = (worst(|step| step.updates_rounded_away), worst(|step| step.second_moments_lost));
    let Some(Comparison { group, ratio, cosine }) = comparison else {
        let reason = match is_reference_finite {
            false => "float32 itself is not finite, so nothing can be confirmed",
            true => "nothing is learnt even in float32, so nothing can be confirmed",
        };
        return (Verdict::Drifts, reason.to_owned());
    };
    let group = match group {
        Group::Others => "",
        Group::LoraA => "lora_A: ",
        Group::LoraB => "lora_B: ",
    };
    let figures = format!("{ratio:.2}x, cosine {cosine:.2}");
    let reason = if ratio > *RATIOS.end() {
        format!("{group}{}x too large", number(ratio))
    } else if !RATIOS.contains(&ratio) || cosine < LEAST_COSINE {
        let why = if rounded_away > 0.1 { format!("; {} rounded away", percent(rounded_away)) } else { String::new() };
        format!("{group}{figures}{why}")
    } else if lost > MOST_LOST {
        format!("{figures}; up to {} of second moments stored as 0", percent(lost))
    } else {
        return (Verdict::Confirmed, figures);
    };
    (Verdict::Drifts, reason)
}
