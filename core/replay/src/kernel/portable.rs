//! Runs a formula as candle operations, all of which exist on every device.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Sub};

use candle_core::{D, DType, Result, Tensor};

use super::{Formula, Real};
use crate::precision::Precision;

/// Elements a piece. Every intermediate result of a formula lives until the piece is done.
const PIECE: usize = if cfg!(test) { 100 } else { 1 << 22 };

/// The tensors of one evaluation. The first error takes their place, and later operations do nothing.
type Arena = RefCell<Result<Vec<Tensor>>>;

/// A place in the arena, which unlike a tensor is `Copy` and lets operators be infallible.
#[derive(Clone, Copy)]
struct Handle<'a> {
    arena: &'a Arena,
    index: usize,
}

impl Handle<'_> {
    fn with(self, other: Self, operation: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>) -> Self {
        let mut arena = self.arena.borrow_mut();
        let Ok(tensors) = &mut *arena else { return self };
        let index = tensors.len();
        match operation(&tensors[self.index], &tensors[other.index]) {
            Ok(result) => tensors.push(result),
            Err(error) => *arena = Err(error),
        }
        Self { index, ..self }
    }

    fn then(self, operation: impl FnOnce(&Tensor) -> Result<Tensor>) -> Self {
        self.with(self, |tensor, _| operation(tensor))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Handle<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.with(other, Tensor::$method)
            }
        }

        impl $trait<f32> for Handle<'_> {
            type Output = Self;

            fn $method(self, other: f32) -> Self {
                self.$method(self.constant(other))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Real for Handle<'_> {
    fn constant(self, value: f32) -> Self {
        self.then(|like| Tensor::new(value, like.device())?.broadcast_as(like.shape()))
    }

    fn abs(self) -> Self {
        self.then(Tensor::abs)
    }

    fn sqrt(self) -> Self {
        self.then(Tensor::sqrt)
    }

    fn exp(self) -> Self {
        self.then(Tensor::exp)
    }

    fn round(self, precision: Precision) -> Self {
        let dtype = match precision {
            Precision::F16 => DType::F16,
            Precision::BF16 => DType::BF16,
            Precision::F32 => return self,
        };
        self.then(|tensor| tensor.to_dtype(dtype)?.to_dtype(DType::F32))
    }

    fn equals(self, other: Self) -> Self {
        self.with(other, |a, b| a.eq(b)?.to_dtype(DType::F32))
    }

    fn exceeds(self, other: Self) -> Self {
        self.with(other, |a, b| a.gt(b)?.to_dtype(DType::F32))
    }
}

pub fn map<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    operands: [&Tensor; I],
) -> Result<([Tensor; S], [f64; O])> {
    let mut results: [Tensor; S] = from_fn(|_| operands[0].clone());
    for result in &mut results {
        *result = result.zeros_like()?;
    }
    let sums = run(formula, operands, &results.each_ref())?;
    Ok((results, sums))
}

pub fn update<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    operands: [&Tensor; I],
) -> Result<[f64; O]> {
    run(formula, operands, &operands[..S])
}

pub fn peak(tensor: &Tensor) -> Result<f32> {
    // candle's maximum drops NaN, so that is looked for apart.
    if tensor.ne(tensor)?.flatten_all()?.max(0)?.to_scalar::<u8>()? > 0 {
        return Ok(f32::NAN);
    }
    tensor.abs()?.flatten_all()?.max(0)?.to_scalar()
}

fn run<const I: usize, const O: usize>(
    formula: &impl Formula<I, O>,
    operands: [&Tensor; I],
    targets: &[&Tensor],
) -> Result<[f64; O]> {
    let width = operands[0].dim(D::Minus1)?;
    let rows = operands[0].elem_count() / width;
    let mut sums = [0.0; O];
    for start in (0..rows).step_by(PIECE.div_ceil(width)) {
        let count = PIECE.div_ceil(width).min(rows - start);
        let pieces = operands.iter().map(|operand| rows_of(operand, start, count)?.broadcast_as((count, width)));
        let arena = RefCell::new(pieces.collect());
        let results = formula.apply(from_fn(|index| Handle { arena: &arena, index })).map(|result| result.index);
        let tensors = arena.into_inner()?;
        for at in targets.len()..O {
            let by_row = tensors[results[at]].sum(1)?.to_vec1::<f32>()?;
            sums[at] += by_row.into_iter().map(f64::from).sum::<f64>();
        }
        for (target, index) in targets.iter().zip(results) {
            // A formula may hand back an operand as it is, and candle refuses a copy within one storage.
            let result = if index < I { tensors[index].force_contiguous() } else { tensors[index].contiguous() }?;
            target.reshape((rows, width))?.slice_set(&result, 0, start)?;
        }
    }
    Ok(sums)
}

/// `count` rows from `start`, going round when the operand has fewer.
fn rows_of(operand: &Tensor, start: usize, count: usize) -> Result<Tensor> {
    let matrix = operand.reshape(((), operand.dim(D::Minus1)?))?;
    match matrix.dim(0)? {
        1 => Ok(matrix),
        rows if start + count <= rows => matrix.narrow(0, start, count),
        rows => {
            let places = Tensor::from_iter((start..start + count).map(|row| (row % rows) as u32), operand.device())?;
            matrix.contiguous()?.index_select(&places, 0)
        }
    }
}
