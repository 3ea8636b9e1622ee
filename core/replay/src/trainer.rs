//! The training loop: micro-batches, the loss scale, and the optimizer's turn.

use std::collections::HashMap;

use crate::batch::{Batch, Batches};
use crate::judge::Level;
use crate::losses::{self, Part, Scores};
use crate::network::{Network, Pass};
use crate::optimizers::Stepper;
use crate::parameters::{Kind, began_without_adapter};
use crate::settings::{LossScale, Settings};
use crate::tape::Gradients;
use crate::watch::{Tally, Watch, peaks};
use crate::{Course, Fault, Number, Phase, Result, Scaler, Step};

/// How `GradScaler` starts.
const NEW_SCALER: Scaler = Scaler { scale: 65536.0, finite_steps: 0, growth_interval: u64::MAX };
/// A gradient that still overflows at this scale is not one that backing off can save.
const LAST_SCALE: f64 = 1.0 / 1024.0;

/// Told what is being done, how many of its parts are done, and how many there are.
pub type Reporter<'a> = &'a dyn Fn(&str, usize, usize);

pub struct Trainer<'a> {
    pub watch: Watch,
    /// Whether it is the user's own run, whose faults are traced to their rows and whose scaler may skip a step.
    pub is_baseline: bool,
    /// Where each step's loss stood.
    pub levels: Vec<Level>,
    pub(super) network: Network<'a>,
    pub(super) batches: &'a Batches<'a>,
    pub(super) stepper: Stepper<'a>,
    pub(super) report: Reporter<'a>,
    pub(super) scaler: Scaler,
    /// The greatest derivative of the last step's loss by a sum, before scaling.
    pub(super) steepest: f64,
    course: &'a Course,
    updates: usize,
    /// What the starting weights give each micro-batch, by its rows.
    references: HashMap<Vec<u64>, (Scores, Option<Fault>)>,
}

