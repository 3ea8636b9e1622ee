//! Compares the scan's kernel with the CPU before it is trusted with a file.

use ckpt_audit_compute::cuda::DriverError;
use ckpt_audit_sdk::Dtype;

use super::batch::{Batches, Room};
use super::kernel::TallyKernel;
use crate::portable;
use crate::tally::Tally;

const DTYPES: [Dtype; 5] = [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64, Dtype::F8E4M3Fn];
/// Enough for the unrolled loop, the plain one and a tail.
const COUNT: usize = 2571;

/// Says how the kernel differs, if it does.
pub(super) fn difference(kernel: &TallyKernel, batches: &mut Batches) -> Result<Option<String>, DriverError> {
    // Any bytes hold NaN and extremes, which take the exact pass. These other ones are moderate in every dtype.
    let patterns: [fn(usize) -> u8; 2] = [|at| (at * 167 + at / 251) as u8, |at| [0x3e, 0xbf, 0x40][at * at / 7 % 3]];
    let cases: Vec<_> = DTYPES.into_iter().flat_map(|dtype| patterns.map(|pattern| (dtype, pattern))).collect();
    let (mut found, mut wanted) = (vec![Tally::default(); cases.len()], Vec::new());
    for (case, &(dtype, pattern)) in cases.iter().enumerate() {
        let (size, len) = (dtype.size(), COUNT * dtype.size());
        let Room { offset, bytes, tiles } = batches.room((size + len, 1), kernel, &mut found)?;
        bytes.iter_mut().enumerate().for_each(|(at, byte)| *byte = pattern(at));
        tiles.add(offset + size, len, dtype, case);
        wanted.push(portable::tally(dtype, &bytes[size..]).finish(1));
    }
    batches.finish(kernel, &mut found)?;
    let differs = |(found, wanted): (&Tally, &ckpt_audit_sdk::Stats)| {
        let found = found.finish(1);
        let exact = [&found, wanted].map(|it| ([it.finite, it.nan, it.pos_inf, it.neg_inf, it.zeros], it.min, it.max));
        let is_near = |found: f64, other: f64| (found - other).abs() <= 1e-5 * wanted.rms;
        exact[0] != exact[1] || !is_near(found.mean, wanted.mean) || !is_near(found.rms, wanted.rms)
    };
    let case = found.iter().zip(&wanted).position(differs);
    Ok(case.map(|case| format!("tally_tiles on {COUNT} values of {} differs from the CPU", cases[case].0)))
}
