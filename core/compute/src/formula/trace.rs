//! A formula as a list of steps, with its constants set apart.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Sub};

use super::{Formula, Real};
use crate::Precision;

/// A `usize` is the place of an earlier step, or for a constant its place among those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Operand,
    Constant(usize),
    /// The value, and the constant that holds the precision.
    Round(usize, usize),
    /// A function of `map.cuh`.
    Unary(&'static str, usize),
    Binary(&'static str, usize, usize),
    Pick(usize, usize, usize),
}

/// All that decides a kernel's source. The first steps are the operands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Steps {
    pub steps: Vec<Step>,
    pub results: Vec<usize>,
}

#[derive(Default)]
pub struct Trace {
    pub(crate) steps: Steps,
    /// The bits of each float, and the number of each precision.
    pub(crate) constants: Vec<u32>,
}

impl Trace {
    pub(crate) fn of<const I: usize, const O: usize>(formula: &impl Formula<I, O>) -> Self {
        let trace = RefCell::new(Self::default());
        let operands = from_fn(|_| Handle { trace: &trace, place: 0 }.then(Step::Operand));
        let results = formula.apply(operands).map(|result| result.place);
        let mut trace = trace.into_inner();
        trace.steps.results = results.into();
        trace
    }

    pub(crate) fn operands(&self) -> usize {
        self.steps.steps.iter().filter(|&&step| step == Step::Operand).count()
    }
}

#[derive(Clone, Copy)]
struct Handle<'a> {
    trace: &'a RefCell<Trace>,
    place: usize,
}

impl Handle<'_> {
    fn then(self, step: Step) -> Self {
        let steps = &mut self.trace.borrow_mut().steps.steps;
        steps.push(step);
        Self { place: steps.len() - 1, ..self }
    }

    fn set_apart(self, bits: u32) -> usize {
        let constants = &mut self.trace.borrow_mut().constants;
        constants.push(bits);
        constants.len() - 1
    }

    fn binary(self, function: &'static str, other: Self) -> Self {
        self.then(Step::Binary(function, self.place, other.place))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:literal),*) => {$(
        impl $trait for Handle<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary($function, other)
            }
        }

        impl $trait<f32> for Handle<'_> {
            type Output = Self;

            fn $method(self, other: f32) -> Self {
                self.binary($function, self.constant(other))
            }
        }
    )*};
}

operators!(Add add "add", Sub sub "subtract", Mul mul "multiply", Div div "divide");

impl Real for Handle<'_> {
    fn constant(self, value: f32) -> Self {
        self.then(Step::Constant(self.set_apart(value.to_bits())))
    }

    fn abs(self) -> Self {
        self.then(Step::Unary("magnitude", self.place))
    }

    fn sqrt(self) -> Self {
        self.then(Step::Unary("root", self.place))
    }

    fn exp(self) -> Self {
        self.then(Step::Unary("exponential", self.place))
    }

    fn round(self, precision: Precision) -> Self {
        self.then(Step::Round(self.place, self.set_apart(precision as u32)))
    }

    fn equals(self, other: Self) -> Self {
        self.binary("equals", other)
    }

    fn exceeds(self, other: Self) -> Self {
        self.binary("exceeds", other)
    }

    fn pick(self, yes: Self, no: Self) -> Self {
        self.then(Step::Pick(self.place, yes.place, no.place))
    }
}
