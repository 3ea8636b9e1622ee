//! One pass over the recorded weights, updating each piece under a plan and, to judge it, under the reference.

use std::ops::Range;

use ckpt_audit_compute::formulas::{Difference, Same, Scale};
use ckpt_audit_compute::{Figures, Formula, Later, Precision, Tensor};
use ckpt_audit_sdk::text::is_lora;

use super::Recorded;
use super::agreement::{Sample, compare};
use super::plan::Plan;
use crate::judge::{Group, Outcome, Reference, Sums};
use crate::optimizers::{self, Counts, Prepare, PreparedSquare, root_of_sum, state};
use crate::places::Place;
use crate::watch::{Tally, magnitude};
use crate::{Agreement, Error, Fault, Number, Phase, Progress, Result, Run, SavedState, Step, Stored};

const PIECE: u64 = 1 << 22;

pub struct Sweep<'a> {
    pub recorded: &'a Recorded<'a>,
    pub place: &'a Place,
}

/// A piece of a weight after its update.
struct Updated {
    before: Tensor,
    after: Tensor,
    counts: Later,
}

/// What a sweep has asked of the device. It is read at the end.
#[derive(Default)]
struct Queued {
    squares: Vec<Later>,
    /// With the weight's place.
    counts: Vec<(usize, Later)>,
    reference_counts: Vec<Later>,
    sums: Vec<(Group, Later)>,
}

