//! Results that have not been computed yet, so that rounding and measuring them takes no pass of its own.

use crate::backend::Map;
use crate::formulas::Same;
use crate::later::answered;
use crate::layout::Walk;
use crate::{Fate, Figures, Formula, Later, Precision, Program, Result, Tensor};

/// One tensor's values in float32. Dropping it costs nothing.
#[must_use]
pub struct Unrounded(Work);

enum Work {
    Done(Tensor),
    Formula(Box<dyn Program>, Vec<Tensor>),
    Product(Tensor, Tensor),
}

impl From<Tensor> for Unrounded {
    fn from(tensor: Tensor) -> Self {
        Self(Work::Done(tensor))
    }
}

impl From<&Tensor> for Unrounded {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl Unrounded {
    pub(crate) fn formula(program: Box<dyn Program>, operands: Vec<Tensor>) -> Self {
        Self(Work::Formula(program, operands))
    }

    pub(crate) fn product(left: &Tensor, right: &Tensor) -> Self {
        Self(Work::Product(left.clone(), right.clone()))
    }

    pub fn exact(self) -> Result<Tensor> {
        self.rounded(Precision::F32)
    }

    /// A tensor that is already narrow enough stays as it is.
    pub fn rounded(self, precision: Precision) -> Result<Tensor> {
        Ok(self.store(precision, false)?.0)
    }

    /// The same, with the peak before rounding, and the counts of what rounding lost.
    pub fn measured(self, precision: Precision) -> Result<(Tensor, Later)> {
        self.store(precision, true)
    }

    /// Writes it over `target`, which may be a formula's first operand and shares its memory with no other.
    pub fn round_into(self, target: &Tensor) -> Result<()> {
        self.store_in(target, false).map(drop)
    }

    pub fn measure_into(self, target: &Tensor) -> Result<Later> {
        self.store_in(target, true)
    }

    fn store(self, precision: Precision, measures: bool) -> Result<(Tensor, Later)> {
        match self.0 {
            Work::Done(tensor) if precision.holds(tensor.precision()) => {
                let later = run(&*Same {}.program(), std::slice::from_ref(&tensor), &[None], measures)?;
                Ok((tensor, later))
            }
            Work::Done(tensor) => Same {}.of([&tensor]).store(precision, measures),
            Work::Formula(program, operands) => {
                let result = blank_result(program.fates()[0], &operands[0], precision)?;
                let later = run(&*program, &operands, &[Some(result.clone())], measures)?;
                Ok((result, later))
            }
            Work::Product(left, right) => multiply(&left, &right, precision, measures),
        }
    }

    fn store_in(self, target: &Tensor, measures: bool) -> Result<Later> {
        match self.0 {
            Work::Formula(program, operands) => run(&*program, &operands, &[Some(target.clone())], measures),
            work => Same {}.of([&Self(work).exact()?]).store_in(target, measures),
        }
    }
}

/// A row's sum or maximum is float32, and keeps its dimension.
pub(crate) fn blank_result(fate: Fate, first: &Tensor, precision: Precision) -> Result<Tensor> {
    match (fate, first.shape()) {
        (Fate::Each, shape) => first.device().blank(shape, precision),
        (_, [rows @ .., 0]) => first.device().zeros(&[rows, &[1]].concat(), Precision::F32),
        (_, shape) => first.device().blank(&[&shape[..shape.len() - 1], &[1]].concat(), Precision::F32),
    }
}

pub(crate) fn run(
    program: &dyn Program,
    operands: &[Tensor],
    results: &[Option<Tensor>],
    measures: bool,
) -> Result<Later> {
    let (first, fates) = (&operands[0], program.fates());
    let device = first.device().clone();
    // A kernel writes wherever it is told to.
    assert_eq!(results.len(), fates.iter().filter(|&&fate| fate != Fate::Total).count());
    for (at, result) in results.iter().enumerate() {
        let Some(result) = result else { continue };
        assert!(fates[at] != Fate::Each || result.shape() == first.shape(), "{:?}", result.shape());
        let is_apart =
            |(place, it): (_, &Tensor)| !it.shares_memory(result) || place == at && it.layout == result.layout;
        assert!(operands.iter().enumerate().all(is_apart), "a result overlaps an operand");
    }
    let is_wanted = measures || results.len() < fates.len() || results.iter().any(Option::is_some);
    if first.count() == 0 || !is_wanted {
        return Ok(Later { answer: answered(Figures::default()), device });
    }
    let views = operands.iter().map(Some).chain(results.iter().map(Option::as_ref));
    let walk = Walk::new(first.shape(), views.map(|view| Some(&view?.layout)), program.folds_rows());
    Ok(Later { answer: device.backend.map(&Map { program, operands, results, measures, walk })?, device })
}

fn multiply(left: &Tensor, right: &Tensor, precision: Precision, measures: bool) -> Result<(Tensor, Later)> {
    let batched = |it: &Tensor| if it.shape().len() == 2 { it.unsqueeze(0) } else { it.clone() };
    let (lefts, rights, device) = (batched(left), batched(right), left.device().clone());
    let ([batches, rows, depth], [.., columns]) = (lefts.sizes(), rights.sizes::<3>());
    assert_eq!(rights.shape(), [batches, depth, columns], "after {:?}", left.shape());
    let shape = &[batches, rows, columns][3 - left.shape().len()..];
    if left.count() == 0 || right.count() == 0 {
        return Ok((device.zeros(shape, precision)?, Later { answer: answered(Figures::default()), device }));
    }
    let (buffer, answer) = device.backend.product(&lefts, &rights, precision, measures)?;
    Ok((Tensor::over(buffer, shape, precision, &device), Later { answer, device }))
}
