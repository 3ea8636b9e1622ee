//! Reverse-mode differentiation that rounds where PyTorch stores a result.
//!
//! candle's own autograd will not do: it rounds differently, computes gradients for frozen weights, and cannot say
//! which module made a value.

use candle_core::Tensor;

use crate::batch::Tokens;
use crate::kernel::{self, Formula, Sum, formula};
use crate::parameters::{ParameterId, Parameters};
use crate::precision::Precision;
use crate::settings::Settings;
use crate::watch::{GradientOf, Watch};
use crate::{Phase, Result};

/// An activation.
#[derive(Clone)]
pub struct Var {
    pub tensor: Tensor,
    pub slot: Slot,
}

/// Where an activation's gradient goes. Backward closures hold this, so as not to keep the values alive.
#[derive(Clone, Copy)]
pub struct Slot {
    /// `None` when nothing that trains lies before it.
    node: Option<usize>,
    pub precision: Precision,
}

impl Slot {
    pub fn wants_gradient(self) -> bool {
        self.node.is_some()
    }
}

type Rule = Box<dyn FnOnce(&mut Backward, Tensor) -> Result<()>>;

struct Node {
    site: String,
    /// `None` for the stage's input.
    rule: Option<Rule>,
}

/// The operations of one stage of the model, in order.
#[derive(Default)]
pub struct Tape(Vec<Node>);

/// The forward pass through one stage. The operations in `ops` are its methods.
pub struct Forward<'a> {
    pub parameters: &'a Parameters<'a>,
    pub settings: &'a Settings,
    pub tokens: &'a Tokens,
    pub watch: &'a mut Watch,
    pub tape: Tape,
}

impl Forward<'_> {
    /// Takes in the output of the stage before.
    pub fn input(&mut self, from: &Var) -> Var {
        self.push("", from.tensor.clone(), from.slot.precision, from.slot.wants_gradient(), None)
    }

    /// Watches and rounds an operation's result, and records how to differentiate it.
    pub fn output(
        &mut self,
        (site, what): (&str, &'static str),
        unrounded: &Tensor,
        precision: Precision,
        wants_gradient: bool,
        rule: impl FnOnce(&mut Backward, Tensor) -> Result<()> + 'static,
    ) -> Result<Var> {
        self.watch.see(Phase::Forward, site, what, unrounded, precision)?;
        Ok(self.push(site, kernel::round(unrounded, precision)?, precision, wants_gradient, Some(Box::new(rule))))
    }

    /// Records an operation that only moves or widens the values of `input`.
    pub fn rearranged(
        &mut self,
        site: &str,
        input: &Var,
        (tensor, precision): (Tensor, Precision),
        undo: impl FnOnce(Tensor) -> candle_core::Result<Tensor> + 'static,
    ) -> Var {
        let slot = input.slot;
        let rule = move |back: &mut Backward, gradient| back.pass_on(slot, undo(gradient)?, precision);
        self.push(site, tensor, precision, slot.wants_gradient(), Some(Box::new(rule)))
    }

    pub fn trains(&self, id: ParameterId) -> bool {
        self.parameters.list[id].trains
    }

    pub fn precision_of(&self, id: ParameterId) -> Precision {
        self.parameters.list[id].precision
    }

    fn push(&mut self, site: &str, tensor: Tensor, precision: Precision, wanted: bool, rule: Option<Rule>) -> Var {
        let node = wanted.then(|| {
            self.tape.0.push(Node { site: site.to_owned(), rule });
            self.tape.0.len() - 1
        });
        Var { tensor, slot: Slot { node, precision } }
    }
}

/// Each parameter's gradient, by its id.
pub type Gradients = Vec<Option<Tensor>>;

/// The backward pass through one stage.
pub struct Backward<'a> {
    pub parameters: &'a Parameters<'a>,
    watch: &'a mut Watch,
    gradients: &'a mut Gradients,
    pending: Vec<Option<Tensor>>,
    site: String,
}

