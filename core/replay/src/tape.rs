//! Reverse-mode differentiation that rounds where PyTorch stores a result, computes no gradient for a frozen weight,
//! and knows which module made each value.

use ckpt_audit_compute::formulas::{Same, Sum};
use ckpt_audit_compute::{Formula, Precision, Tensor, Unrounded};

use crate::Result;
use crate::ops::Inputs;
use crate::parameters::{Parameter, ParameterId, Parameters};
use crate::settings::Settings;
use crate::watch::{Seen, Watch};

/// An activation.
#[derive(Clone)]
pub struct Var {
    /// It may be narrower than its slot's precision, since widening copies nothing.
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
    origin: Origin,
}

enum Origin {
    /// By its place among the stage's inputs.
    Input(usize),
    Operation(Rule),
}

/// The operations of one stage of the model, in order.
#[derive(Default)]
pub struct Tape(Vec<Node>);

/// The forward pass through one stage. The operations in `ops` are its methods.
pub struct Forward<'a> {
    pub parameters: &'a Parameters<'a>,
    pub settings: &'a Settings,
    pub inputs: &'a Inputs<'a>,
    pub watch: &'a mut Watch,
    pub tape: Tape,
}

impl Forward<'_> {
    /// Takes in the outputs of the stage before.
    pub fn take_in(&mut self, inputs: &[Var]) -> Vec<Var> {
        let mut take = |(place, Var { tensor, slot }): (usize, &Var)| {
            self.push("", tensor.clone(), slot.precision, slot.wants_gradient(), Origin::Input(place))
        };
        inputs.iter().enumerate().map(&mut take).collect()
    }

    /// Watches and rounds an operation's result, and records how to differentiate it.
    pub fn output(
        &mut self,
        (site, what): (&str, &'static str),
        unrounded: impl Into<Unrounded>,
        precision: Precision,
        wants_gradient: bool,
        rule: impl FnOnce(&mut Backward, Tensor) -> Result<()> + 'static,
    ) -> Result<Var> {
        let tensor = self.watch.store(site, Seen::Forward(what), unrounded.into(), precision)?;
        if what == "output" {
            self.watch.sketch(site, what, &tensor)?;
        }
        Ok(self.unwatched(site, (tensor, precision), wants_gradient, rule))
    }

    /// Records an operation whose result holds no value that has not been seen.
    pub fn unwatched(
        &mut self,
        site: &str,
        (tensor, precision): (Tensor, Precision),
        wants_gradient: bool,
        rule: impl FnOnce(&mut Backward, Tensor) -> Result<()> + 'static,
    ) -> Var {
        self.push(site, tensor, precision, wants_gradient, Origin::Operation(Box::new(rule)))
    }

    /// A whole parameter, as an operand.
    pub fn parameter(&mut self, id: ParameterId) -> Result<Var> {
        let (values, precision) = (self.parameters.get(id)?, self.precision_of(id));
        let rule = move |back: &mut Backward, gradient: Tensor| back.give_parameter(id, gradient.copy()?, precision);
        Ok(self.unwatched("", (values, precision), self.trains(id), rule))
    }

    /// Records an operation that only moves or widens the values of `input`.
    pub fn rearranged(
        &mut self,
        site: &str,
        input: &Var,
        (tensor, precision): (Tensor, Precision),
        undo: impl FnOnce(Tensor) -> ckpt_audit_compute::Result<Tensor> + 'static,
    ) -> Var {
        let slot = input.slot;
        let rule = move |back: &mut Backward, gradient| back.pass_on(slot, undo(gradient)?, precision);
        self.unwatched(site, (tensor, precision), slot.wants_gradient(), rule)
    }

    pub fn trains(&self, id: ParameterId) -> bool {
        self.parameters.list[id].trains
    }

    pub fn precision_of(&self, id: ParameterId) -> Precision {
        self.parameters.list[id].precision
    }

    fn push(&mut self, site: &str, tensor: Tensor, precision: Precision, wanted: bool, origin: Origin) -> Var {
        let node = wanted.then(|| {
            self.tape.0.push(Node { site: site.to_owned(), origin });
            self.tape.0.len() - 1
        });
        Var { tensor, slot: Slot { node, precision } }
    }
}

/// Each parameter's gradient, by its id.
pub type Gradients = Vec<Option<Tensor>>;

/// The gradients of the values that one stage hands to the next.
pub type Flowing = Vec<Option<Tensor>>;

/// A backward pass.
pub struct Backward<'a> {
    pub parameters: &'a Parameters<'a>,
    pub watch: &'a mut Watch,
    gradients: &'a mut Gradients,
    /// Parameters' gradients that are being summed over pieces, each with the precision that it will be stored in.
    unrounded: Option<Vec<(ParameterId, Precision, Tensor)>>,
    /// For each node of the stage, the gradient that has reached it.
    pending: Vec<Option<Tensor>>,
    site: String,
}

