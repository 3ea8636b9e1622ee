//! Where kernels write their figures, so that one copy brings back those of a whole pass.

use std::sync::Arc;

use super::{DriverError, Staging, Stream};
use crate::Figures;
use crate::later::{Answer, MOST_TOTALS};

/// The size of `Figures` in `values.cuh`.
const ENTRY: usize = 24 + 8 * MOST_TOTALS;
/// More than a pass of a 70B model asks for. A full ledger costs one more wait.
const ENTRIES: usize = 1 << 14;

pub struct Ledger {
    /// The device's side is 0 wherever no entry is open.
    staging: Staging,
    open: Vec<Answer>,
}

impl Ledger {
    pub fn new(stream: &Arc<Stream>) -> Result<Self, DriverError> {
        let mut staging = Staging::new(stream.clone(), ENTRY * ENTRIES)?;
        staging.upload(ENTRY * ENTRIES)?;
        Ok(Self { staging, open: Vec::new() })
    }

    /// A new entry and its address. Whatever writes to it is queued before the next is asked for.
    pub fn entry(&mut self) -> Result<(Answer, u64), DriverError> {
        if self.open.len() == ENTRIES {
            self.settle()?;
        }
        let (answer, address) = (Answer::default(), self.staging.address() + (self.open.len() * ENTRY) as u64);
        self.open.push(answer.clone());
        Ok((answer, address))
    }

    /// Waits for the stream, if anything was asked of it.
    pub fn settle(&mut self) -> Result<(), DriverError> {
        let used = self.open.len() * ENTRY;
        if used == 0 {
            return Ok(());
        }
        self.staging.download(0..used)?;
        let written = &mut self.staging.host()?[..used];
        for (answer, entry) in self.open.drain(..).zip(written.as_chunks::<ENTRY>().0) {
            let word = |at: usize| u64::from_le_bytes(entry.as_chunks().0[at]);
            let totals = std::array::from_fn(|at| f64::from_bits(word(3 + at)));
            _ = answer.set(Figures { lost: word(0), non_zero: word(1), peak: f32::from_bits(word(2) as u32), totals });
        }
        written.fill(0);
        self.staging.upload(used)
    }
}