impl<'a> Trainer<'a> {
    /// Gets ready for `steps` steps. Reference scores are all taken now, so that no second model is held.
    pub fn new(
        network: Network<'a>,
        (batches, course): (&'a Batches<'a>, &'a Course),
        steps: usize,
        report: Reporter<'a>,
    ) -> Result<Self> {
        let settings = network.settings;
        let scaler = match settings.loss_scale {
            LossScale::None => Scaler { scale: 1.0, ..NEW_SCALER },
            LossScale::Dynamic => course.scaler.unwrap_or(NEW_SCALER),
            LossScale::Fixed(scale) => Scaler { scale, ..NEW_SCALER },
        };
        let mut trainer = Self {
            watch: Watch::default(),
            is_baseline: false,
            levels: Vec::new(),
            network,
            batches,
            stepper: Stepper::new(settings, network.parameters),
            report,
            scaler,
            steepest: 0.0,
            course,
            updates: 0,
            references: HashMap::new(),
        };
        let settings = &Settings { is_adapter_off: began_without_adapter(network.parameters.list), ..settings.clone() };
        for step in (0..batches.order.period().min(steps)).filter(|_| settings.loss.has_reference()) {
            for batch in batches.of_step(step)? {
                if !trainer.references.contains_key(&batch.rows) {
                    let scores =
                        trainer.score(Network { settings, ..network }, &batch, false, "reference model")?.scores;
                    trainer.references.insert(batch.rows, (scores, std::mem::take(&mut trainer.watch).fault));
                }
            }
        }
        Ok(trainer)
    }

    pub fn step(&mut self, index: usize) -> Result<Step> {
        let (settings, was_sound, first_scale) = (self.network.settings, self.watch.fault.is_none(), self.scaler.scale);
        self.watch.step = index;
        let (level, gradients) = self.gradients(&self.batches.of_step(index)?, &format!("step {index}"))?;
        self.levels.push(level);
        let (weights, activations) = (self.watch.weight_underflow, self.watch.activation_underflow);
        let (scale, rate) = (self.scaler.scale, settings.lr * self.course.share(self.updates, settings.warmup));
        let mut step = Step {
            loss: Number(level.loss),
            grad_norm: Number(self.stepper.norm(&gradients, scale)?),
            lr: Some(Number(rate)),
            loss_scale: (settings.loss_scale != LossScale::None).then_some(Number(scale)),
            // When nothing reached the weights, they lost what the activations lost.
            gradients_underflowed: if weights.of > 0.0 { weights.share() } else { activations.share() },
            activation_gradients_underflowed: activations.share(),
            ..Step::default()
        };
        if was_sound {
            self.narrow(index)?;
        }
        if index == 0 && self.watch.fault.is_none() {
            self.blame_unused_weights()?;
        }
        // Where the run's own scaler would have overflowed, it halved once and went on to the next rows.
        let follows_run = self.is_baseline && self.course.processes.is_some() && self.course.scaler.is_some();
        let is_backed_off = follows_run && scale < first_scale;
        step.is_skipped = is_backed_off || settings.loss_scale == LossScale::Dynamic && !step.grad_norm.0.is_finite();
        if is_backed_off {
            (step.loss_scale, self.scaler.scale) = (Some(Number(first_scale)), first_scale / 2.0);
        }
        self.scaler.finite_steps = if scale < first_scale { 0 } else { self.scaler.finite_steps + 1 };
        if self.scaler.finite_steps >= self.scaler.growth_interval {
            (self.scaler.scale, self.scaler.finite_steps) = (2.0 * scale, 0);
        }
        if !step.is_skipped {
            (self.report)(&format!("step {index} optimizer"), 0, 1);
            self.stepper.step((gradients, scale), rate, &mut step, &mut self.watch)?;
            self.updates += 1;
        }
        Ok(step)
    }

    /// The loss and the scaled gradients of a step, backing a dynamic scale off until they are finite.
    pub fn gradients(&mut self, step: &[Batch], name: &str) -> Result<(Level, Gradients)> {
        (self.watch.weight_underflow, self.watch.activation_underflow) = (Tally::default(), Tally::default());
        let (before, parameters) = (self.watch.clone(), self.network.parameters);
        let is_dynamic = self.network.settings.loss_scale == LossScale::Dynamic;
        'attempt: loop {
            let (mut level, mut gradients) = (Level::default(), vec![None; parameters.list.len()]);
            self.steepest = 0.0;
            for batch in step {
                let (part, pass) = self.loss(batch, step, true, &format!("{name} forward"))?;
                level.add(self.network.settings.loss, batch, &part, &pass.scores);
                self.steepest = self.steepest.max(part.steepest());
                let may_retry = is_dynamic && self.scaler.scale > LAST_SCALE && self.watch.fault.is_none();
                let (scaled, task) = (part.steepened(self.scaler.scale), format!("{name} backward"));
                let tick = |done, total| (self.report)(&task, done, total);
                self.network.backward((pass, &scaled), &mut gradients, may_retry, &mut self.watch, &tick)?;
                if may_retry && self.watch.fault.is_some() {
                    (self.watch, self.scaler.scale) = (before.clone(), self.scaler.scale / 2.0);
                    continue 'attempt;
                }
            }
            for (id, values) in parameters.trainable().filter(|(id, _)| parameters.list[*id].kind == Kind::Expert) {
                if gradients[id].is_none() {
                    gradients[id] = Some(values.device().zeros(values.shape(), parameters.list[id].precision)?);
                }
            }
            self.watch.rows = step.iter().flat_map(|batch| &batch.rows).copied().collect();
            return Ok((level, gradients));
        }
    }

    /// The loss on the last micro-batch of step `last`, with the weights as they are now.
    pub fn level_after(&mut self, last: usize) -> Result<Level> {
        let (step, was_sound) = (self.batches.of_step(last)?, self.watch.fault.is_none());
        self.watch.step = last + 1;
        let level = self.level(&step[step.len() - 1..])?;
        if was_sound {
            self.narrow(last)?;
        }
        Ok(level)
    }

