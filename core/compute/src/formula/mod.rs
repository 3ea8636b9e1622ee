//! Elementwise arithmetic, written once.
//!
//! A [`Formula`] is generic over [`Real`]. The CPU runs it on vectors of floats. For a GPU it is traced, and the trace
//! is printed as the source of one kernel, whose arguments are the formula's constants.

mod library;
pub(crate) mod trace;

use std::ops::{Add, Div, Mul, Sub};

pub use library::Library;
use trace::Trace;

use crate::cpu::Span;
use crate::later::MOST_TOTALS;
use crate::unrounded::{blank_result, run};
use crate::{Figures, Later, Precision, Result, Tensor, Unrounded};

pub(crate) const MOST_OPERANDS: usize = 6;
/// The most results that are tensors.
pub(crate) const MOST_KEPT: usize = 3;

/// Many float32 values at once. Every operation rounds as float32 does, and gives the same bits on every device.
pub trait Real:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Add<f32, Output = Self>
    + Mul<f32, Output = Self>
{
    /// `value` in every place.
    fn constant(self, value: f32) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn exp(self) -> Self;
    /// The nearest value that `precision` can store.
    fn round(self, precision: Precision) -> Self;
    /// 1 where equal, else 0.
    fn equals(self, other: Self) -> Self;
    /// 1 where greater, else 0.
    fn exceeds(self, other: Self) -> Self;
    /// `yes` where this is not 0, else `no`. Unlike a product, it drops the NaN and infinity that it does not pick.
    fn pick(self, yes: Self, no: Self) -> Self;

    #[inline(always)]
    fn one_minus(self) -> Self {
        self.constant(1.0) - self
    }

    #[inline(always)]
    fn is_zero(self) -> Self {
        self.equals(self.constant(0.0))
    }

    #[inline(always)]
    fn is_non_zero(self) -> Self {
        self.is_zero().one_minus()
    }

    #[inline(always)]
    fn is_non_finite(self) -> Self {
        (self * 0.0).is_non_zero()
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        self.constant(1.0) / ((self * -1.0).exp() + 1.0)
    }

    #[inline(always)]
    fn tanh(self) -> Self {
        (self * 2.0).sigmoid() * 2.0 + -1.0
    }
}

/// What becomes of one of a formula's results. A row is the last dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Each value is stored.
    Each,
    RowSum,
    /// It drops NaN.
    RowMax,
    /// All values are summed: in float32 over short runs, and in float64 across them. Totals come last.
    Total,
}

/// `O` results from `I` operands. The first operand gives the shape, and the others are broadcast to it.
pub trait Formula<const I: usize, const O: usize>: Copy + Sync + 'static {
    const NAME: &str;
    const FATES: [Fate; O];

    fn apply<R: Real>(&self, operands: [R; I]) -> [R; O];

    /// Its one result.
    fn of(self, operands: [&Tensor; I]) -> Unrounded {
        const { assert!(O == 1) };
        Unrounded::formula(self.program(), operands.map(Tensor::clone).into())
    }

    /// Its results, none of which is a total. Those of a row are float32 whatever `precision` is.
    fn all(self, operands: [&Tensor; I], precision: Precision) -> Result<[Tensor; O]> {
        let blank = |&fate| blank_result(fate, operands[0], precision).map(Some);
        let results = Self::FATES.iter().map(blank).collect::<Result<Vec<_>>>()?;
        run(&*self.program(), &operands.map(Tensor::clone), &results, false)?;
        Ok(std::array::from_fn(|at| results[at].clone().expect("each result is stored")))
    }

    /// Its totals. Any results before them are written over the first operands, which share memory with no other.
    fn totals(self, operands: [&Tensor; I]) -> Result<Later> {
        let kept = Self::FATES.iter().zip(operands).take_while(|(fate, _)| **fate == Fate::Each);
        let results: Vec<_> = kept.map(|(_, operand)| Some(operand.clone())).collect();
        run(&*self.program(), &operands.map(Tensor::clone), &results, false)
    }

    fn program(self) -> Box<dyn Program> {
        const { assert!(I <= MOST_OPERANDS && O <= MOST_KEPT + MOST_TOTALS) };
        Box::new(Erased::<Self, I, O>(self))
    }
}

/// A formula of any type, as back ends take it.
pub trait Program: Sync {
    fn name(&self) -> &'static str;
    fn fates(&self) -> &[Fate];
    fn trace(&self) -> Trace;
    fn run_on_cpu(&self, span: Span, figures: &mut Figures);

    fn folds_rows(&self) -> bool {
        self.fates().iter().any(|fate| matches!(fate, Fate::RowSum | Fate::RowMax))
    }
}

struct Erased<F, const I: usize, const O: usize>(F);

impl<F: Formula<I, O>, const I: usize, const O: usize> Program for Erased<F, I, O> {
    fn name(&self) -> &'static str {
        F::NAME
    }

    fn fates(&self) -> &[Fate] {
        &F::FATES
    }

    fn trace(&self) -> Trace {
        Trace::of(&self.0)
    }

    fn run_on_cpu(&self, span: Span, figures: &mut Figures) {
        span.run(&self.0, figures);
    }
}

/// Declares a [`Formula`]: `Name { constants } (operands) -> [fates] { body }`. A GPU runs it once it is in a
/// [`Library`].
#[macro_export]
macro_rules! formula {
    ($(#[$meta:meta])* $vis:vis $name:ident { $($field:ident: $type:ty),* $(,)? }
     ($($operand:ident),+) -> [$($fate:ident),+] $body:block) => {
        $(#[$meta])*
        #[derive(Clone, Copy)]
        $vis struct $name { $(pub $field: $type),* }

        impl $crate::Formula<{ [$(stringify!($operand)),+].len() }, { [$(stringify!($fate)),+].len() }> for $name {
            const NAME: &str = stringify!($name);
            const FATES: [$crate::Fate; [$(stringify!($fate)),+].len()] = [$($crate::Fate::$fate),+];

            #[inline(always)]
            fn apply<R: $crate::Real>(
                &self,
                [$($operand),+]: [R; [$(stringify!($operand)),+].len()],
            ) -> [R; [$(stringify!($fate)),+].len()] {
                let Self { $($field),* } = *self;
                $body
            }
        }
    };
}
