//! One pass over the recorded weights, updating each piece under a plan and, to judge it, under the reference.

use std::ops::Range;

use candle_core::{DType, Tensor};
use ckpt_audit_sdk::text::is_lora;

use super::Recorded;
use super::agreement::compare;
use super::plan::Plan;
use crate::kernel::{self, Formula, Later, Round, Scale};
use crate::optimizers::{self, Counts, Prepare, PreparedSquare};
use crate::precision::Precision;
use crate::settings::Optimizer;
use crate::verdict::{Comparison, Difference, Sums};
use crate::watch::{Tally, magnitude};
use crate::{Agreement, Error, Fault, Number, Phase, Progress, Result, Run, SavedState, Step, Stored};

const PIECE: u64 = 1 << 22;
const ROW: usize = 1024;

pub struct Swept {
    pub run: Run,
    pub agreement: Agreement,
    pub comparison: Option<Comparison>,
    pub is_reference_finite: bool,
}

/// A piece of a weight, with its gradient and moments.
struct Piece {
    weight: Tensor,
    gradient: Tensor,
    moments: Vec<Tensor>,
    steps: u64,
}

impl Recorded<'_> {
    pub(super) fn sweep(&self, name: &str, plan: &Plan, reference: Option<&Plan>) -> Result<Swept> {
        let (mut agreement, mut sums, mut fault) = (Agreement::default(), Sums::default(), None);
        let (mut all, mut elements, mut most_lost, mut squares) = (Counts::default(), 0.0, 0f64, 0.0);
        let (mut is_reference_finite, mut notes) = (true, plan.notes.clone());
        let stands_in = reference.is_some() && plan.settings.optimizer != Optimizer::Sgd && self.has_new_lora()?;
        if stands_in {
            notes.push("a new LoRA's A has no gradient yet, so it is judged on a stand-in".to_owned());
        }
        for (at, weight) in self.weights.iter().enumerate() {
            (self.progress)(Progress { run: name, task: "optimizer", done: at, total: self.weights.len() });
            let Some(recorded) = &weight.gradient else { continue };
            let is_stood_in =
                stands_in && is_lora(&weight.name) && self.peak(recorded)? == 0.0 && self.peak(&weight.before)? > 0.0;
            let mut counts = Counts::default();
            for range in pieces(weight.count()) {
                let raw = self.load(recorded, range.clone())?;
                squares += self.squares(&raw)?;
                let start = self.load(&weight.before, range.clone())?;
                // Adam moves a weight by about the rate whatever its gradient, so any of a usual size will do.
                let gradient = if is_stood_in { scaled(&start, self.gradient_scale as f32)? } else { raw };
                let update = |plan: &Plan| -> Result<(Counts, Tensor, Tensor)> {
                    let before = kernel::round(&start, plan.precisions[at])?;
                    let piece = self.piece(plan, at, range.clone(), &before, &gradient)?;
                    let (optimizer, prepare) = plan.of_weight(at, weight);
                    let tensors = [&piece.weight, &piece.gradient];
                    let counts = optimizers::update(optimizer, piece.steps, prepare, tensors, &piece.moments)?;
                    Ok((Later::get_all([counts])?[0].into(), before, piece.weight))
                };
                let (more, before, after) = update(plan)?;
                counts += more;
                if let Some(reference) = reference {
                    let (wanted_counts, wanted_before, wanted) = update(reference)?;
                    is_reference_finite &= wanted_counts.bad_weights == 0.0;
                    let ([own], [wanted]) =
                        (Difference {}.map([&after, &before])?, Difference {}.map([&wanted, &wanted_before])?);
                    sums.add(if is_stood_in { "lora_A: " } else { "" }, &own, &wanted)?;
                } else if let Some(kept) = &weight.after {
                    let end = range.end.min(kept.shape.iter().product());
                    if range.start < end {
                        let pytorch = self.floats(kept, range.start..end)?;
                        compare(
                            &mut agreement,
                            &before,
                            &after,
                            &pytorch,
                            (plan.precisions[at], plan.usual_update(weight)),
                        )?;
                    }
                }
            }
            if counts.bad_weights + counts.bad_state > 0.0 && fault.is_none() {
                fault = Some(self.explain(plan, at, &counts)?);
            }
            agreement.non_finite_recorded = agreement.non_finite_recorded.saturating_add(weight.non_finite_after);
            (elements, most_lost) = (elements + weight.count() as f64, most_lost.max(counts.second_moments_lost()));
            all += counts;
        }
        agreement.non_finite_replayed = all.bad_weights as u64;

        let step = Step {
            loss: self.loss,
            grad_norm: Number(self.norm_before_clipping.unwrap_or(squares.sqrt())),
            updates_rounded_away: Tally { hit: all.rounded_away, of: all.updates }.share(),
            second_moments_lost: most_lost,
            weights_non_finite: Tally { hit: all.bad_weights, of: elements }.share(),
            ..Step::default()
        };
        let (settings, training_bytes) = (plan.described.clone(), plan.training_bytes);
        let run =
            Run { settings, steps: vec![step], first_non_finite: fault, training_bytes, notes, ..self.unreplayed() };
        // Weight decay moves the weights even when no gradient does.
        Ok(Swept { run, agreement, comparison: sums.worst()?.filter(|_| squares > 0.0), is_reference_finite })
    }

    /// The norm of the recorded gradients, unscaled.
    pub fn norm(&self) -> Result<f64> {
        let mut squares = 0.0;
        for gradient in self.weights.iter().filter_map(|weight| weight.gradient.as_ref()) {
            for range in pieces(gradient.shape.iter().product()) {
                squares += self.squares(&self.load(gradient, range)?)?;
            }
        }
        Ok(squares.sqrt())
    }

    fn squares(&self, gradient: &Tensor) -> Result<f64> {
        let prepare = Prepare { unscale: self.gradient_scale.recip() as f32, clip: 1.0, precision: Precision::F32 };
        Ok(Later::get_all([PreparedSquare { prepare }.sum([gradient])?])?[0][0])
    }

    /// Whether some half of an adapter is still zero, which leaves the other half with no gradient.
    fn has_new_lora(&self) -> Result<bool> {
        for weight in self.weights.iter().filter(|weight| is_lora(&weight.name)) {
            if self.peak(&weight.before)? == 0.0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn piece(&self, plan: &Plan, at: usize, range: Range<u64>, before: &Tensor, gradient: &Tensor) -> Result<Piece> {
        let (weight, fresh) = (&self.weights[at], SavedState::default());
        let ((settings, _), prepare) = plan.of_weight(at, weight);
        let saved = if optimizers::resumes(settings, &weight.state) { &weight.state } else { &fresh };
        let moment = |stored: &Option<Stored>| -> Result<Tensor> {
            let Some(stored) = stored else { return Ok(Tensor::zeros(before.shape(), DType::F32, self.device)?) };
            let moment = self.load(stored, range.clone())?;
            Round { to: prepare.precision }.update::<1>([&moment])?;
            Ok(moment)
        };
        let mut moments = vec![moment(&saved.first_moment)?];
        if settings.optimizer != Optimizer::Sgd {
            moments.push(moment(&saved.second_moment)?);
        }
        Ok(Piece { weight: before.copy()?, gradient: gradient.clone(), moments, steps: saved.step.saturating_add(1) })
    }

    fn explain(&self, plan: &Plan, at: usize, counts: &Counts) -> Result<Fault> {
        let weight = &self.weights[at];
        let ((settings, _), Prepare { precision, .. }) = plan.of_weight(at, weight);
        let tensors = [
            ("weight", Some(&weight.before)),
            ("gradient", weight.gradient.as_ref()),
            ("first moment", weight.state.first_moment.as_ref()),
            ("second moment", weight.state.second_moment.as_ref()),
        ];
        let mut lead_up = Vec::new();
        for (what, stored) in tensors.into_iter().filter_map(|(what, stored)| Some((what, stored?))) {
            let scale = if what == "gradient" { self.gradient_scale as f32 } else { 1.0 };
            lead_up.push(magnitude(Phase::Optimizer, &weight.name, what, self.peak(stored)? / scale, precision));
        }
        let already_bad = lead_up.iter().find(|seen| !precision.round(seen.peak.0 as f32).is_finite());
        let (phase, cause) = match already_bad.map(|seen| seen.what) {
            Some("weight") => (Phase::Forward, format!("it is already NaN or infinite as {}", precision.name())),
            Some("gradient") => (Phase::Backward, format!("its gradient is NaN or infinite as {}", precision.name())),
            Some(_) => (Phase::Optimizer, optimizers::state_was_bad(precision)),
            None => (Phase::Optimizer, counts.explain(weight.count() as f64, settings.eps, precision)),
        };
        Ok(Fault { step: 0, phase, site: weight.name.clone(), cause, rows: Vec::new(), lead_up })
    }

    fn peak(&self, stored: &Stored) -> Result<f32> {
        let mut highest = 0f32;
        for range in pieces(stored.shape.iter().product()) {
            let peak = kernel::peaks([&self.load(stored, range)?])?[0];
            highest = if peak.is_nan() || peak > highest { peak } else { highest };
        }
        Ok(highest)
    }

    fn floats(&self, stored: &Stored, range: Range<u64>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; (range.end - range.start) as usize];
        (self.read)(stored.id, range.start, &mut values).map_err(Error::Read)?;
        Ok(values)
    }

    fn load(&self, stored: &Stored, range: Range<u64>) -> Result<Tensor> {
        let values = self.floats(stored, range)?;
        // Kernels share out whole rows among threads.
        let width = if values.len().is_multiple_of(ROW) { ROW } else { values.len() };
        let rows = values.len() / width;
        Ok(Tensor::from_vec(values, (rows, width), self.device)?)
    }
}

/// Ranges that are whole rows, and then what is left.
fn pieces(count: u64) -> impl Iterator<Item = Range<u64>> {
    let whole = count - count % ROW as u64;
    let ranges = (0..whole).step_by(PIECE as usize).map(move |start| start..whole.min(start + PIECE));
    ranges.chain(Some(whole..count).filter(|rest| !rest.is_empty()))
}

fn scaled(tensor: &Tensor, by: f32) -> Result<Tensor> {
    let [scaled] = Scale { by, to: Precision::F32 }.map([tensor])?;
    Ok(scaled)
}
