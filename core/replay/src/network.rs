//! Runs a whole model forwards to log-probabilities, and backwards from them.

use std::ops::Range;

use ckpt_audit_compute::Tensor;

use crate::Result;
use crate::batch::Tokens;
use crate::losses::{next_token, span};
use crate::models::Architecture;
use crate::ops::Inputs;
use crate::parameters::Parameters;
use crate::places::split;
use crate::settings::Settings;
use crate::tape::{Backward, Forward, Gradients, Slot, Tape, Var};
use crate::watch::{Seen, Watch};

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
pub struct Pass<'a> {
    /// For each sequence, summed over its targets.
    pub log_probabilities: Vec<f64>,
    inputs: Inputs<'a>,
    /// The embedding and the layers.
    stages: Vec<Stage>,
    head: Head<'a>,
}

enum Stage {
    Kept(Tape, Slot),
    /// Its input; the first stage has none.
    Dropped(Option<Var>),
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
    Span(span::Likelihood),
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
        let (mut stages, mut input) = (Vec::new(), None);
        let hidden = loop {
            tick(stages.len(), count);
            let (tape, output) = self.run_stage(stages.len(), input.as_ref(), &inputs, watch)?;
            stages.push(match for_backward {
                true if !self.recomputes => Stage::Kept(tape, output.slot),
                true => Stage::Dropped(input),
                false => Stage::Dropped(None),
            });
            if stages.len() + 1 == count {
                break output;
            }
            input = Some(output);
        };
        tick(stages.len(), count);
        let (head, log_probabilities) = self.head(hidden, &inputs, watch)?;
        watch.settle()?;
        Ok(Pass { log_probabilities, inputs, stages, head })
    }

    fn head<'t>(&self, input: Var, inputs: &Inputs<'t>, watch: &mut Watch) -> Result<(Head<'t>, Vec<f64>)> {
        let (tokens, vocabulary) = (inputs.tokens, self.architecture.sizes().vocabulary);
        let count = tokens.ids.len();
        let at_once =
            if tokens.marks.is_some() { count } else { (self.parameters.place.pieces.logits / vocabulary).max(1) };
        let pieces: Vec<_> = split(count, at_once).collect();
        if let Some(marks) = &tokens.marks {
            let (tape, logits) = self.logits(&input, 0..count, inputs, watch)?;
            let (likelihood, sums) = span::Likelihood::of(&logits, marks, tokens.length)?;
            return Ok((
                Head { input, pieces, last: Some((tape, logits)), likelihood: Likelihood::Span(likelihood) },
                sums,
            ));
        }
        let likelihood = next_token::Likelihood::new(tokens, vocabulary, self.parameters.device())?;
        let (start, mut last) = (watch.mark(), None);
        for piece in &pieces {
            drop(last.take());
            let (_, logits) = last.insert(self.logits(&input, piece.clone(), inputs, watch)?);
            likelihood.add(piece.clone(), &logits.tensor)?;
        }
        watch.join_pieces(start, pieces.len());
        let sums = likelihood.log_probabilities()?;
        Ok((Head { input, pieces, last, likelihood: Likelihood::NextToken(likelihood.into()) }, sums))
    }

    /// Adds to `gradients`, given the loss's derivative by each sequence's log-probability. With `gives_up`, it may
    /// stop at the first value that is not finite.
    pub fn backward(
        &self,
        (pass, slopes): (Pass, &[f64]),
        gradients: &mut Gradients,
        gives_up: bool,
        watch: &mut Watch,
        tick: Tick,
    ) -> Result<()> {
        let Pass { inputs, stages, head, .. } = pass;
        let (mut back, count) = (Backward::new(self.parameters, watch, gradients), stages.len() + 1);
        tick(0, count);
        let mut flowing = self.back_through_head(head, slopes, &inputs, &mut back)?;
        for (index, stage) in stages.into_iter().enumerate().rev() {
            tick(count - 1 - index, count);
            // A GPU is waited for only after the head, where a scale that is far too large shows.
            if gives_up && (back.watch.is_ready() || index + 2 == count) {
                back.watch.settle()?;
            }
            let Some(gradient) = flowing.filter(|_| !gives_up || back.watch.fault.is_none()) else { break };
            let (tape, output) = match stage {
                Stage::Kept(tape, output) => (tape, output),
                Stage::Dropped(input) => {
                    let (tape, output) = self.run_stage(index, input.as_ref(), &inputs, &mut Watch::blind())?;
                    (tape, output.slot)
                }
            };
            flowing = back.through(tape, output, gradient)?;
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
                Likelihood::Span(likelihood) => likelihood.gradient(slopes, logits.device())?.into(),
            };
            let gradient = back.watch.store("loss", Seen::ActivationGradient, gradient, slot.precision)?;
            drop(logits);
            back.through(tape, slot, gradient)
        })?;
        let in_order: Option<Vec<_>> = gradients.into_iter().rev().collect();
        Ok(in_order.map(|gradients| Tensor::join(&gradients, 0)).transpose()?)
    }

    fn logits(&self, hidden: &Var, piece: Range<usize>, inputs: &Inputs, watch: &mut Watch) -> Result<(Tape, Var)> {
        let piece = Var { tensor: hidden.tensor.narrow(0, piece), slot: hidden.slot };
        self.run_stage(self.architecture.sizes().layers + 1, Some(&piece), inputs, watch)
    }

    fn run_stage(&self, index: usize, input: Option<&Var>, inputs: &Inputs, watch: &mut Watch) -> Result<(Tape, Var)> {
        let Self { architecture, parameters, settings, .. } = *self;
        let mut pass = Forward { parameters, settings, inputs, watch, tape: Tape::default() };
        let output = match input.map(|input| pass.input(input)) {
            None => architecture.embed(&mut pass),
            Some(hidden) if index <= architecture.sizes().layers => architecture.layer(index - 1, &mut pass, &hidden),
            Some(hidden) => architecture.head(&mut pass, &hidden),
        }?;
        Ok((pass.tape, output))
    }
}
