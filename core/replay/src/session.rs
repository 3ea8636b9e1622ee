//! One run from start to end: plans it, checks that it fits, trains, and reports.

use std::collections::BTreeSet;

use ckpt_audit_compute::formulas::Difference;
use ckpt_audit_compute::{Formula, Precision};
use ckpt_audit_sdk::Side;
use ckpt_audit_sdk::text::count;

use crate::batch::Batches;
use crate::judge::{Group, Setup, Update};
use crate::losses::Loss;
use crate::memory::{self, Budget, Need};
use crate::models::Model;
use crate::network::Network;
use crate::parameters::{Kind, Parameters};
use crate::places::Place;
use crate::settings::{LossScale, Order, Settings};
use crate::sketch::Sketches;
use crate::trainer::Trainer;
use crate::watch::peaks;
use crate::{Caveats, Number, Progress, Replay, Result, Run, Step, optimizers};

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
        let batches = Batches::new(self.rows, settings, model.architecture.sizes(), self.pad_token())?;
        let asked = self.steps.get();
        let (updates_kept, least) = match purpose {
            Purpose::Baseline => (0, asked),
            Purpose::Fix { failed_on, .. } => (2, asked.max(batches.order.steps_to_reach(failed_on))),
            Purpose::Reference => (2, asked),
        };
        // A new LoRA takes one step more to judge, and whether it is new shows only once it is loaded.
        let most = least.saturating_add(usize::from(updates_kept > 0 && model.has_adapter()));
        let mut need = Need::new(model, settings, updates_kept, place);
        for index in 0..batches.period().min(most.saturating_mul(settings.grad_accum)) {
            let batch = batches.get(index)?;
            [Some(&batch.tokens), batch.mismatched.as_ref()].into_iter().flatten().for_each(|it| need.fit(it));
        }
        let Budget { recomputes, for_frozen } = need.budget()?;
        place.resident.plan(&model.parameters, for_frozen);

        let report = |task: &str, done, total| (self.progress)(Progress { run: name, task, done, total });
        let loading = |done, total| report("loading", done, total);
        let parameters = Parameters::load(&model.parameters, (self.source, place), settings.master_weights, &loading)?;
        let is_new_lora = is_new_lora(&parameters)?;
        let judged_after = (updates_kept > 0).then(|| steps_to_judge(&batches, asked, is_new_lora)).transpose()?;
        let steps = match (purpose, judged_after) {
            (Purpose::Reference, Some(steps)) => steps,
            _ => least.max(judged_after.unwrap_or(0)),
        };

        let network = Network { architecture: &*model.architecture, parameters: &parameters, settings, recomputes };
        let mut trainer = Trainer::new(network, &batches, steps, &report)?;
        let (mut all_steps, mut rows, mut update) = (Vec::new(), BTreeSet::new(), None);
        let mut loss_after = f64::NAN;
        for index in 0..steps {
            all_steps.push(trainer.step(index)?);
            rows.extend(&trainer.watch.rows);
            let is_sound = trainer.watch.fault.is_none();
            if !is_sound && matches!(purpose, Purpose::Reference | Purpose::Fix { stops_at_fault: true, .. }) {
                break;
            } else if is_sound && Some(index + 1) == judged_after {
                update = Some(update_since_start(&parameters, is_new_lora)?);
            }
            if index + 1 == asked && !matches!(purpose, Purpose::Reference) {
                loss_after = trainer.loss_after(index)?;
            }
        }

        let run = Run {
            settings: plan.setup.in_effect.clone(),
            steps: all_steps.iter().take(asked).cloned().collect(),
            loss_after: Number(loss_after),
            closest_to_overflow: trainer.watch.closest_to_overflow(),
            ranges: trainer.watch.ranges,
            first_non_finite: trainer.watch.fault,
            rows: rows.into_iter().collect(),
            tensors: model.parameters.len(),
            trainable_tensors: model.trainable().count(),
            training_bytes: plan.setup.training_bytes,
            notes: notes(model, settings),
            caveats: caveats(model, settings),
            device: String::new(),
        };
        Ok(Trained { run, steps: all_steps, update })
    }
}

