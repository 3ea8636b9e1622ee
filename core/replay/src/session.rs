//! One run from start to end: plans it, checks that it fits, trains, and reports.

use std::collections::BTreeSet;

use ckpt_audit_compute::formulas::Difference;
use ckpt_audit_compute::{Formula, Precision};
use ckpt_audit_sdk::Side;
use ckpt_audit_sdk::text::{count, number};

use crate::batch::Batches;
use crate::judge::{Group, Setup, Trend, Update};
use crate::losses::{Loss, Objective};
use crate::memory::{self, Budget, Need};
use crate::models::Model;
use crate::network::Network;
use crate::optimizers::state::resumes;
use crate::parameters::{Kind, Parameters, began_without_adapter};
use crate::places::Place;
use crate::settings::{LossScale, Order, Settings};
use crate::sketch::Sketches;
use crate::trainer::Trainer;
use crate::watch::peaks;
use crate::{Caveats, Course, Number, Progress, Replay, Result, Row, RowFigures, Run, Step};

/// A model under some settings.
pub struct Plan {
    pub model: Model,
    pub setup: Setup,
}

impl Plan {
    pub fn new(model: Model, settings: Settings) -> Self {
        let trainable_dtype = model.trainable().next().map_or(Precision::F32, |parameter| parameter.precision);
        let setup = Setup {
            in_effect: settings.describe(model.dtype(), trainable_dtype),
            dtype: model.dtype(),
            trainable_dtype,
            has_adapter: model.has_adapter(),
            trains_everything: model.trainable().count() == model.parameters.len(),
            training_bytes: memory::training_bytes(&model, &settings),
            settings,
        };
        Self { model, setup }
    }

    /// What is known of a run before it starts.
    fn run(&self, course: &Course) -> Run {
        let (model, settings) = (&self.model, &self.setup.settings);
        Run {
            settings: self.setup.in_effect.clone(),
            loss_after: Number::UNKNOWN,
            tensors: model.parameters.len(),
            trainable_tensors: model.trainable().count(),
            training_bytes: self.setup.training_bytes,
            notes: notes(model, settings, course),
            caveats: caveats(model, settings),
            ..Run::default()
        }
    }
}

/// What a run is for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// To see what happens in the steps asked for.
    Baseline,
    /// To be judged. It goes on until it has an update to compare, and has met the rows that the baseline failed on.
    Fix { failed_on: &'a [u64], stops_at_fault: bool },
    /// Only to give the update that a fix is compared with.
    Reference,
}

pub struct Trained {
    pub run: Run,
    /// Every step, with those that were run beyond the ones asked for.
    pub steps: Vec<Step>,
    pub update: Option<Update>,
}

