//! Judges a fix by comparing the update that it makes with the one that float32 makes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use candle_core::Tensor;
use ckpt_audit_sdk::text::{number, percent};

use crate::kernel::{Formula, Later, formula};
use crate::parameters::{Kind, Parameters};
use crate::session::{Outcome, Purpose};
use crate::settings::{LossScale, Settings};
use crate::{Assignments, Fix, Number, Replay, Result, Run, Step, Trial, Verdict};

const RATIOS: RangeInclusive<f64> = 0.8..=1.25;
const LEAST_COSINE: f64 = 0.9;
/// The share of one tensor's second moments that may be lost.
const MOST_LOST: f64 = 0.01;

/// How each trainable parameter has moved, with the group that it is judged in.
pub struct Update(Vec<(&'static str, Tensor)>);

formula! { pub Difference {} (now, before) -> 1 { [now - before] } }
formula! {
    /// Magnified, since the square of a small update would underflow.
    Products {} (a, b) -> 3 {
        let (a, b) = (a * 65536.0, b * 65536.0);
        [a * a, b * b, a * b]
    }
}

#[derive(Clone, Copy)]
pub struct Comparison {
    group: &'static str,
    pub ratio: f64,
    pub cosine: f64,
}

impl Comparison {
    /// How far it is towards the edge of what is accepted; over 1 is beyond it.
    fn badness(self) -> f64 {
        (self.ratio.ln().abs() / RATIOS.end().ln()).max((1.0 - self.cosine) / (1.0 - LEAST_COSINE))
    }
}

impl Update {
    /// With `halves_apart`, a LoRA's A and B are each a group: B's far larger update would hide A's.
    pub fn since_start(parameters: &Parameters, halves_apart: bool) -> Result<Self> {
        let moves = parameters.trainable().map(|(id, now)| {
            let [moved] = Difference {}.map([now, &parameters.at_start(id)?])?;
            Ok(match parameters.list[id].kind {
                Kind::LoraA if halves_apart => ("lora_A: ", moved),
                Kind::LoraB if halves_apart => ("lora_B: ", moved),
                _ => ("", moved),
            })
        });
        Ok(Self(moves.collect::<Result<_>>()?))
    }

    fn compare(&self, reference: &Self) -> Result<Option<Comparison>> {
        let mut sums = Sums::default();
        for ((group, own), (_, wanted)) in self.0.iter().zip(&reference.0) {
            sums.add(group, own, wanted)?;
        }
        sums.worst()
    }
}

/// Two updates' sums of squares and of products, each with its group.
#[derive(Default)]
pub struct Sums(Vec<(&'static str, Later<3>)>);

impl Sums {
    pub fn add(&mut self, group: &'static str, own: &Tensor, wanted: &Tensor) -> Result<()> {
        self.0.push((group, Products {}.sum([own, wanted])?));
        Ok(())
    }

    /// The worst group, or `None` when the reference does not move one of them.
    pub fn worst(self) -> Result<Option<Comparison>> {
        let (names, sums): (Vec<_>, Vec<_>) = self.0.into_iter().unzip();
        let mut groups = BTreeMap::<_, [f64; 3]>::new();
        for (group, sums) in names.into_iter().zip(Later::get_all(sums)?) {
            groups.entry(group).or_default().iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        }
        let compared = groups.into_iter().map(|(group, [own, wanted, shared])| {
            let cosine = if own > 0.0 { shared / (own * wanted).sqrt() } else { 0.0 };
            (wanted > 0.0 && wanted.is_finite()).then(|| Comparison { group, ratio: (own / wanted).sqrt(), cosine })
        });
        let compared: Option<Vec<_>> = compared.collect();
        Ok(compared.and_then(|all| all.into_iter().max_by(|a, b| a.badness().total_cmp(&b.badness()))))
    }
}

/// Judges fixes of one baseline. It keeps the last reference, which most changes of precision share.
pub struct Judge<'a> {
    replay: &'a Replay<'a>,
    eps: f64,
    failed_on: &'a [u64],
    stops_at_fault: bool,
    reference: Option<(Settings, Outcome)>,
}

impl<'a> Judge<'a> {
    pub fn new(replay: &'a Replay<'a>, baseline: Trial, run: &'a Run, stops_at_fault: bool) -> Result<Self> {
        let eps = Settings::new(baseline.recipe, baseline.rows)?.eps;
        let failed_on = run.first_non_finite.as_ref().map_or(&[][..], |fault| &fault.rows);
        Ok(Self { replay, eps, failed_on, stops_at_fault, reference: None })
    }

    pub fn judge(&mut self, fixed: Trial, change: Assignments) -> Result<Fix> {
        let settings = Settings::new(fixed.recipe, fixed.rows)?;
        let purpose = Purpose::Fix { failed_on: self.failed_on, stops_at_fault: self.stops_at_fault };
        let outcome = self.replay.run(&change.to_string(), fixed, &settings, purpose)?;
        let (verdict, reason, comparison) = match (&outcome.run.first_non_finite, &outcome.update) {
            (Some(fault), _) => {
                (Verdict::Fails, format!("not finite in step {}, {}", fault.step, fault.phase.name()), None)
            }
            (None, update) => {
                let reference = self.reference(fixed, &settings, &outcome)?;
                // Weight decay moves the weights even when no gradient does.
                let learns = reference.all_steps.iter().any(|step| step.grad_norm.0 > 0.0);
                let comparison = match (update, &reference.update) {
                    (Some(update), Some(wanted)) if learns => update.compare(wanted)?,
                    _ => None,
                };
                let (verdict, reason) =
                    decide(&outcome.all_steps, comparison, reference.run.first_non_finite.is_none());
                (verdict, reason, comparison)
            }
        };
        Ok(Fix {
            how_to_apply: Vec::new(),
            change,
            verdict,
            reason,
            update_ratio: comparison.map(|comparison| Number(comparison.ratio)),
            update_cosine: comparison.map(|comparison| Number(comparison.cosine)),
            run: outcome.run,
        })
    }

    /// The float32 run for these settings. A fix that is itself that run serves as its own.
    fn reference<'b>(&'b mut self, fixed: Trial, settings: &Settings, own: &'b Outcome) -> Result<&'b Outcome> {
        let wanted = settings.reference(self.eps);
        let is_float32 = own.is_float32 && settings.autocast.is_none();
        if is_float32 && settings.eps == self.eps && settings.loss_scale == LossScale::None {
            return Ok(own);
        }
        let kept = self.reference.take().filter(|(settings, _)| *settings == wanted);
        let reference = match kept {
            Some((_, reference)) => reference,
            None => self.replay.run("float32 reference", fixed, &wanted, Purpose::Reference)?,
        };
        Ok(&self.reference.insert((wanted, reference)).1)
    }
}

pub fn decide(steps: &[Step], comparison: Option<Comparison>, is_reference_finite: bool) -> (Verdict, String) {
    let worst = |share: fn(&Step) -> f64| steps.iter().map(share).fold(0.0, f64::max);
    let (rounded_away, lost) = (worst(|step| step.updates_rounded_away), worst(|step| step.second_moments_lost));
    let Some(Comparison { group, ratio, cosine }) = comparison else {
        let reason = match is_reference_finite {
            false => "float32 itself is not finite, so nothing can be confirmed",
            true => "nothing is learnt even in float32, so nothing can be confirmed",
        };
        return (Verdict::Drifts, reason.to_owned());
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
