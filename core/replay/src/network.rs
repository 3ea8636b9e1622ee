//! Runs a whole model forwards to log-probabilities, and backwards from them.

use std::ops::Range;

use ckpt_audit_compute::{Precision, Tensor};

use crate::Result;
use crate::batch::{Answers, Tokens};
use crate::losses::{Part, Scores, next_token, small};
use crate::models::Architecture;
use crate::ops::{self, Inputs};
use crate::parameters::Parameters;
use crate::places::split;
use crate::settings::Settings;
use crate::tape::{Backward, Forward, Gradients, Slot, Tape, Var};
use crate::watch::{Seen, Watch};

/// Told each time a stage of a pass is done, with how many there are.
pub type Tick<'a> = &'a dyn Fn(usize, usize);

#[derive(Clone, Copy)]
pub struct Network<'a> {
    pub architecture: &'a dyn Architecture,
    pub parameters: &'a Parameters<'a>,
    pub settings: &'a Settings,
    /// Whether to keep only each stage's input, and run the stage again for its backward pass.
    pub recomputes: bool,
}

/// A forward pass.
pub struct Pass<'a> {
    pub scores: Scores,
    inputs: Inputs<'a>,
    /// The embedding and the layers.
    stages: Vec<Stage>,
    head: Head<'a>,
    /// The derivative of the router's loss by the experts' loads, if there is such a loss.
    to_loads: Option<Vec<f64>>,
}

enum Stage {
    Kept(Tape, Vec<Slot>),
    /// Its inputs.
    Dropped(Vec<Var>),
}

/// The last stage. It takes a piece of the positions at a time, since the logits of all can be larger than the model.
struct Head<'a> {
    input: Var,
    pieces: Vec<Range<usize>>,
    /// The last piece's operations and logits. Any other piece is run again.
    last: Option<(Tape, Var)>,
    likelihood: Likelihood<'a>,
}

/// What the logits' gradient is made from.
enum Likelihood<'a> {
    NextToken(Box<next_token::Likelihood<'a>>),
    Small(small::Likelihood),
}

fn slots(outputs: &[Var]) -> Vec<Slot> {
    outputs.iter().map(|output| output.slot).collect()
}