impl Replay<'_> {
    pub(crate) fn train(&self, name: &str, plan: &Plan, purpose: Purpose, place: &Place) -> Result<Trained> {
        let (model, settings) = (&plan.model, &plan.setup.settings);
        let batches = Batches::new((self.rows, self.course), settings, model.architecture.sizes(), self.pad_token())?;
        let asked = self.steps.get().saturating_add(settings.warmup);
        let (updates_kept, least) = match purpose {
            Purpose::Baseline => (0, asked),
            Purpose::Fix { failed_on, .. } => (2, asked.max(batches.order.steps_to_reach(failed_on))),
            Purpose::Reference => (2, asked),
        };
        // A new LoRA takes one step more to judge, and whether it is new shows only once it is loaded.
        let most = least.saturating_add(usize::from(updates_kept > 0 && model.has_adapter()));
        let mut need = Need::new(model, settings, updates_kept, place);
        for step in 0..batches.order.period().min(most) {
            batches.of_step(step)?.iter().for_each(|batch| need.fit(batch));
        }
        let Budget { recomputes, for_frozen } = need.budget()?;
        place.resident.plan(&model.parameters, for_frozen);

        let report = |task: &str, done, total| (self.progress)(Progress { run: name, task, done, total });
        let loading = |done, total| report("loading", done, total);
        let parameters = Parameters::load(&model.parameters, (self.source, place), settings, &loading)?;
        let is_new_lora = is_new_lora(&parameters)?;
        let judged_after =
            (updates_kept > 0).then(|| steps_to_judge((&batches, self.course), asked, is_new_lora)).transpose()?;
        let steps = match (purpose, judged_after) {
            (Purpose::Reference, Some(steps)) => steps,
            _ => least.max(judged_after.unwrap_or(0)),
        };

        let network = Network { architecture: &*model.architecture, parameters: &parameters, settings, recomputes };
        let mut trainer = Trainer::new(network, (&batches, self.course), steps, &report)?;
        trainer.is_baseline = matches!(purpose, Purpose::Baseline);
        // What a run's own steps do after its fault says nothing, and there may be hundreds.
        let stops_at_fault = match purpose {
            Purpose::Baseline => self.course.processes.is_some(),
            Purpose::Fix { stops_at_fault, .. } => stops_at_fault,
            Purpose::Reference => true,
        };
        let (mut all_steps, mut rows, mut update) = (Vec::new(), BTreeSet::new(), None);
        let (mut loss_after, mut trend) = (Number(f64::NAN), None);
        for index in 0..steps {
            all_steps.push(trainer.step(index)?);
            rows.extend(&trainer.watch.rows);
            let is_sound = trainer.watch.fault.is_none();
            if !is_sound && stops_at_fault {
                loss_after = if trainer.is_baseline { Number::UNKNOWN } else { loss_after };
                break;
            } else if is_sound && Some(index + 1) == judged_after {
                update = Some(update_since_start(&parameters, is_new_lora)?);
            }
            if index + 1 == asked && !matches!(purpose, Purpose::Reference) {
                let measured = trend_after(&mut trainer, index)?;
                (loss_after, trend) = (Number(measured.latest[0].loss), Some(measured));
            }
        }

        let trend = trend.filter(|_| trainer.watch.fault.is_none() && settings.is_rate_given);
        let run = Run {
            steps: all_steps.iter().take(asked).cloned().collect(),
            loss_after,
            divergence: trend.as_ref().and_then(Trend::divergence),
            has_risen: trend.as_ref().is_some_and(Trend::has_risen),
            closest_to_overflow: trainer.watch.closest_to_overflow(),
            ranges: trainer.watch.ranges,
            first_non_finite: trainer.watch.fault,
            rows: rows.into_iter().collect(),
            ..plan.run(self.course)
        };
        Ok(Trained { run, steps: all_steps, update })
    }

    pub(crate) fn survey_in(&self, plan: &Plan, place: &Place) -> Result<(Run, Vec<RowFigures>)> {
        let (model, settings) = (&plan.model, &plan.setup.settings);
        let batches = Batches::new((self.rows, self.course), settings, model.architecture.sizes(), self.pad_token())?;
        let mut need = Need::new(model, settings, 0, place);
        batches.order.rows().try_for_each(|row| batches.of_rows(&[row]).map(|batch| need.fit(&batch)))?;
        let Budget { recomputes, for_frozen } = need.budget()?;
        place.resident.plan(&model.parameters, for_frozen);
        let parameters = &Parameters::load(&model.parameters, (self.source, place), settings, &|_, _| {})?;
        let network = Network { architecture: &*model.architecture, parameters, settings, recomputes };
        let mut trainer = Trainer::new(network, (&batches, self.course), 0, &|_, _, _| {})?;

        let (mut all, total) = (Vec::new(), batches.order.rows().len());
        for (done, row) in batches.order.rows().enumerate() {
            (self.progress)(Progress { run: "each row", task: "forward and backward", done, total });
            all.push(trainer.look_at(row)?);
        }
        let run = Run {
            first_non_finite: all.iter().find_map(|row| row.first_non_finite.clone()),
            rows: all.iter().map(|row| row.row).collect(),
            notes: model.notes.iter().cloned().chain(saved_scale(settings, self.course)).collect(),
            ..plan.run(self.course)
        };
        Ok((run, all))
    }

    /// The tensors of the first step's first micro-batch, with a loss scale of 1.
    pub(crate) fn sketch_in(&self, plan: &Plan, place: &Place) -> Result<Sketches> {
        let mut settings = Settings { loss_scale: LossScale::None, grad_accum: 1, ..plan.setup.settings.clone() };
        let mut rows = self.rows.to_vec();
        // Engines lay out pairs in ways of their own, and the model's kernels are the same under any loss.
        if settings.loss.is_preference() {
            settings.loss = Loss::CausalLm;
            rows.iter_mut().flat_map(|row| &mut row.sequences).for_each(|it| it.side = Side::Single);
        }
        settings.objective = Objective::plain();
        let settings = &settings;
        let model = &plan.model;
        let batches = Batches::new((&rows, self.course), settings, model.architecture.sizes(), self.pad_token())?;
        let report = |task: &str, done, total| (self.progress)(Progress { run: "comparison", task, done, total });
        let parameters = Parameters::load(&model.parameters, (self.source, place), settings, &|_, _| {})?;
        let network =
            Network { architecture: &*model.architecture, parameters: &parameters, settings, recomputes: true };
        let mut trainer = Trainer::new(network, (&batches, self.course), 1, &report)?;
        // The other engine has a line for each document.
        let documents = batches.order.step(0).swap_remove(0).into_iter().flat_map(|row| {
            row.sequences.iter().map(|it| Row { sequences: vec![it.clone()], packed: Vec::new(), ..*row })
        });
        let first = [batches.of_rows(&documents.collect::<Vec<_>>().iter().collect::<Vec<_>>())?];
        trainer.watch.sketches = Some(Sketches::new(&first[0].tokens));
        let (_, gradients) = trainer.gradients(&first, "first pass")?;
        for (parameter, gradient) in model.parameters.iter().zip(gradients).rev() {
            gradient.map_or(Ok(()), |it| trainer.watch.sketch(&parameter.name, "weight gradient", &it))?;
        }
        let precisions = model.parameters.iter().map(|it| it.precision).chain(settings.autocast);
        let narrowest = precisions.filter(|&it| it != Precision::F32).max_by_key(|&it| it == Precision::BF16);
        let mut sketches = trainer.watch.sketches.unwrap_or_default();
        sketches.narrowest = narrowest;
        Ok(sketches)
    }

    fn pad_token(&self) -> Option<i64> {
        self.pad.or(self.subject.config.get("pad_token_id").as_i64())
    }
}

