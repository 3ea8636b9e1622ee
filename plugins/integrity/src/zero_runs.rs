//! Runs of zeros inside a tensor that no model would have. Padding and pruning clear whole rows, or the same columns
//! of every row. Bytes that were never written begin and end anywhere.

use std::ops::Range;

use ckpt_audit_sdk::{Result, Run, Tensor};

/// Bounds the cost of a large tensor, and with it the smallest hole that is found there.
const MOST_PROBES: u64 = 1 << 14;
const PROBE: u64 = 8;
/// A run of this many elements is long in a row of any length.
const LONG: u64 = 1024;
const SHORTEST_HOLE: u64 = 32;
/// How many holes may share a tensor's zeros, and one of them still be found.
const MOST_HOLES: u64 = 16;

pub struct Elements<'a> {
    run: &'a Run<'a>,
    tensor: &'a Tensor,
    /// The length of the shortest slice that could be cleared on purpose. All of it, in a vector.
    pub row: u64,
}

impl<'a> Elements<'a> {
    pub fn new(run: &'a Run<'a>, tensor: &'a Tensor) -> Self {
        let mut row = 1;
        for size in tensor.shape.iter().skip(1).rev() {
            row *= if row < PROBE { *size } else { 1 };
        }
        Self { run, tensor, row: if row > 1 { row } else { tensor.numel() } }
    }

    /// For each element, whether all of its bytes are zero.
    fn blank(&self, range: Range<u64>) -> Result<Vec<bool>> {
        let mut blank = Vec::new();
        self.run.stored_chunks(self.tensor, range, |_, bytes| {
            blank.extend(bytes.chunks(self.tensor.dtype.size()).map(|element| element.iter().all(|byte| *byte == 0)));
        })?;
        Ok(blank)
    }

    /// Where the zeros that lead up to `end` begin.
    pub fn start_of_zeros(&self, mut end: u64) -> Result<u64> {
        let mut step = SHORTEST_HOLE;
        while end > 0 {
            let start = end.saturating_sub(step);
            if let Some(last) = self.blank(start..end)?.iter().rposition(|is_blank| !is_blank) {
                return Ok(start + last as u64 + 1);
            }
            (end, step) = (start, (step * 4).min(1 << 18));
        }
        Ok(0)
    }

    fn end_of_zeros(&self, mut start: u64) -> Result<u64> {
        let mut step = SHORTEST_HOLE;
        while start < self.tensor.numel() {
            let end = (start + step).min(self.tensor.numel());
            if let Some(first) = self.blank(start..end)?.iter().position(|is_blank| !is_blank) {
                return Ok(start + first as u64);
            }
            (start, step) = (end, (step * 4).min(1 << 18));
        }
        Ok(start)
    }

    /// Whether a run of zeros begins or ends within a row, at columns that are filled in the rows beside it.
    pub fn is_ragged(&self, zeros: &Range<u64>) -> Result<bool> {
        let (row, all) = (self.row, self.tensor.numel());
        let (first, last) = (zeros.start.next_multiple_of(row), zeros.end / row * row);
        let overhang = (first.min(zeros.end) - zeros.start).max(zeros.end - last.max(zeros.start));
        // Up to a row of what lies on each side, which lines up with the columns in question.
        let reach = row.min(1 << 16);
        let before = self.blank(zeros.start.saturating_sub(reach)..zeros.start)?;
        let after = self.blank(zeros.end..(zeros.end + reach).min(all))?;
        let (beside, blank) = (before.len() + after.len(), before.iter().chain(&after).filter(|it| **it).count());
        Ok(overhang >= if blank == 0 { 2 } else { PROBE } && (blank as u64) < overhang && blank * 10 < beside)
    }

    /// The first ragged run that is long enough to be a hole.
    pub fn hole(&self, zeros: u64) -> Result<Option<Range<u64>>> {
        let all = self.tensor.numel();
        let shortest = self.row.clamp(SHORTEST_HOLE, LONG).max(all / MOST_PROBES);
        if zeros < shortest || self.tensor.stats.is_some_and(|stats| stats.has_no_blank_run) {
            return Ok(None);
        }
        // Probes are closer than a hole is long, and at least some hundreds where zeros are common.
        let stride = (zeros / MOST_HOLES).min(all / 256).max(shortest) - PROBE;
        let mut at = 0;
        while at + PROBE <= all {
            if self.blank(at..at + PROBE)?.iter().all(|is_blank| *is_blank) {
                let run = self.start_of_zeros(at)?..self.end_of_zeros(at)?;
                at = run.end;
                if run.end - run.start >= shortest && self.is_ragged(&run)? {
                    return Ok(Some(run));
                }
            }
            at += stride;
        }
        Ok(None)
    }
}