impl Network<'_> {
    pub fn forward<'t>(
        &self,
        tokens: &'t Tokens,
        for_backward: bool,
        watch: &mut Watch,
        tick: Tick,
    ) -> Result<Pass<'t>> {
        let (inputs, count) = (Inputs::new(tokens, self.parameters.device())?, self.architecture.sizes().layers + 2);
        let (mut stages, mut carried) = (Vec::new(), Vec::new());
        for index in 0..count - 1 {
            tick(index, count);
            let (tape, outputs) = self.run_stage(index, &carried, &inputs, watch)?;
            stages.push(match for_backward {
                true if !self.recomputes => Stage::Kept(tape, slots(&outputs)),
                true => Stage::Dropped(carried),
                false => Stage::Dropped(Vec::new()),
            });
            carried = outputs;
        }
        tick(count - 1, count);
        let weight = self.architecture.router_weight();
        let loads = carried.get(1).filter(|_| weight > 0.0).map(|loads| loads.tensor.to_vec()).transpose()?;
        let (router, to_loads) = loads.map(|loads| ops::balance(&loads)).unzip();
        let (head, sums) = self.head(carried.swap_remove(0), &inputs, watch)?;
        watch.settle()?;
        let scores = Scores { sums, router: weight * router.unwrap_or(0.0), mismatched: Vec::new() };
        Ok(Pass { scores, inputs, stages, head, to_loads })
    }

    fn head<'t>(&self, input: Var, inputs: &Inputs<'t>, watch: &mut Watch) -> Result<(Head<'t>, Vec<f64>)> {
        let (tokens, vocabulary) = (inputs.tokens, self.architecture.sizes().vocabulary);
        let count = tokens.ids.len();
        let Answers::Tokens(targets) = &tokens.answers else {
            let (tape, logits) = self.logits(&input, 0..count, inputs, watch)?;
            let (likelihood, sums) = small::Likelihood::of(&logits, tokens, self.settings.objective.label_smoothing)?;
            let (pieces, likelihood) = (split(count, count).collect(), Likelihood::Small(likelihood));
            return Ok((Head { input, pieces, last: Some((tape, logits)), likelihood }, sums));
        };
        let pieces: Vec<_> = split(count, (self.parameters.place.pieces.logits / vocabulary).max(1)).collect();
        let weighing = self.settings.objective.weighing();
        let mut likelihood = next_token::Likelihood::new(targets, vocabulary, weighing, self.parameters.device())?;
        let (start, mut last) = (watch.mark(), None);
        for piece in &pieces {
            drop(last.take());
            let (_, logits) = last.insert(self.logits(&input, piece.clone(), inputs, watch)?);
            likelihood.add(piece.clone(), &logits.tensor)?;
        }
        watch.join_pieces(start, pieces.len());
        let sums = likelihood.finish(tokens.counts.len())?;
        Ok((Head { input, pieces, last, likelihood: Likelihood::NextToken(likelihood.into()) }, sums))
    }

    /// Adds to `gradients`, given the loss's derivatives by the pass's scores. With `gives_up`, it may stop at the
    /// first value that is not finite.
    pub fn backward(
        &self,
        (pass, loss): (Pass, &Part),
        gradients: &mut Gradients,
        gives_up: bool,
        watch: &mut Watch,
        tick: Tick,
    ) -> Result<()> {
        let Pass { inputs, stages, head, to_loads, .. } = pass;
        let (mut back, count) = (Backward::new(self.parameters, watch, gradients), stages.len() + 1);
        tick(0, count);
        let to_loads = to_loads.map(|slopes| {
            let by = loss.router_slope * self.architecture.router_weight();
            let slopes: Vec<_> = slopes.iter().map(|slope| (slope * by) as f32).collect();
            self.parameters.device().tensor(&slopes, &[2, slopes.len() / 2], Precision::F32)
        });
        let mut flowing = vec![self.back_through_head(head, &loss.slopes, &inputs, &mut back)?, to_loads.transpose()?];
        for (index, stage) in stages.into_iter().enumerate().rev() {
            tick(count - 1 - index, count);
            // A GPU is waited for only after the head, where a scale that is far too large shows.
            if gives_up && (back.watch.is_ready() || index + 2 == count) {
                back.watch.settle()?;
            }
            if flowing.iter().all(Option::is_none) || gives_up && back.watch.fault.is_some() {
                break;
            }
            let (tape, outputs) = match stage {
                Stage::Kept(tape, outputs) => (tape, outputs),
                Stage::Dropped(carried) => {
                    let (tape, outputs) = self.run_stage(index, &carried, &inputs, &mut Watch::blind())?;
                    (tape, slots(&outputs))
                }
            };
            flowing = back.through(tape, &outputs, flowing)?;
        }
        watch.settle()
    }

    fn back_through_head(
        &self,
        head: Head,
        slopes: &[f64],
        inputs: &Inputs,
        back: &mut Backward,
    ) -> Result<Option<Tensor>> {
        let Head { input, pieces, mut last, likelihood } = head;
        let gradients = back.in_pieces(pieces.len(), |back, index| {
            let piece = pieces[pieces.len() - 1 - index].clone();
            let again = || self.logits(&input, piece.clone(), inputs, &mut Watch::blind());
            let (tape, Var { tensor: logits, slot }) = last.take().map_or_else(again, Ok)?;
            let gradient = match &likelihood {
                Likelihood::NextToken(likelihood) => likelihood.gradient(piece, &logits, slopes)?,
                Likelihood::Small(likelihood) => likelihood.gradient(slopes, &logits)?.into(),
            };
            let gradient = back.watch.store("loss", Seen::ActivationGradient, gradient, slot.precision)?;
            drop(logits);
            Ok(back.through(tape, &[slot], vec![Some(gradient)])?.pop().flatten())
        })?;
        let in_order: Option<Vec<_>> = gradients.into_iter().rev().collect();
        Ok(in_order.map(|gradients| Tensor::join(&gradients, 0)).transpose()?)
    }

    fn logits(&self, hidden: &Var, piece: Range<usize>, inputs: &Inputs, watch: &mut Watch) -> Result<(Tape, Var)> {
        let piece = Var { tensor: hidden.tensor.narrow(0, piece), slot: hidden.slot };
        let (tape, mut logits) = self.run_stage(self.architecture.sizes().layers + 1, &[piece], inputs, watch)?;
        Ok((tape, logits.swap_remove(0)))
    }

    fn run_stage(&self, index: usize, carried: &[Var], inputs: &Inputs, watch: &mut Watch) -> Result<(Tape, Vec<Var>)> {
        let Self { architecture, parameters, settings, .. } = *self;
        let mut pass = Forward { parameters, settings, inputs, watch, tape: Tape::default() };
        let carried = pass.take_in(carried);
        let outputs = match index {
            0 => architecture.embed(&mut pass)?,
            _ if index <= architecture.sizes().layers => architecture.layer(index - 1, &mut pass, carried)?,
            _ => vec![architecture.head(&mut pass, &carried[0])?],
        };
        Ok((pass.tape, outputs))
    }
}