impl Sweep<'_> {
    pub fn run(&self, name: &str, plan: &Plan, reference: Option<&Plan>) -> Result<(Outcome, Agreement)> {
        let Recorded { weights, gradient_scale, .. } = *self.recorded;
        let (mut queued, mut agreement, mut samples) = (Queued::default(), Agreement::default(), Vec::new());
        let is_judged_adam = reference.is_some() && plan.setup.settings.optimizer.has_eps();
        let stand_ins = if is_judged_adam { self.halves_of_a_new_lora()? } else { None };
        for (at, weight) in weights.iter().enumerate() {
            (self.recorded.progress)(Progress { run: name, task: "optimizer", done: at, total: weights.len() });
            let Some(recorded) = &weight.gradient else { continue };
            let is_stood_in = stand_ins.as_ref().is_some_and(|places| places.contains(&at));
            for range in pieces(&weight.before) {
                let (raw, start) = (self.load(recorded, &range)?, self.load(&weight.before, &range)?);
                queued.squares.push(self.squares(&raw)?);
                // Adam moves a weight by about the rate whatever its gradient, so any of a usual size will do.
                let gradient =
                    if is_stood_in { Scale { by: gradient_scale as f32 }.of([&start]).exact()? } else { raw };
                let own = self.update(plan, at, &range, [&start, &gradient])?;
                if let Some(reference) = reference {
                    let wanted = self.update(reference, at, &range, [&start, &gradient])?;
                    let moved = |it: &Updated| Difference {}.of([&it.after, &it.before]).exact();
                    let group = if is_stood_in { Group::LoraA } else { Group::Others };
                    queued.sums.push(Sums::queue(group, &moved(&own)?, &moved(&wanted)?)?);
                    queued.reference_counts.push(wanted.counts);
                } else {
                    samples.extend(self.sample(plan, at, range, &own)?);
                }
                queued.counts.push((at, own.counts));
            }
            if samples.iter().map(|sample: &Sample| sample.pytorch.len() as u64).sum::<u64>() > PIECE / 4 {
                compare(&mut agreement, std::mem::take(&mut samples))?;
            }
            agreement.non_finite_recorded = agreement.non_finite_recorded.saturating_add(weight.non_finite_after);
        }
        compare(&mut agreement, samples)?;
        let mut outcome = self.conclude(plan, queued, &mut agreement)?;
        let note = "a new LoRA's A has no gradient yet, so it is judged on a stand-in";
        outcome.run.notes.extend(stand_ins.map(|_| note.to_owned()));
        Ok((outcome, agreement))
    }

    fn conclude(&self, plan: &Plan, queued: Queued, agreement: &mut Agreement) -> Result<Outcome> {
        let (mut all, mut elements, mut most_lost, mut fault) = (Counts::default(), 0.0, 0f64, None);
        for pieces in queued.counts.chunk_by(|a, b| a.0 == b.0) {
            let (at, mut counts) = (pieces[0].0, Counts::default());
            for (_, piece) in pieces {
                counts += Counts::of(piece)?;
            }
            if counts.bad_weights + counts.bad_state > 0.0 && fault.is_none() {
                fault = Some(self.explain(plan, at, &counts)?);
            }
            elements += self.recorded.weights[at].count() as f64;
            most_lost = most_lost.max(counts.second_moments_lost());
            all += counts;
        }
        agreement.non_finite_replayed = all.bad_weights as u64;

        let norm = root_of_sum(&queued.squares)?;
        let steps = vec![Step {
            loss: self.recorded.loss,
            grad_norm: Number(self.recorded.norm_before_clipping.unwrap_or(norm)),
            updates_rounded_away: Tally { hit: all.rounded_away, of: all.updates }.share(),
            second_moments_lost: most_lost,
            weights_non_finite: Tally { hit: all.bad_weights, of: elements }.share(),
            ..Step::default()
        }];
        let run = Run {
            settings: plan.setup.in_effect.clone(),
            steps: steps.clone(),
            first_non_finite: fault,
            training_bytes: plan.setup.training_bytes,
            notes: plan.notes.clone(),
            ..self.recorded.unreplayed()
        };
        let wanted = queued.reference_counts.iter().map(Counts::of).collect::<Result<Vec<_>>>()?;
        let is_finite = wanted.iter().all(|counts| counts.bad_weights == 0.0);
        Ok(Outcome {
            run,
            steps,
            reference: Reference { is_finite, has_gradient: norm > 0.0, sums: Sums::of(queued.sums)? },
        })
    }

    /// The norm of the recorded gradients, unscaled.
    pub fn norm(&self) -> Result<f64> {
        let gradients = self.recorded.weights.iter().filter_map(|weight| weight.gradient.as_ref());
        let all = gradients.flat_map(|it| pieces(it).map(move |range| self.squares(&self.load(it, &range)?)));
        root_of_sum(&all.collect::<Result<Vec<_>>>()?)
    }

    fn squares(&self, gradient: &Tensor) -> Result<Later> {
        let unscale = self.recorded.gradient_scale.recip() as f32;
        Ok(PreparedSquare { prepare: Prepare { unscale, clip: 1.0, precision: Precision::F32 } }.totals([gradient])?)
    }

    /// If some half of an adapter is still zero, the places of the other halves, which it leaves with no gradient.
    fn halves_of_a_new_lora(&self) -> Result<Option<Vec<usize>>> {
        let halves = || self.recorded.weights.iter().enumerate().filter(|(_, weight)| is_lora(&weight.name));
        let before = self.peaks(halves().map(|(_, weight)| Some(&weight.before)))?;
        if !before.contains(&0.0) {
            return Ok(None);
        }
        let gradients = self.peaks(halves().map(|(_, weight)| weight.gradient.as_ref()))?;
        let stood_in =
            halves().zip(before).zip(gradients).filter(|&((_, before), gradient)| before > 0.0 && gradient == 0.0);
        Ok(Some(stood_in.map(|(((at, _), _), _)| at).collect()))
    }

    fn update(&self, plan: &Plan, at: usize, range: &Range<u64>, [start, gradient]: [&Tensor; 2]) -> Result<Updated> {
        let (weight, fresh) = (&self.recorded.weights[at], SavedState::default());
        let (optimizer @ (settings, _), prepare) = plan.of_weight(at, weight);
        let saved = if state::resumes(settings, &weight.state, start.shape()) { &weight.state } else { &fresh };
        let precision = state::precision(settings, prepare.precision);
        let moment = |kept: state::Kept| match saved.get(kept.key) {
            Some(stored) => self.load_as(stored, range, precision),
            None => Ok(self.place.device.zeros(start.shape(), precision)?),
        };
        let moments: Vec<_> = state::layout(settings, start.shape()).into_iter().map(moment).collect::<Result<_>>()?;
        let before = start.rounded(plan.precisions[at])?;
        let after = Same {}.of([&before]).rounded(prepare.precision)?;
        let counts =
            optimizers::update(optimizer, saved.step.saturating_add(1), prepare, [&after, gradient], &moments)?;
        Ok(Updated { before, after, counts })
    }

    /// As much of a piece as PyTorch's own result was kept of.
    fn sample(&self, plan: &Plan, at: usize, range: Range<u64>, own: &Updated) -> Result<Option<Sample>> {
        let weight = &self.recorded.weights[at];
        let Some(kept) = &weight.after else { return Ok(None) };
        let count = range.end.min(kept.shape.iter().product()).saturating_sub(range.start) as usize;
        if count == 0 {
            return Ok(None);
        }
        let mut pytorch = vec![0.0; count];
        self.recorded.source.floats(kept.id, range.start, &mut pytorch).map_err(Error::Read)?;
        let (before, replayed) = (own.before.narrow(0, 0..count).copy()?, own.after.narrow(0, 0..count).copy()?);
        Ok(Some(Sample {
            before,
            replayed,
            pytorch,
            precision: plan.precisions[at],
            usual_update: plan.usual_update(weight),
        }))
    }

    fn explain(&self, plan: &Plan, at: usize, counts: &Counts) -> Result<Fault> {
        let weight = &self.recorded.weights[at];
        let ((settings, _), Prepare { precision, .. }) = plan.of_weight(at, weight);
        let tensors = [
            ("weight", Some(&weight.before)),
            ("gradient", weight.gradient.as_ref()),
            ("first moment", weight.state.get("exp_avg").or(weight.state.get("momentum_buffer"))),
            ("second moment", weight.state.get("exp_avg_sq").or(weight.state.get("square_avg"))),
        ];
        let mut lead_up = Vec::new();
        for ((what, stored), peak) in tensors.into_iter().zip(self.peaks(tensors.map(|(_, stored)| stored))?) {
            let scale = if what == "gradient" { self.recorded.gradient_scale as f32 } else { 1.0 };
            lead_up.extend(stored.map(|_| magnitude(Phase::Optimizer, &weight.name, what, peak / scale, precision)));
        }
        let already_bad = lead_up.iter().find(|seen| !precision.round(seen.peak.0 as f32).is_finite());
        let (phase, cause) = match already_bad.map(|seen| seen.what) {
            Some("weight") => (Phase::Forward, format!("it is already NaN or infinite as {}", precision.name())),
            Some("gradient") => (Phase::Backward, format!("its gradient is NaN or infinite as {}", precision.name())),
            Some(_) => (Phase::Optimizer, optimizers::state_was_bad(precision)),
            None => (Phase::Optimizer, counts.explain(weight.count() as f64, settings.eps, precision)),
        };
        Ok(Fault {
            are_rows_to_blame: false,
            step: 0,
            phase,
            site: weight.name.clone(),
            cause,
            rows: Vec::new(),
            lead_up,
            op: None,
            source: None,
        })
    }

    /// The greatest magnitude of each, and 0 for a `None`.
    fn peaks<'s>(&self, tensors: impl IntoIterator<Item = Option<&'s Stored>>) -> Result<Vec<f32>> {
        let queue = |stored: Option<&Stored>| -> Result<Vec<Later>> {
            let pieces = stored.into_iter().flat_map(|stored| pieces(stored).map(move |range| (stored, range)));
            pieces.map(|(stored, range)| Ok(self.load(stored, &range)?.measure()?)).collect()
        };
        let read = |pieces: &Vec<Later>| {
            let mut whole = Figures::default();
            pieces.iter().try_for_each(|piece| piece.get().map(|piece| whole.merge(&piece)))?;
            Ok(whole.peak)
        };
        tensors.into_iter().map(queue).collect::<Result<Vec<_>>>()?.iter().map(read).collect()
    }

    fn load(&self, stored: &Stored, range: &Range<u64>) -> Result<Tensor> {
        self.load_as(stored, range, Precision::of(stored.dtype).unwrap_or(Precision::F32))
    }

    fn load_as(&self, stored: &Stored, range: &Range<u64>, precision: Precision) -> Result<Tensor> {
        let shape = [(range.end - range.start) as usize];
        stored.load((self.recorded.source, &self.place.device), range.start, &shape, precision)
    }
}

fn pieces(stored: &Stored) -> impl Iterator<Item = Range<u64>> + use<> {
    let count: u64 = stored.shape.iter().product();
    (0..count).step_by(PIECE as usize).map(move |start| start..count.min(start + PIECE))
}
