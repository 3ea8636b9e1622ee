//! Statistics of any dtype on any processor, in float64. The vector kernels are tested against this.

use ckpt_audit_formats::{byte_value, for_each_value};
use ckpt_audit_sdk::Dtype;

use crate::tally::Tally;

pub(crate) fn tally(dtype: Dtype, elements: &[u8]) -> Tally {
    if dtype.size() == 1 && elements.len() > 1024 {
        return tally_bytes(dtype, elements);
    }
    let plain = tally_in_units(dtype, elements, 1.0);
    match plain.max_abs() {
        0.0 | 1e-100..1e100 => plain,
        extreme => tally_in_units(dtype, elements, extreme),
    }
}

#[inline(always)]
fn tally_in_units(dtype: Dtype, elements: &[u8], unit: f64) -> Tally {
    let mut tally = Tally { unit, ..Tally::default() };
    for_each_value(dtype, elements, |value| tally.add(value, 1));
    tally
}

/// A byte has 256 values, so count them and decode each once.
fn tally_bytes(dtype: Dtype, elements: &[u8]) -> Tally {
    // With one table, a run of equal bytes would wait on one counter.
    let mut tables = [[0u64; 256]; 8];
    let (groups, rest) = elements.as_chunks::<8>();
    for group in groups {
        tables.iter_mut().zip(group).for_each(|(table, &byte)| table[usize::from(byte)] += 1);
    }
    rest.iter().for_each(|&byte| tables[0][usize::from(byte)] += 1);

    let mut tally = Tally::default();
    for byte in 0..=u8::MAX {
        match tables.iter().map(|table| table[usize::from(byte)]).sum() {
            0 => {}
            times => tally.add(byte_value(dtype, byte), times),
        }
    }
    tally
}
