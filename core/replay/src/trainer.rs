//! The training loop: micro-batches, the loss scale, and the optimizer's turn.

use std::collections::HashMap;

use crate::batch::{Batch, Batches};
use crate::losses::{self, Part, Scores};
use crate::network::{Network, Pass};
use crate::optimizers::Stepper;
use crate::settings::LossScale;
use crate::tape::Gradients;
use crate::watch::{Tally, Watch, peaks};
use crate::{Fault, Number, Phase, Result, Step};

/// Where `GradScaler` starts.
const FIRST_SCALE: f64 = 65536.0;
/// A gradient that still overflows at this scale is not one that backing off can save.
const LAST_SCALE: f64 = 1.0 / 1024.0;

/// Told what is being done, how many of its parts are done, and how many there are.
pub type Reporter<'a> = &'a dyn Fn(&str, usize, usize);

pub struct Trainer<'a> {
    pub watch: Watch,
    network: Network<'a>,
    batches: &'a Batches<'a>,
    stepper: Stepper<'a>,
    report: Reporter<'a>,
    scale: f64,
    /// What the starting weights give each micro-batch, by its rows.
    references: HashMap<Vec<u64>, (Scores, Option<Fault>)>,
}

impl<'a> Trainer<'a> {
    /// Gets ready for `steps` steps. Reference scores are all taken now, so that no second model is held.
    pub fn new(network: Network<'a>, batches: &'a Batches<'a>, steps: usize, report: Reporter<'a>) -> Result<Self> {
        let settings = network.settings;
        let scale = match settings.loss_scale {
            LossScale::None => 1.0,
            LossScale::Dynamic => FIRST_SCALE,
            LossScale::Fixed(scale) => scale,
        };
        let stepper = Stepper::new(settings, network.parameters);
        let references = HashMap::new();
        let mut trainer = Self { watch: Watch::default(), network, batches, stepper, report, scale, references };
        if settings.loss.has_reference() {
            for index in 0..batches.period().min(steps.saturating_mul(settings.grad_accum)) {
                let batch = batches.get(index)?;
                if !trainer.references.contains_key(&batch.rows) {
                    let (scores, _) = trainer.score(&batch, false, "reference model")?;
                    trainer.references.insert(batch.rows, (scores, std::mem::take(&mut trainer.watch).fault));
                }
            }
        }
        Ok(trainer)
    }

    pub fn step(&mut self, index: usize) -> Result<Step> {
        let (loss, gradients) = self.gradients(index)?;
        let (weights, activations) = (self.watch.weight_underflow, self.watch.activation_underflow);
        let loss_scale = self.network.settings.loss_scale;
        let mut step = Step {
            loss: Number(loss),
            grad_norm: Number(self.stepper.norm(&gradients, self.scale)?),
            loss_scale: (loss_scale != LossScale::None).then_some(Number(self.scale)),
            // When nothing reached the weights, they lost what the activations lost.
            gradients_underflowed: if weights.of > 0.0 { weights.share() } else { activations.share() },
            activation_gradients_underflowed: activations.share(),
            ..Step::default()
        };
        if index == 0 && self.watch.fault.is_none() {
            self.blame_unused_weights()?;
        }
        // A scaler skips a step whose gradients are not finite.
        if loss_scale != LossScale::Dynamic || step.grad_norm.0.is_finite() {
            (self.report)(&format!("step {index} optimizer"), 0, 1);
            self.stepper.step(gradients, self.scale, &mut step, &mut self.watch)?;
        }
        Ok(step)
    }

    /// The loss and the scaled gradients of a step, backing a dynamic scale off until they are finite.
    pub fn gradients(&mut self, index: usize) -> Result<(f64, Gradients)> {
        let step = self.batches.of_step(index)?;
        self.watch.step = index;
        (self.watch.weight_underflow, self.watch.activation_underflow) = (Tally::default(), Tally::default());
        let before = self.watch.clone();
        let is_dynamic = self.network.settings.loss_scale == LossScale::Dynamic;
        'attempt: loop {
            let (mut loss, mut gradients) = (0.0, vec![None; self.network.parameters.list.len()]);
            for batch in &step {
                let (part, pass) = self.loss(batch, &step, true, &format!("step {index} forward"))?;
                loss += part.loss;
                let slopes: Vec<_> = part.slopes.iter().map(|slope| slope * self.scale).collect();
                let may_retry = is_dynamic && self.scale > LAST_SCALE && self.watch.fault.is_none();
                let task = format!("step {index} backward");
                let tick = |done, total| (self.report)(&task, done, total);
                self.network.backward((pass, &slopes), &mut gradients, may_retry, &mut self.watch, &tick)?;
                if may_retry && self.watch.fault.is_some() {
                    (self.watch, self.scale) = (before.clone(), self.scale / 2.0);
                    continue 'attempt;
                }
            }
            self.watch.rows = step.iter().flat_map(|batch| &batch.rows).copied().collect();
            return Ok((loss, gradients));
        }
    }

    /// The loss on the last micro-batch of step `last`, with the weights as they are now.
    pub fn loss_after(&mut self, last: usize) -> Result<f64> {
        let step = self.batches.of_step(last)?;
        let alone = &step[step.len() - 1..];
        self.watch.step = last + 1;
        Ok(self.loss(&alone[0], alone, false, "loss afterwards")?.0.loss)
    }

    fn loss<'b>(
        &mut self,
        batch: &'b Batch,
        step: &[Batch],
        for_backward: bool,
        task: &str,
    ) -> Result<(Part, Pass<'b>)> {
        let was_sound = self.watch.fault.is_none();
        let (policy, pass) = self.score(batch, for_backward, task)?;
        if was_sound && self.watch.fault.is_some() {
            self.blame_module_weights()?;
        }
        let (reference, fault) = self.references.get(&batch.rows).cloned().unwrap_or_default();
        if let Some(Fault { phase, site, cause, .. }) = fault {
            self.watch.fail(phase, &site, format!("in the reference model, {cause}"));
        }
        let part = losses::part(self.network.settings, batch, step, &policy, &reference);
        if !(part.loss as f32).is_finite() {
            self.watch.fail(Phase::Loss, "loss", part.undefined.unwrap_or("it overflowed float32").to_owned());
        }
        Ok((part, pass))
    }

    fn score<'b>(&mut self, batch: &'b Batch, for_backward: bool, task: &str) -> Result<(Scores, Pass<'b>)> {
        self.watch.rows.clone_from(&batch.rows);
        let tick = |done, total| (self.report)(task, done, total);
        let mismatched = match &batch.mismatched {
            Some(tokens) => self.network.forward(tokens, false, &mut self.watch, &tick)?.log_probabilities,
            None => Vec::new(),
        };
        let pass = self.network.forward(&batch.tokens, for_backward, &mut self.watch, &tick)?;
        Ok((Scores { batch: pass.log_probabilities.clone(), mismatched }, pass))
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
