//! One run from start to end: plans it, checks that it fits, trains, and reports.

use std::collections::BTreeSet;

use ckpt_audit_sdk::text::count;

use crate::batch::Batches;
use crate::memory::{self, Need};
use crate::models::Model;
use crate::network::Network;
use crate::parameters::{Kind, Parameters};
use crate::precision::Precision;
use crate::settings::{LossScale, Order, Settings};
use crate::trainer::Trainer;
use crate::verdict::Update;
use crate::{Number, Progress, Replay, Result, Run, Step, Trial, kernel, optimizers};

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

pub struct Outcome {
    pub run: Run,
    /// Every step, with those that were run beyond the ones asked for.
    pub all_steps: Vec<Step>,
    pub update: Option<Update>,
    /// Whether every parameter was float32.
    pub is_float32: bool,
}

impl Replay<'_> {
    pub(crate) fn run(&self, name: &str, trial: Trial, settings: &Settings, purpose: Purpose) -> Result<Outcome> {
        let model = Model::new(self.subject, settings)?;
        let pad = trial.pad.or(self.subject.config.get("pad_token_id").as_i64());
        let batches = Batches::new(trial.rows, settings, model.architecture.sizes(), pad)?;
        let asked = self.steps.get();
        let (updates_kept, least) = match purpose {
            Purpose::Baseline => (0, asked),
            Purpose::Fix { failed_on, .. } => (2, asked.max(batches.steps_to_reach(failed_on))),
            Purpose::Reference => (1, asked),
        };
        // A new LoRA takes one step more to judge, and whether it is new shows only once it is loaded.
        let most = least.saturating_add(usize::from(updates_kept > 0 && model.has_adapter()));
        let mut need = Need::new(&model, settings, updates_kept);
        for index in 0..batches.period().min(most.saturating_mul(settings.grad_accum)) {
            let batch = batches.get(index)?;
            [Some(&batch.tokens), batch.mismatched.as_ref()].into_iter().flatten().for_each(|it| need.fit(&model, it));
        }
        let is_on_gpu = !kernel::is_fused(self.device);
        if is_on_gpu {
            need.check_gpu_limit()?;
        }
        let recomputes = need.recomputes(self.memory)?;

        let report = |task: &str, done, total| (self.progress)(Progress { run: name, task, done, total });
        report("loading", 0, 1);
        let parameters = Parameters::load(&model.parameters, self.source, self.device, settings.master_weights)?;
        if is_on_gpu {
            parameters.resident.allow(need.spare(self.memory, recomputes));
        }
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
                update = Some(Update::since_start(&parameters, is_new_lora)?);
            }
            if index + 1 == asked && !matches!(purpose, Purpose::Reference) {
                loss_after = trainer.loss_after(index)?;
            }
        }

        let trainable = model.trainable().next().map_or(Precision::F32, |parameter| parameter.precision);
        let run = Run {
            settings: settings.describe(model.parameters[0].precision, trainable),
            steps: all_steps.iter().take(asked).cloned().collect(),
            loss_after: Number(loss_after),
            closest_to_overflow: trainer.watch.closest_to_overflow(),
            ranges: trainer.watch.ranges,
            first_non_finite: trainer.watch.fault,
            rows: rows.into_iter().collect(),
            tensors: model.parameters.len(),
            trainable_tensors: model.trainable().count(),
            training_bytes: memory::training_bytes(&model, settings),
            notes: notes(&model, settings),
        };
        let is_float32 = model.parameters.iter().all(|parameter| parameter.precision == Precision::F32);
        Ok(Outcome { run, all_steps, update, is_float32 })
    }
}

/// Whether there is an adapter whose B is still zero, so that its A gets no gradient on the first step.
fn is_new_lora(parameters: &Parameters) -> Result<bool> {
    let halves = parameters.trainable().filter(|(id, _)| parameters.list[*id].kind == Kind::LoraB);
    let peaks = kernel::peaks(halves.map(|(_, values)| values))?;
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
