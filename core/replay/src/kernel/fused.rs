//! Runs a formula on the CPU in one vectorised pass, on all cores.

use std::array::from_fn;
use std::cell::RefCell;

use candle_core::{CpuStorage, D, InplaceOp1, Layout, Result, Storage, Tensor, bail};
use pulp::Arch;
use rayon::prelude::*;

use super::Formula;
use super::lanes::{LANES, Lanes};

/// Elements for each parallel task.
const TASK: usize = 1 << 15;
/// The row length given to operands that all have one shape. Sums are float32 within a row, and float64 across.
const FLAT_ROW: usize = 1 << 11;

#[derive(Clone, Copy, Default)]
struct Operand<'a> {
    values: &'a [f32],
    one_a_row: bool,
}

pub fn map<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    operands: [&Tensor; I],
) -> Result<([Tensor; S], [f64; O])> {
    let first = operands[0];
    let mut results: [Vec<f32>; S] = from_fn(|_| vec![0.0; first.elem_count()]);
    let sums = run(formula, operands, 0, results.each_mut().map(Vec::as_mut_slice))?;
    let mut tensors = from_fn(|_| first.clone());
    for (tensor, values) in tensors.iter_mut().zip(results) {
        *tensor = Tensor::from_vec(values, first.shape(), first.device())?;
    }
    Ok((tensors, sums))
}

pub fn update<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    operands: [&Tensor; I],
) -> Result<[f64; O]> {
    let mut sums = [0.0; O];
    borrow_all(&operands[..S], Vec::new(), &mut |targets| {
        let Ok(targets) = <[_; S]>::try_from(targets) else { bail!("an update lacks a target") };
        sums = run(formula, operands, S, targets)?;
        Ok(())
    })?;
    Ok(sums)
}

pub fn peak(tensor: &Tensor) -> Result<f32> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    // As integers, magnitudes keep their order, and NaN is above infinity.
    let peak_of = |values: &[f32]| {
        Arch::new().dispatch(
            #[inline(always)]
            || values.iter().fold(0, |peak, value| value.abs().to_bits().max(peak)),
        )
    };
    Ok(f32::from_bits(values(&storage, layout)?.par_chunks(8 * TASK).map(peak_of).max().unwrap_or(0)))
}

fn values<'a>(storage: &'a Storage, layout: &Layout) -> Result<&'a [f32]> {
    match (storage, layout.contiguous_offsets()) {
        (Storage::Cpu(CpuStorage::F32(values)), Some((start, end))) => Ok(&values[start..end]),
        _ => bail!("an operand is not contiguous float32 on the CPU"),
    }
}

/// The first `in_place` operands are read from `targets`, since the caller holds their locks.
fn run<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    tensors: [&Tensor; I],
    in_place: usize,
    targets: [&mut [f32]; S],
) -> Result<[f64; O]> {
    let count = tensors[0].elem_count();
    let flat = tensors.iter().all(|tensor| tensor.elem_count() == count);
    let width = if flat { FLAT_ROW } else { tensors[0].dim(D::Minus1)? };
    let dense = tensors[in_place..].iter().map(|tensor| tensor.contiguous()).collect::<Result<Vec<_>>>()?;
    let locks: Vec<_> = dense.iter().map(Tensor::storage_and_layout).collect();
    let mut operands = [Operand::default(); I];
    for (operand, (storage, layout)) in operands[in_place..].iter_mut().zip(&locks) {
        *operand = Operand { values: values(storage, layout)?, one_a_row: !flat && layout.dims().last() == Some(&1) };
    }

    let span = TASK.next_multiple_of(width);
    let mut chunks = targets.map(|target| target.chunks_mut(span));
    let tasks: Vec<_> =
        (0..count).step_by(span).map(|start| (start, from_fn(|at| chunks[at].next().unwrap_or_default()))).collect();
    let run_task = |(start, mut targets): (usize, [&mut [f32]; S])| {
        let mut sums = [0.0; O];
        for first in (start..count.min(start + span)).step_by(width) {
            let length = width.min(count - first);
            let sources = operands.map(|Operand { values, one_a_row }| match values.len() {
                0 => values,
                rows if one_a_row => &values[first / width % rows..][..1],
                all => &values[first % all..][..length],
            });
            let targets = targets.each_mut().map(|target| &mut target[first - start..][..length]);
            Arch::new().dispatch(
                #[inline(always)]
                || run_row(formula, sources, targets, length, &mut sums),
            );
        }
        sums
    };
    // Summed in order, so that the result does not depend on the threads.
    let sums: Vec<_> = tasks.into_par_iter().map(run_task).collect();
    Ok(from_fn(|at| sums.iter().map(|sums| sums[at]).sum()))
}

/// A source is a whole row, one value for the row, or empty when the operand is the target in its place.
#[inline(always)]
fn run_row<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    sources: [&[f32]; I],
    mut targets: [&mut [f32]; S],
    length: usize,
    sums: &mut [f64; O],
) {
    let mut partial = [Lanes([0.0; LANES]); O];
    let whole = length - length % LANES;
    for start in (0..whole).step_by(LANES) {
        let results = run_lanes(formula, &sources, &mut targets, start, LANES);
        for at in S..O {
            partial[at] = partial[at] + results[at];
        }
    }
    if whole < length {
        let results = run_lanes(formula, &sources, &mut targets, whole, length - whole);
        for at in S..O {
            sums[at] += f64::from(results[at].0[..length - whole].iter().sum::<f32>());
        }
    }
    for at in S..O {
        sums[at] += f64::from(partial[at].0.iter().sum::<f32>());
    }
}

#[inline(always)]
fn run_lanes<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    sources: &[&[f32]; I],
    targets: &mut [&mut [f32]; S],
    start: usize,
    used: usize,
) -> [Lanes; O] {
    let mut operands = [Lanes([0.0; LANES]); I];
    for at in 0..I {
        match sources[at] {
            [] if at < S => operands[at].0[..used].copy_from_slice(&targets[at][start..][..used]),
            [value] => operands[at].0 = [*value; LANES],
            row => operands[at].0[..used].copy_from_slice(&row[start..][..used]),
        }
    }
    let results = formula.apply(operands);
    for at in 0..S {
        targets[at][start..][..used].copy_from_slice(&results[at].0[..used]);
    }
    results
}

type Borrower<'a> = &'a mut dyn FnMut(Vec<&mut [f32]>) -> Result<()>;

/// candle lends one tensor's storage at a time, so several are borrowed by nesting its in-place operation.
fn borrow_all(tensors: &[&Tensor], held: Vec<&mut [f32]>, then: Borrower) -> Result<()> {
    match tensors {
        [] => then(held),
        [next, rest @ ..] => next.inplace_op1(&Borrow { rest, state: RefCell::new((held, then)) }),
    }
}

struct Borrow<'a, 'b, 'c> {
    rest: &'a [&'a Tensor],
    state: RefCell<(Vec<&'b mut [f32]>, Borrower<'c>)>,
}

impl InplaceOp1 for Borrow<'_, '_, '_> {
    fn name(&self) -> &'static str {
        "update"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let (CpuStorage::F32(values), Some((start, end))) = (storage, layout.contiguous_offsets()) else {
            bail!("a target is not contiguous float32")
        };
        let (held, then) = &mut *self.state.borrow_mut();
        let mut held: Vec<&mut [f32]> = std::mem::take(held);
        held.push(&mut values[start..end]);
        borrow_all(self.rest, held, *then)
    }
}