impl Replay<'_> {
    /// The tensors of the first step's first micro-batch, with a loss scale of 1.
    pub(crate) fn sketch_in(&self, plan: &Plan, place: &Place) -> Result<Sketches> {
        let mut settings = Settings { loss_scale: LossScale::None, grad_accum: 1, ..plan.setup.settings.clone() };
        let mut rows = self.rows.to_vec();
        // Engines lay out pairs in ways of their own, and the model's kernels are the same under any loss.
        if settings.loss.has_reference() {
            settings.loss = Loss::CausalLm;
            rows.iter_mut().flat_map(|row| &mut row.sequences).for_each(|it| it.side = Side::Single);
        }
        let settings = &settings;
        let model = &plan.model;
        let batches = Batches::new(&rows, settings, model.architecture.sizes(), self.pad_token())?;
        let report = |task: &str, done, total| (self.progress)(Progress { run: "comparison", task, done, total });
        let parameters = Parameters::load(&model.parameters, (self.source, place), false, &|_, _| {})?;
        let network =
            Network { architecture: &*model.architecture, parameters: &parameters, settings, recomputes: true };
        let mut trainer = Trainer::new(network, &batches, 1, &report)?;
        trainer.watch.sketches = Some(Sketches::new(&batches.get(0)?.tokens.attended));
        let (_, gradients) = trainer.gradients(0)?;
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

fn update_since_start(parameters: &Parameters, is_new_lora: bool) -> Result<Update> {
    let moves = parameters.trainable().map(|(id, now)| {
        let group = match parameters.list[id].kind {
            Kind::LoraA if is_new_lora => Group::LoraA,
            Kind::LoraB if is_new_lora => Group::LoraB,
            _ => Group::Others,
        };
        Ok((group, Difference {}.of([now, &parameters.at_start(id)?]).exact()?))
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
fn steps_to_judge(batches: &Batches, asked: usize, is_new_lora: bool) -> Result<usize> {
    let (mut step, last) = (0, asked.min(batches.period()) - 1);
    while step < last && batches.of_step(step)?.iter().all(|batch| batch.tokens.supervised() == 0) {
        step += 1;
    }
    Ok(step + 1 + usize::from(is_new_lora))
}

fn caveats(model: &Model, settings: &Settings) -> Caveats {
    let mut caveats = model.caveats.clone();
    // Its weights have moved since training took its reference from them.
    if settings.loss.has_reference() && model.trainable().any(|parameter| parameter.saved.step > 0) {
        caveats.left_out.push("the run's own reference model".to_owned());
    }
    caveats
}

fn notes(model: &Model, settings: &Settings) -> Vec<String> {
    let mut notes = model.notes.clone();
    let trainable = model.trainable().count();
    let saved = model.trainable().filter(|parameter| parameter.saved.first_moment.is_some()).count();
    let resumed: Vec<_> = model.trainable().filter(|it| optimizers::resumes(settings, &it.saved)).collect();
    if let Some(step) = resumed.iter().map(|parameter| parameter.saved.step).max() {
        let tensors = count(trainable, "tensor");
        notes.push(format!("{} of {tensors} resume from optimizer state saved at step {step}", resumed.len()));
    } else if saved > 0 {
        notes.push("the saved state is another optimizer's, so this one starts afresh".to_owned());
    }
    if settings.order == Order::Shuffled {
        notes.push("training shuffles the rows; replay takes them in the file's order".to_owned());
    }
    let has_half_gradients = !settings.master_weights && model.trainable().any(|it| it.precision == Precision::F16);
    if has_half_gradients && settings.loss_scale != LossScale::None {
        notes.push("PyTorch's GradScaler refuses float16 gradients; replay unscales them in float16".to_owned());
    }
    notes
}
