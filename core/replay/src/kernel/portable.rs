//! Runs a formula as candle operations, all of which exist on every device. Nothing here waits for the device.

use std::array::from_fn;

use candle_core::{D, Result, Tensor, bail};

use super::trace::Trace;
use super::{Formula, Later, Peak};

/// Elements a piece. It bounds the memory for intermediate results, and keeps candle's 32-bit indices in range.
const PIECE: usize = if cfg!(test) { 100 } else { 1 << 22 };
/// The longest row given to operands that all have one shape. On a GPU, one block of threads reduces a row.
const FLAT_ROW: usize = if cfg!(test) { 8 } else { 1 << 12 };

pub fn map<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    operands: [&Tensor; I],
) -> Result<([Tensor; S], Later<O>)> {
    let first = operands[0];
    let mut results: [Tensor; S] = from_fn(|_| first.clone());
    let sums = run::<I, O, S>(formula, operands, &mut |at, start, piece| {
        if piece.elem_count() == first.elem_count() {
            results[at] = piece.reshape(first.shape())?;
            return Ok(());
        } else if start == 0 {
            results[at] = first.zeros_like()?;
        }
        write(&results[at], start, &piece)
    })?;
    Ok((results, sums))
}

pub fn update<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    operands: [&Tensor; I],
) -> Result<Later<O>> {
    run::<I, O, S>(formula, operands, &mut |at, start, piece| write(operands[at], start, &piece))
}

pub fn peak(tensor: &Tensor) -> Result<Peak> {
    let mut peak = Later::from([0.0; 2]);
    if tensor.elem_count() == 0 {
        return Ok(Peak(peak));
    }
    let (mut greatest, mut totals) = (Vec::new(), Vec::new());
    let matrix = tensor.reshape(((), flat_row(tensor)))?;
    for (start, count) in pieces(matrix.dims2()?) {
        let sizes = matrix.narrow(0, start, count)?.abs()?;
        greatest.push(sizes.max(1)?);
        // candle's maximum drops NaN. A sum keeps it, and with no negative term makes none of its own.
        totals.push(sizes.sum(1)?);
    }
    peak.add_sum(0, &Tensor::cat(&greatest, 0)?.max_keepdim(0)?)?;
    peak.add_sum(1, &Tensor::cat(&totals, 0)?)?;
    Ok(Peak(peak))
}

/// Gives `keep` each piece of the first `S` results, with its first row, and sums the other results.
fn run<const I: usize, const O: usize, const S: usize>(
    formula: &impl Formula<I, O>,
    operands: [&Tensor; I],
    keep: &mut dyn FnMut(usize, usize, Tensor) -> Result<()>,
) -> Result<Later<O>> {
    let (count, mut sums) = (operands[0].elem_count(), Later::from([0.0; O]));
    // A GPU refuses a launch of no threads.
    if count == 0 {
        return Ok(sums);
    }
    let is_flat = operands.iter().all(|operand| operand.elem_count() == count);
    let width_of = |operand: &Tensor| if is_flat { Ok(flat_row(operand)) } else { operand.dim(D::Minus1) };
    let matrices = operands.iter().map(|operand| operand.reshape(((), width_of(operand)?)));
    let matrices = matrices.collect::<Result<Vec<_>>>()?;
    let (rows, width) = matrices[0].dims2()?;
    let trace = Trace::of(formula);
    for (start, count) in pieces((rows, width)) {
        let parts = matrices.iter().map(|matrix| rows_of(matrix, start, count)?.broadcast_as((count, width)));
        for (at, result) in trace.run(&parts.collect::<Result<Vec<_>>>()?)?.into_iter().enumerate() {
            if at < S { keep(at, start, result) } else { sums.add_sum(at, &result.sum(1)?) }?;
        }
    }
    Ok(sums)
}

fn flat_row(tensor: &Tensor) -> usize {
    1 << (tensor.elem_count() | FLAT_ROW).trailing_zeros()
}

/// The first row of each piece, and how many it has.
fn pieces((rows, width): (usize, usize)) -> impl Iterator<Item = (usize, usize)> {
    let step = PIECE.div_ceil(width);
    (0..rows).step_by(step).map(move |start| (start, step.min(rows - start)))
}

/// `count` rows from `start`, going round when the matrix has fewer.
fn rows_of(matrix: &Tensor, start: usize, count: usize) -> Result<Tensor> {
    let (rows, width) = matrix.dims2()?;
    let start = start % rows;
    match (start + count).div_ceil(rows) {
        _ if rows == 1 => Ok(matrix.clone()),
        1 => matrix.narrow(0, start, count),
        2 => Tensor::cat(&[matrix.narrow(0, start, rows - start)?, matrix.narrow(0, 0, start + count - rows)?], 0),
        rounds => matrix.broadcast_left(rounds)?.reshape(((), width))?.narrow(0, start, count),
    }
}

fn write(target: &Tensor, start: usize, piece: &Tensor) -> Result<()> {
    // Reshaping anything else would make a copy, and the write would be lost with it.
    if !target.is_contiguous() {
        bail!("a target is not contiguous")
    }
    target.reshape(((), piece.dim(1)?))?.slice_set(piece, 0, start)
}
