//! The low-rank part that PiSSA and OLoRA take out of a base weight. peft works it out again each time that it loads
//! such an adapter, and so must a replay.

use std::cell::RefCell;
use std::collections::HashMap;

use ckpt_audit_compute::formulas::Scale;
use ckpt_audit_compute::{Device, Formula, Precision, Tensor};
use nalgebra::DMatrix;

use crate::parameters::noise;
use crate::{Result, Stored};

/// Vectors beyond the rank, which speed the search up.
const SPARE: usize = 8;
/// The blocks of one Krylov basis, and how many bases are tried at most.
const DEPTH: usize = 8;
const ROUNDS: usize = 40;
/// The error of an eigenvector, relative to the greatest eigenvalue, that float32 can reach.
const TOLERANCE: f32 = 2e-6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subspace {
    /// PiSSA's: that of the greatest singular values.
    Principal,
    /// OLoRA's: that of the first inputs' weights, which are rows of a weight that is stored `[in, out]`.
    FirstInputs { are_rows: bool },
}

/// `share` times the projection of a weight on a subspace.
#[derive(Clone, Copy, Debug)]
pub struct Removal {
    pub subspace: Subspace,
    pub rank: usize,
    pub share: f32,
}

/// A stored tensor with its first element, and the subspace with its rank.
type Key = (usize, u64, Subspace, usize);

/// The projections that have been worked out, which every run shares.
#[derive(Default)]
pub struct Removals(RefCell<HashMap<Key, [Tensor; 2]>>);

impl Removals {
    /// Two matrices whose product is the removed part of a weight with rows of `width`.
    pub fn factors(
        &self,
        stored: &Stored,
        Removal { subspace, rank, share }: Removal,
        width: usize,
        values: impl FnOnce() -> Result<Vec<f32>>,
        device: &Device,
    ) -> Result<[Tensor; 2]> {
        let key = (stored.id, stored.first, subspace, rank);
        if !self.0.borrow().contains_key(&key) {
            let [left, right] = projection(values()?, width, subspace, rank);
            // nalgebra's matrices are column-major.
            let upload =
                |it: DMatrix<f32>| device.tensor(it.transpose().as_slice(), &[it.nrows(), it.ncols()], Precision::F32);
            self.0.borrow_mut().insert(key, [upload(left)?, upload(right)?]);
        }
        let [left, right] = self.0.borrow()[&key].clone();
        Ok([left, Scale { by: share }.of([&right]).exact()?])
    }
}

fn projection(values: Vec<f32>, width: usize, subspace: Subspace, rank: usize) -> [DMatrix<f32>; 2] {
    let transposed = DMatrix::from_vec(width, values.len() / width, values);
    let is_of_rows = match subspace {
        Subspace::Principal => transposed.nrows() < transposed.ncols(),
        Subspace::FirstInputs { are_rows } => are_rows,
    };
    let matrix = if is_of_rows { transposed } else { transposed.transpose() };
    let rank = rank.min(matrix.nrows()).min(matrix.ncols());
    let basis = match subspace {
        Subspace::Principal => principal(&matrix, rank),
        Subspace::FirstInputs { .. } => orthonormal(matrix.columns(0, rank).into()),
    };
    let along = basis.transpose() * &matrix;
    if is_of_rows { [along.transpose(), basis.transpose()] } else { [basis, along] }
}

fn orthonormal(columns: DMatrix<f32>) -> DMatrix<f32> {
    columns.qr().q()
}

/// The first left singular vectors, by block Krylov iteration. A whole decomposition of a 7B model would take hours.
fn principal(matrix: &DMatrix<f32>, rank: usize) -> DMatrix<f32> {
    let (size, block) = (matrix.nrows(), rank + SPARE);
    if matrix.iter().any(|value| !value.is_finite()) {
        // What is not finite stays so, and the pass names it.
        return DMatrix::zeros(size, rank);
    } else if size < (DEPTH + 1) * block {
        return best_within(&DMatrix::identity(size, size), matrix, rank);
    }
    let mut best = orthonormal(DMatrix::from_fn(size, block, |row, column| noise(column, row)));
    for _ in 0..ROUNDS {
        let (mut basis, mut along) =
            (DMatrix::zeros(size, DEPTH * block), DMatrix::zeros(DEPTH * block, matrix.ncols()));
        let mut next = best.clone();
        for first in (0..DEPTH * block).step_by(block) {
            let own = next.transpose() * matrix;
            basis.columns_mut(first, block).copy_from(&next);
            along.rows_mut(first, block).copy_from(&own);
            next = matrix * own.transpose();
            let error = |at: usize| (next.column(at) - &best * (best.transpose() * next.column(at))).norm();
            if first == 0 && (0..rank).all(|at| error(at) <= TOLERANCE * next.column(0).norm()) {
                return best.columns(0, rank).into();
            }
            // Done all together, this gives new directions even where the matrix has no more.
            let mut all = basis.columns(0, first + block).into_owned().resize_horizontally(first + 2 * block, 0.0);
            all.columns_mut(first + block, block).copy_from(&next);
            next = orthonormal(all).columns(first + block, block).into();
        }
        best = best_within(&basis, &along, block);
    }
    best.columns(0, rank).into()
}

/// The `count` directions in the span of `basis` along which a matrix is largest, given the matrix in that basis.
fn best_within(basis: &DMatrix<f32>, along: &DMatrix<f32>, count: usize) -> DMatrix<f32> {
    let along = along.clone().cast::<f64>();
    let eigen = (&along * along.transpose()).symmetric_eigen();
    let mut order: Vec<_> = (0..eigen.eigenvalues.len()).collect();
    order.sort_by(|&one, &other| eigen.eigenvalues[other].total_cmp(&eigen.eigenvalues[one]));
    basis * eigen.eigenvectors.select_columns(&order[..count]).cast::<f32>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iteration_finds_what_a_whole_decomposition_does() {
        // Noise is the hardest case, since its singular values lie close together. Zeros leave nothing to iterate on.
        for (rows, width, filled) in [(150, 200, 150), (210, 140, 210), (150, 200, 5)] {
            let matrix =
                DMatrix::from_fn(rows, width, |row, column| if row < filled { noise(row + 99, column) } else { 0.0 });
            let [left, right] = projection(matrix.transpose().as_slice().to_vec(), width, Subspace::Principal, 4);
            let mut whole = matrix.cast::<f64>().svd(true, true);
            whole.singular_values.iter_mut().skip(4).for_each(|value| *value = 0.0);
            let wanted = whole.recompose().unwrap().cast::<f32>();
            let error = (left * right - &wanted).norm() / wanted.norm();
            assert!(error < 1e-3, "{rows} by {width}: {error}");
        }
    }
}