formula! {
    /// Rounds, and counts the values that this turns to 0 among those that were not.
    RoundGradient { to: Precision } (gradient) -> 3 {
        let (rounded, was_there) = (gradient.round(to), gradient.is_non_zero());
        [rounded, was_there * rounded.is_zero(), was_there]
    }
}

fn round_gradient(gradient: Tensor, to: Precision, of: GradientOf, watch: &mut Watch) -> Result<Tensor> {
    if to == Precision::F32 {
        return Ok(gradient);
    }
    let ([rounded], counts) = RoundGradient { to }.map_and_sum([&gradient])?;
    watch.count_underflow(of, counts);
    Ok(rounded)
}

impl Tape {
    /// Sends `gradient` back from `output`, adding to `gradients`. Returns the gradient of the stage's input.
    pub fn backward(
        self,
        (output, gradient): (Slot, Tensor),
        parameters: &Parameters,
        watch: &mut Watch,
        gradients: &mut Gradients,
    ) -> Result<Option<Tensor>> {
        let pending = vec![None; self.0.len()];
        let mut back = Backward { parameters, watch, gradients, pending, site: String::new() };
        back.pass_on(output, gradient, output.precision)?;
        for (index, Node { site, rule }) in self.0.into_iter().enumerate().rev() {
            back.site = site;
            match (rule, back.pending[index].take()) {
                (None, gradient) => return Ok(gradient),
                (Some(rule), Some(gradient)) => rule(&mut back, gradient)?,
                (Some(_), None) => {}
            }
        }
        Ok(None)
    }
}

/// Watches and rounds the gradient that the loss sends into the model.
pub fn loss_gradient(unrounded: Tensor, precision: Precision, watch: &mut Watch) -> Result<Tensor> {
    watch.see(Phase::Backward, "loss", "gradient", &unrounded, precision)?;
    round_gradient(unrounded, precision, GradientOf::Activation, watch)
}

impl Backward<'_> {
    /// Watches and rounds a newly computed gradient, and adds it to an input's.
    pub fn give(&mut self, to: Slot, unrounded: Tensor) -> Result<()> {
        if !to.wants_gradient() {
            return Ok(());
        }
        self.watch.see(Phase::Backward, &self.site, "gradient", &unrounded, to.precision)?;
        let gradient = round_gradient(unrounded, to.precision, GradientOf::Activation, self.watch)?;
        self.pass_on(to, gradient, to.precision)
    }

    /// Adds a gradient that is already stored as `precision` to an input's.
    pub fn pass_on(&mut self, to: Slot, gradient: Tensor, precision: Precision) -> Result<()> {
        let Some(node) = to.node else { return Ok(()) };
        if !to.precision.holds(precision) {
            return self.give(to, gradient);
        }
        match self.pending[node].take() {
            None => self.pending[node] = Some(gradient),
            Some(earlier) => {
                let [sum] = Sum { to: Precision::F32 }.map([&earlier, &gradient])?;
                self.give(to, sum)?;
            }
        }
        Ok(())
    }

    pub fn trains(&self, id: ParameterId) -> bool {
        self.parameters.list[id].trains
    }

    /// Adds to a parameter's gradient one that an operation computed in `precision`.
    pub fn give_parameter(&mut self, id: ParameterId, unrounded: Tensor, precision: Precision) -> Result<()> {
        let parameter = &self.parameters.list[id];
        let mut gradient = unrounded;
        let casts = [Some(precision), Some(parameter.precision).filter(|own| !own.holds(precision))];
        for to in casts.into_iter().flatten() {
            self.watch.see(Phase::Backward, &parameter.name, "gradient", &gradient, to)?;
            gradient = round_gradient(gradient, to, GradientOf::Weight, self.watch)?;
        }
        match &self.gradients[id] {
            None => self.gradients[id] = Some(gradient),
            Some(earlier) => {
                Sum { to: parameter.precision }.update::<1>([earlier, &gradient])?;
                self.watch.see(Phase::Backward, &parameter.name, "summed gradient", earlier, parameter.precision)?;
            }
        }
        Ok(())
    }
}
