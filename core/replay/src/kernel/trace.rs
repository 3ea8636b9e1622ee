//! A formula as a list of candle operations, each of which rounds as float32 does on every device.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Sub};

use candle_core::{DType, Result, Tensor};

use super::{Formula, Real};
use crate::precision::Precision;

/// A number is the place of an earlier step.
#[derive(Clone, Copy)]
enum Step {
    Operand,
    Constant(f32),
    /// `x * factor + term`. The factor is 1 or -1, or the term is -0, so it rounds once whether fused or not.
    Affine(usize, f32, f32),
    Unary(usize, fn(&Tensor) -> Result<Tensor>),
    Binary(usize, usize, fn(&Tensor, &Tensor) -> Result<Tensor>),
}

impl Step {
    fn inputs(self) -> impl Iterator<Item = usize> {
        match self {
            Self::Operand | Self::Constant(_) => [None, None],
            Self::Affine(x, ..) | Self::Unary(x, _) => [Some(x), None],
            Self::Binary(a, b, _) => [Some(a), Some(b)],
        }
        .into_iter()
        .flatten()
    }
}

/// The first steps are the operands.
pub struct Trace<const O: usize> {
    steps: Vec<Step>,
    results: [usize; O],
    /// The last step that needs each step's value, or `None` if no result does.
    last_use: Vec<Option<usize>>,
}

impl<const O: usize> Trace<O> {
    pub fn of<const I: usize>(formula: &impl Formula<I, O>) -> Self {
        let steps = RefCell::new(vec![Step::Operand; I]);
        let results = formula.apply(from_fn(|place| Handle { steps: &steps, place })).map(|result| result.place);
        let steps = steps.into_inner();
        let mut last_use = vec![None; steps.len()];
        results.iter().for_each(|&result| last_use[result] = Some(usize::MAX));
        for (place, step) in steps.iter().enumerate().rev() {
            if last_use[place].is_some() {
                step.inputs().for_each(|input| _ = last_use[input].get_or_insert(place));
            }
        }
        Self { steps, results, last_use }
    }

    /// Takes operands of one shape. Each result is contiguous, and shares its storage with nothing.
    pub fn run(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let like = &operands[0];
        // A value that is no longer needed gives its place to an operand, which frees its memory.
        let mut values = operands.to_vec();
        for (place, &step) in self.steps.iter().enumerate().skip(operands.len()) {
            values.push(match (step, self.last_use[place]) {
                (Step::Operand, _) | (_, None) => like.clone(),
                (Step::Constant(value), _) => Tensor::full(value, like.shape(), like.device())?,
                (Step::Affine(x, factor, term), _) => values[x].affine(factor.into(), term.into())?,
                (Step::Unary(x, operation), _) => operation(&values[x])?,
                (Step::Binary(a, b, operation), _) => operation(&values[a], &values[b])?,
            });
            step.inputs().filter(|&input| self.last_use[input] == Some(place)).for_each(|x| values[x] = like.clone());
        }
        let own = |(at, &place): (usize, &usize)| match place < operands.len() || self.results[..at].contains(&place) {
            true => values[place].force_contiguous(),
            false => values[place].contiguous(),
        };
        self.results.iter().enumerate().map(own).collect()
    }
}

#[derive(Clone, Copy)]
struct Handle<'a> {
    steps: &'a RefCell<Vec<Step>>,
    place: usize,
}

impl Handle<'_> {
    fn then(self, step: Step) -> Self {
        let mut steps = self.steps.borrow_mut();
        steps.push(step);
        Self { place: steps.len() - 1, ..self }
    }

    fn unary(self, operation: fn(&Tensor) -> Result<Tensor>) -> Self {
        self.then(Step::Unary(self.place, operation))
    }

    fn binary(self, other: Self, operation: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Self {
        self.then(Step::Binary(self.place, other.place, operation))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Handle<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(other, Tensor::$method)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Add<f32> for Handle<'_> {
    type Output = Self;

    fn add(self, term: f32) -> Self {
        self.then(Step::Affine(self.place, 1.0, term))
    }
}

impl Mul<f32> for Handle<'_> {
    type Output = Self;

    fn mul(self, factor: f32) -> Self {
        // Adding -0 changes nothing, where adding 0 would change the sign of a -0.
        self.then(Step::Affine(self.place, factor, -0.0))
    }
}

impl Real for Handle<'_> {
    fn constant(self, value: f32) -> Self {
        self.then(Step::Constant(value))
    }

    fn abs(self) -> Self {
        self.unary(Tensor::abs)
    }

    fn sqrt(self) -> Self {
        self.unary(Tensor::sqrt)
    }

    fn exp(self) -> Self {
        self.unary(Tensor::exp)
    }

    fn round(self, precision: Precision) -> Self {
        match precision {
            Precision::F16 => self.unary(|tensor| tensor.to_dtype(DType::F16)?.to_dtype(DType::F32)),
            Precision::BF16 => self.unary(|tensor| tensor.to_dtype(DType::BF16)?.to_dtype(DType::F32)),
            Precision::F32 => self,
        }
    }

    fn equals(self, other: Self) -> Self {
        self.binary(other, |a, b| a.eq(b)?.to_dtype(DType::F32))
    }

    fn exceeds(self, other: Self) -> Self {
        self.binary(other, |a, b| a.gt(b)?.to_dtype(DType::F32))
    }

    fn one_minus(self) -> Self {
        self.then(Step::Affine(self.place, -1.0, 1.0))
    }
}
