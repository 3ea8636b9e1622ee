//! Runs a whole model forwards to log-probabilities, and backwards from them.

use candle_core::Tensor;

use crate::Result;
use crate::batch::Tokens;
use crate::kernel::{Exponentials, Formula, formula};
use crate::losses::span;
use crate::models::Architecture;
use crate::parameters::Parameters;
use crate::settings::Settings;
use crate::tape::{self, Forward, Gradients, Slot, Tape, Var};
use crate::watch::Watch;

/// Told each time a stage of a pass is done, with how many there are.
pub type Tick<'a> = &'a dyn Fn(usize, usize);

pub struct Network<'a> {
    pub architecture: &'a dyn Architecture,
    pub parameters: &'a Parameters<'a>,
    pub settings: &'a Settings,
    /// Whether to keep only each stage's input, and run the stage again for its backward pass.
    pub recomputes: bool,
}

/// A forward pass.
pub struct Pass {
    /// For each sequence, summed over its targets.
    pub log_probabilities: Vec<f64>,
    stages: Vec<Stage>,
    likelihood: Likelihood,
    logits: Slot,
}

/// What the logits' gradient is made from.
enum Likelihood {
    NextToken { softmax: Exponentials, targets: Tensor },
    Span(span::Likelihood),
}

enum Stage {
    Kept(Tape, Slot),
    /// Its input; the first stage has none.
    Dropped(Option<Var>),
}

formula! { LogitGradient {} (exponential, total, token, target, slope) -> 1 {
    [(token.equals(target) - exponential / total) * slope]
} }

impl Network<'_> {
    pub fn forward(&self, tokens: &Tokens, for_backward: bool, watch: &mut Watch, tick: Tick) -> Result<Pass> {
        let count = self.architecture.sizes().layers + 2;
        let (mut stages, mut input) = (Vec::new(), None);
        let logits = loop {
            tick(stages.len(), count);
            let (tape, output) = self.run_stage(stages.len(), input.as_ref(), tokens, watch)?;
            let is_last = stages.len() + 1 == count;
            stages.push(match for_backward {
                true if is_last || !self.recomputes => Stage::Kept(tape, output.slot),
                true => Stage::Dropped(input),
                false => Stage::Dropped(None),
            });
            if is_last {
                break output;
            }
            input = Some(output);
        };
        watch.settle()?;

        if let Some(marks) = &tokens.marks {
            let (likelihood, log_probabilities) = span::Likelihood::of(&logits, marks, tokens.length)?;
            return Ok(Pass {
                log_probabilities,
                stages,
                likelihood: Likelihood::Span(likelihood),
                logits: logits.slot,
            });
        }
        let targets = tokens.targets.iter().map(|target| target.unwrap_or(0));
        let targets = Tensor::from_iter(targets, self.parameters.device)?.unsqueeze(1)?;
        let softmax = Exponentials::of(&logits.tensor)?;
        let by_token = ((logits.tensor.gather(&targets, 1)? - &softmax.largest)? - softmax.total.log()?)?;
        let mut log_probabilities = vec![0.0; tokens.ids.len() / tokens.length];
        for (at, value) in by_token.flatten_all()?.to_vec1::<f32>()?.into_iter().enumerate() {
            if tokens.targets[at].is_some() {
                log_probabilities[at / tokens.length] += f64::from(value);
            }
        }
        Ok(Pass {
            log_probabilities,
            stages,
            likelihood: Likelihood::NextToken { softmax, targets },
            logits: logits.slot,
        })
    }

    /// Adds to `gradients`, given the loss's derivative by each sequence's log-probability. With `gives_up`, stops
    /// at the first value that is not finite.
    pub fn backward(
        &self,
        (tokens, pass, slopes): (&Tokens, Pass, &[f64]),
        gradients: &mut Gradients,
        gives_up: bool,
        watch: &mut Watch,
        tick: Tick,
    ) -> Result<()> {
        let Pass { stages, likelihood, logits, .. } = pass;
        let count = stages.len();
        let unrounded = match likelihood {
            Likelihood::NextToken { softmax, targets } => logit_gradient(tokens, softmax, &targets, slopes)?,
            Likelihood::Span(likelihood) => likelihood.gradient(slopes, self.parameters.device)?,
        };
        let mut flowing = Some(tape::loss_gradient(unrounded, logits.precision, watch)?);
        for (index, stage) in stages.into_iter().enumerate().rev() {
            tick(count - 1 - index, count);
            if gives_up {
                watch.settle()?;
            }
            let Some(gradient) = flowing.filter(|_| !gives_up || watch.fault.is_none()) else { break };
            let (tape, output) = match stage {
                Stage::Kept(tape, output) => (tape, output),
                Stage::Dropped(input) => {
                    let (tape, output) = self.run_stage(index, input.as_ref(), tokens, &mut Watch::default())?;
                    (tape, output.slot)
                }
            };
            flowing = tape.backward((output, gradient), self.parameters, watch, gradients)?;
        }
        watch.settle()
    }

    fn run_stage(&self, index: usize, input: Option<&Var>, tokens: &Tokens, watch: &mut Watch) -> Result<(Tape, Var)> {
        let Self { architecture, parameters, settings, .. } = *self;
        let mut pass = Forward { parameters, settings, tokens, watch, tape: Tape::default() };
        let output = match input.map(|input| pass.input(input)) {
            None => architecture.embed(&mut pass),
            Some(hidden) if index <= architecture.sizes().layers => architecture.layer(index - 1, &mut pass, &hidden),
            Some(hidden) => architecture.head(&mut pass, &hidden),
        }?;
        Ok((pass.tape, output))
    }
}

fn logit_gradient(tokens: &Tokens, softmax: Exponentials, targets: &Tensor, slopes: &[f64]) -> Result<Tensor> {
    let device = targets.device();
    let slope = |(at, target): (usize, &Option<u32>)| target.map_or(0.0, |_| slopes[at / tokens.length] as f32);
    let slopes = Tensor::from_iter(tokens.targets.iter().enumerate().map(slope), device)?.unsqueeze(1)?;
    // Ids are exact in float32, as a vocabulary has at most 2^24 of them.
    let vocabulary = Tensor::arange(0f32, softmax.values.dim(1)? as f32, device)?;
    let targets = targets.to_dtype(candle_core::DType::F32)?;
    LogitGradient {}.update::<1>([&softmax.values, &softmax.total, &vocabulary, &targets, &slopes])?;
    Ok(softmax.values)
}