    /// The loss on the first step's rows, with the weights as they are now. The watch keeps nothing of it.
    pub fn level_again(&mut self) -> Result<Level> {
        let watch = std::mem::replace(&mut self.watch, Watch::blind());
        let level = self.level(&self.batches.of_step(0)?);
        self.watch = watch;
        level
    }

    fn level(&mut self, step: &[Batch]) -> Result<Level> {
        let mut level = Level::default();
        for batch in step {
            let (part, pass) = self.loss(batch, step, false, "loss afterwards")?;
            level.add(self.network.settings.loss, batch, &part, &pass.scores);
        }
        Ok(level)
    }

    pub(super) fn loss<'b>(
        &mut self,
        batch: &'b Batch,
        step: &[Batch],
        for_backward: bool,
        task: &str,
    ) -> Result<(Part, Pass<'b>)> {
        let was_sound = self.watch.fault.is_none();
        let pass = self.score(self.network, batch, for_backward, task)?;
        if was_sound && self.watch.fault.is_some() {
            self.blame_module_weights()?;
        }
        // Rows that are only looked at are held against the weights as they are.
        let known = self.references.get(&batch.rows);
        if let Some((_, Some(Fault { phase, site, cause, .. }))) = known {
            self.watch.fail(*phase, site, format!("in the reference model, {cause}"));
        }
        let reference = known.map_or(&pass.scores, |(scores, _)| scores);
        let part = losses::part(self.network.settings, batch, step, &pass.scores, reference);
        if !(part.loss as f32).is_finite() {
            self.watch.fail(Phase::Loss, "loss", part.undefined.unwrap_or("it overflowed float32").to_owned());
        }
        Ok((part, pass))
    }

    fn score<'b>(&mut self, network: Network, batch: &'b Batch, for_backward: bool, task: &str) -> Result<Pass<'b>> {
        self.watch.rows.clone_from(&batch.rows);
        let tick = |done, total| (self.report)(task, done, total);
        let mismatched = match &batch.mismatched {
            Some(tokens) => network.forward(tokens, false, &mut self.watch, &tick)?.scores.sums,
            None => Vec::new(),
        };
        let mut pass = network.forward(&batch.tokens, for_backward, &mut self.watch, &tick)?;
        pass.scores.mismatched = mismatched;
        Ok(pass)
    }

    /// Says so when the module that just failed was given a weight that is not finite.
    fn blame_module_weights(&mut self) -> Result<()> {
        let (parameters, Some(fault)) = (self.network.parameters, &mut self.watch.fault) else { return Ok(()) };
        for (id, parameter) in parameters.list.iter().enumerate() {
            if parameter.name.rsplit_once('.').is_some_and(|(site, _)| site == fault.site) {
                let autocast = self.network.settings.autocast.filter(|_| parameter.shape.len() == 2);
                let precision = autocast.unwrap_or(parameter.precision);
                if !parameters.is_finite_as(id, precision)? {
                    fault.cause = format!("{} is already NaN or infinite as {}", parameter.name, precision.name());
                }
            }
        }
        Ok(())
    }

    /// Before the first update, finds a bad weight that the batch never used, which the optimizer would be blamed for.
    fn blame_unused_weights(&mut self) -> Result<()> {
        let trainable = || self.network.parameters.trainable();
        for ((id, _), peak) in trainable().zip(peaks(trainable().map(|(_, values)| values))?) {
            if !peak.is_finite() {
                let parameter = &self.network.parameters.list[id];
                let cause = format!("it is already NaN or infinite when loaded as {}", parameter.precision.name());
                self.watch.set_trail([]);
                self.watch.fail(Phase::Forward, &parameter.name, cause);
            }
        }
        Ok(())
    }
}
