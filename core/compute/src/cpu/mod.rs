//! The CPU back end: candle's storage and matrix product, and formulas fused into one vectorised pass on all cores.
//!
//! Every precision is held as float32, which the product takes.

mod fused;
mod lanes;
pub mod memory;
mod span;
pub mod threads;

use std::cell::{Ref, RefCell, RefMut};
use std::rc::Rc;

use candle_core::CpuStorage;
use candle_core::backend::BackendStorage;
use rayon::prelude::*;
pub use span::Span;

use crate::backend::{Backend, Buffer, Map};
use crate::formulas::Same;
use crate::later::{Answer, answered};
use crate::{Error, Figures, Formula, Precision, Result, Tensor, Values};

/// Values for each read: few enough that their bytes are still in the cache when they are widened.
const READ: usize = 1 << 17;

pub(crate) struct Cpu;

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Device(error.to_string())
    }
}

fn storage(tensor: &Tensor) -> &RefCell<CpuStorage> {
    tensor.buffer.downcast_ref().expect("the operands are on one device")
}

fn layout(tensor: &Tensor) -> candle_core::Layout {
    candle_core::Layout::new(tensor.shape().into(), tensor.layout.strides.clone(), tensor.layout.offset)
}

/// The tensor's memory from its first value on.
fn values(tensor: &Tensor) -> Ref<'_, [f32]> {
    Ref::map(storage(tensor).borrow(), |storage| match storage {
        CpuStorage::F32(values) => &values[tensor.layout.offset..],
        _ => unreachable!("all storage is float32"),
    })
}

fn values_mut(tensor: &Tensor) -> RefMut<'_, [f32]> {
    RefMut::map(storage(tensor).borrow_mut(), |storage| match storage {
        CpuStorage::F32(values) => &mut values[tensor.layout.offset..],
        _ => unreachable!("all storage is float32"),
    })
}

/// Rounds and measures values that were written as float32.
fn finish(tensor: &Tensor, is_rounded: bool, measures: bool) -> Result<Answer> {
    match (is_rounded, measures) {
        (true, true) => return Ok(tensor.measure()?.answer),
        (false, true) => return Ok(Same {}.of([tensor]).measure_into(tensor)?.answer),
        (false, false) => Same {}.of([tensor]).round_into(tensor)?,
        (true, false) => {}
    }
    Ok(answered(Figures::default()))
}

impl Backend for Cpu {
    fn name(&self) -> String {
        "cpu".to_owned()
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn free_memory(&self) -> Option<u64> {
        memory::available()
    }

    fn size_of(&self, _: Precision) -> usize {
        size_of::<f32>()
    }

    fn allocate(&self, count: usize, _: Precision, _: bool) -> Result<Buffer> {
        Ok(Rc::new(RefCell::new(CpuStorage::F32(vec![0.0; count]))))
    }

    fn upload(&self, source: &Values, target: &Tensor) -> Result<()> {
        let read = |(index, out)| (source.floats)(index * READ, out);
        values_mut(target).par_chunks_mut(READ).enumerate().try_for_each(read).map_err(Error::Read)?;
        let stored = source.stored.map_or(Precision::F32, |(precision, _)| precision);
        finish(target, target.precision().holds(stored), false).map(drop)
    }

    fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        Ok(values(tensor)[..tensor.count()].to_vec())
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn map(&self, job: &Map) -> Result<Answer> {
        fused::map(job).map(answered)
    }

    fn add_rows(&self, source: &Tensor, starts: &[usize], listed: &[usize], result: &Tensor) -> Result<()> {
        let [_, width] = source.sizes();
        let (rows, mut sums) = (values(source), values_mut(result));
        let (rows, precision) = (&*rows, result.precision());
        let all = sums.par_chunks_mut(width).zip(starts.par_windows(2));
        all.filter(|(_, ends)| ends[0] < ends[1]).for_each(|(sum, ends)| {
            for row in &listed[ends[0]..ends[1]] {
                sum.iter_mut().zip(&rows[row * width..]).for_each(|(sum, value)| *sum += value);
            }
            sum.iter_mut().for_each(|sum| *sum = precision.round(*sum));
        });
        Ok(())
    }

    fn product(&self, left: &Tensor, right: &Tensor, to: Precision, measures: bool) -> Result<(Buffer, Answer)> {
        let ([batches, rows, depth], [_, _, columns]) = (left.sizes(), right.sizes());
        let (sizes, lefts, rights) = ((batches, rows, columns, depth), storage(left).borrow(), storage(right).borrow());
        let buffer: Buffer = Rc::new(RefCell::new(lefts.matmul(&rights, sizes, &layout(left), &layout(right))?));
        let result = Tensor::over(buffer.clone(), &[batches, rows, columns], to, left.device());
        Ok((buffer, finish(&result, to == Precision::F32, measures)?))
    }
}
