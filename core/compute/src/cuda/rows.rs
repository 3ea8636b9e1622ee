//! The host's side of `add_rows` in `sums.cu`.

use super::Cuda;
use super::arguments::{RowsArguments, Takes};
use super::map::warps_for;
use super::memory::address;
use crate::{Result, Tensor};

pub type RowsKernel = Takes<RowsArguments>;

impl Cuda {
    pub(super) fn launch_rows(&self, source: &Tensor, starts: &[usize], listed: &[usize], to: &Tensor) -> Result<()> {
        let indices: Vec<_> = starts.iter().chain(listed).map(|&index| index as u64).collect();
        let memory = self.memory(size_of_val(&*indices))?;
        let fill = |first: usize, out: &mut [u64]| {
            out.copy_from_slice(&indices[first..][..out.len()]);
            Ok(())
        };
        self.uploads.borrow_mut().send(indices.len(), fill, &|at, len, from| Ok(memory.copy_from(at, from, len)?))?;
        let [rows, width] = to.sizes();
        let arguments = RowsArguments {
            source: address(source),
            result: address(to),
            rows: rows as u64,
            width: width as u64,
            starts: memory.address,
            listed: memory.address + (starts.len() * size_of::<u64>()) as u64,
            source_precision: source.precision() as u32,
            result_precision: to.precision() as u32,
        };
        self.launch(&self.rows, warps_for(rows), arguments)
    }
}