/// The trend up to step `last`. The first of its latest levels is that of the pass after that step.
fn trend_after(trainer: &mut Trainer, last: usize) -> Result<Trend> {
    let (first, after) = (trainer.levels[0], trainer.level_after(last)?);
    let latest = [after].into_iter().chain(trainer.levels[1..].last().copied()).collect();
    let mut trend = Trend { first, latest, again: None };
    if last == 0 && trainer.batches.order.step(0).len() == 1 {
        trend.again = Some(after);
    } else if trainer.watch.fault.is_none() && trend.is_suspect(!trainer.is_baseline) {
        trend.again = Some(trainer.level_again()?);
    }
    Ok(trend)
}

fn update_since_start(parameters: &Parameters, is_new_lora: bool) -> Result<Update> {
    let moves = parameters.trainable().map(|(id, now)| {
        let group = match parameters.list[id].kind {
            Kind::LoraA if is_new_lora => Group::LoraA,
            Kind::LoraB if is_new_lora => Group::LoraB,
            _ => Group::Others,
        };
        Ok((group, Difference {}.of([now, &parameters.stepped_at_start(id)?.rounded(now.precision())?]).exact()?))
    });
    Ok(Update(moves.collect::<Result<_>>()?))
}

/// Whether there is an adapter whose B is still zero, so that its A gets no gradient on the first step.
fn is_new_lora(parameters: &Parameters) -> Result<bool> {
    let halves = parameters.trainable().filter(|(id, _)| parameters.list[*id].kind == Kind::LoraB);
    let peaks = peaks(halves.map(|(_, values)| values))?;
    Ok(!peaks.is_empty() && peaks.iter().all(|&peak| peak == 0.0))
}

/// Up to the first of the steps asked for that has something to learn from, and for a new LoRA one more.
fn steps_to_judge((batches, course): (&Batches, &Course), asked: usize, is_new_lora: bool) -> Result<usize> {
    let (mut step, last) = (0, asked.min(batches.order.period()) - 1);
    let is_empty =
        |step| Ok::<_, crate::Error>(batches.of_step(step)?.iter().all(|batch| batch.tokens.supervised() == 0));
    while step < last && (course.share(step, 0) == 0.0 || is_empty(step)?) {
        step += 1;
    }
    Ok(step + 1 + usize::from(is_new_lora))
}

fn caveats(model: &Model, settings: &Settings) -> Caveats {
    let mut caveats = model.caveats.clone();
    // Its weights have moved since training took its reference from them.
    let has_moved = model.trainable().any(|parameter| parameter.saved.step > 0);
    if settings.loss.has_reference() && has_moved && !began_without_adapter(&model.parameters) {
        caveats.left_out.push("the run's own reference model".to_owned());
    }
    caveats
}

fn saved_scale(settings: &Settings, course: &Course) -> Option<String> {
    let scaler = course.scaler.filter(|_| settings.loss_scale == LossScale::Dynamic)?;
    Some(format!("the loss scale starts from the saved {}", number(scaler.scale)))
}

fn notes(model: &Model, settings: &Settings, course: &Course) -> Vec<String> {
    let mut notes = model.notes.clone();
    let trainable = model.trainable().count();
    let saved = model.trainable().filter(|parameter| !parameter.saved.tensors.is_empty()).count();
    let resumed: Vec<_> = model.trainable().filter(|it| resumes(settings, &it.saved, &it.shape)).collect();
    if let Some(step) = resumed.iter().map(|parameter| parameter.saved.step).max() {
        let tensors = count(trainable, "tensor");
        notes.push(format!("{} of {tensors} resume from optimizer state saved at step {step}", resumed.len()));
    } else if saved > 0 {
        notes.push("the saved state is another optimizer's, so this one starts afresh".to_owned());
    }
    if settings.starts_from_masters && model.trainable().any(|parameter| parameter.saved.master.is_some()) {
        notes.push("what trains starts from its saved master copies".to_owned());
    }
    notes.extend(saved_scale(settings, course));
    if settings.order == Order::Shuffled && course.processes.is_none() {
        notes.push("training shuffles the rows; replay takes them in the file's order".to_owned());
    }
    let has_half_gradients = !settings.master_weights && model.trainable().any(|it| it.precision == Precision::F16);
    if has_half_gradients && settings.loss_scale != LossScale::None {
        notes.push("PyTorch's GradScaler refuses float16 gradients; replay unscales them in float16".to_owned());
    }
    notes
}