impl<'a> Backward<'a> {
    /// It adds to `gradients`.
    pub fn new(parameters: &'a Parameters<'a>, watch: &'a mut Watch, gradients: &'a mut Gradients) -> Self {
        Self { parameters, watch, gradients, unrounded: None, pending: Vec::new(), site: String::new() }
    }

    /// Sends gradients back from a stage's outputs. Returns those of its inputs, up to the last that has one.
    pub fn through(&mut self, tape: Tape, outputs: &[Slot], gradients: Flowing) -> Result<Flowing> {
        self.pending = vec![None; tape.0.len()];
        self.site.clear();
        for (&output, gradient) in outputs.iter().zip(gradients) {
            gradient.map_or(Ok(()), |gradient| self.pass_on(output, gradient, output.precision))?;
        }
        let mut of_inputs = Flowing::new();
        for (index, Node { site, origin }) in tape.0.into_iter().enumerate().rev() {
            self.site = site;
            let Some(gradient) = self.pending[index].take() else { continue };
            match origin {
                Origin::Input(place) => {
                    of_inputs.resize(of_inputs.len().max(place + 1), None);
                    of_inputs[place] = Some(gradient);
                }
                Origin::Operation(rule) => {
                    self.watch.sketch(&self.site, "gradient", &gradient)?;
                    rule(self, gradient)?
                }
            }
        }
        Ok(of_inputs)
    }

    /// Goes back through a stage once for each piece of the tokens, and rounds and watches as if it had gone once.
    pub fn in_pieces<T>(
        &mut self,
        count: usize,
        mut piece: impl FnMut(&mut Self, usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        let start = self.watch.mark();
        self.unrounded = (count > 1).then(Vec::new);
        let results = (0..count).map(|index| piece(self, index)).collect::<Result<_>>()?;
        self.watch.join_pieces(start, count);
        for (id, precision, sum) in self.unrounded.take().unwrap_or_default() {
            self.give_parameter(id, sum, precision)?;
        }
        Ok(results)
    }

    /// Watches and rounds a newly computed gradient, and adds it to an input's.
    pub fn give(&mut self, to: Slot, unrounded: impl Into<Unrounded>) -> Result<()> {
        if !to.wants_gradient() {
            return Ok(());
        }
        let gradient = self.watch.store(&self.site, Seen::ActivationGradient, unrounded.into(), to.precision)?;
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
            Some(earlier) => self.give(to, Sum {}.of([&earlier, &gradient]))?,
        }
        Ok(())
    }

    pub fn trains(&self, id: ParameterId) -> bool {
        self.parameters.list[id].trains
    }

    /// Adds to a parameter's gradient one that an operation computed in `precision`, and that nothing else holds.
    pub fn give_parameter(&mut self, id: ParameterId, new: impl Into<Unrounded>, precision: Precision) -> Result<()> {
        let (parameter, new) = (&self.parameters.list[id], new.into());
        let (name, own) = (&parameter.name, parameter.precision);
        if let Some(sums) = &mut self.unrounded {
            match (sums.iter().find(|sum| sum.0 == id), new.exact()?) {
                (Some((.., sum)), new) => Sum {}.of([sum, &new]).round_into(sum)?,
                (None, new) => sums.push((id, precision, new)),
            }
            return Ok(());
        }
        let mut gradient = self.watch.store(name, Seen::WeightGradient, new, precision)?.reshape(&parameter.shape)?;
        if !own.holds(precision) {
            gradient = self.watch.store(name, Seen::WeightGradient, gradient.into(), own)?;
        }
        if let Some(earlier) = self.gradients[id].take() {
            let sum = Sum {}.of([&earlier, &gradient]);
            gradient =
                if earlier.precision() == own { earlier } else { earlier.device().blank(earlier.shape(), own)? };
            self.watch.note(name, Seen::SummedGradient, sum.measure_into(&gradient)?, own);
        }
        self.gradients[id] = Some(gradient);
        Ok(())
    }

    /// Adds to some rows of a table's gradient, which are distinct, those that were computed in its own precision.
    pub fn give_rows(&mut self, id: ParameterId, rows: &[usize], unrounded: Tensor) -> Result<()> {
        let Parameter { name, shape, precision, .. } = &self.parameters.list[id];
        let new = self.watch.store(name, Seen::WeightGradient, unrounded.into(), *precision)?;
        let earlier = self.gradients[id].take();
        let gradient = match &earlier {
            Some(earlier) if earlier.precision() == *precision => earlier.clone(),
            Some(earlier) => Same {}.of([earlier]).rounded(*precision)?,
            None => new.device().zeros(shape, *precision)?,
        };
        new.scatter_add(&rows.iter().copied().map(Some).collect::<Vec<_>>(), &gradient)?;
        if earlier.is_some() {
            self.watch.note(name, Seen::SummedGradient, gradient.measure()?, *precision);
        }
        self.gradients[id] = Some(gradient);
        Ok(())
    }
}
