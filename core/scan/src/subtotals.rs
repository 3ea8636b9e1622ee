//! A footprint's tallies, merged pairwise by their pieces' numbers. Float sums depend on their order, and this one is
//! the same however the pieces were shared out, with few to keep.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::tally::Tally;

/// Each is of a run of pieces whose length is a power of two, and divides its start.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Subtotals(Vec<(Range<u64>, Tally)>);

impl Subtotals {
    pub fn push(&mut self, mut pieces: Range<u64>, mut tally: Tally) {
        let len = |run: &Range<u64>| run.end.wrapping_sub(run.start);
        while let Some((before, mut earlier)) = self.0.pop_if(|(before, _)| {
            before.end == pieces.start && len(before) == len(&pieces) && before.start & len(before) == 0
        }) {
            earlier.merge(&tally);
            (pieces.start, tally) = (before.start, earlier);
        }
        self.0.reserve_exact(1);
        self.0.push((pieces, tally));
    }

    pub fn append(&mut self, later: Self) {
        later.0.into_iter().for_each(|(pieces, tally)| self.push(pieces, tally));
    }

    /// `None` unless it has each of these pieces once.
    pub fn total(&self, pieces: Range<u64>) -> Option<Tally> {
        let (mut total, mut next) = (Tally::default(), pieces.start);
        for (run, tally) in &self.0 {
            next = (run.start == next).then_some(run.end)?;
            total.merge(tally);
        }
        (next == pieces.end).then_some(total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(pieces: Range<u64>) -> Subtotals {
        let mut subtotals = Subtotals::default();
        for piece in pieces {
            let mut tally = Tally::default();
            tally.add((piece as f64).sin() * 1e3f64.powi(piece as i32 % 5), 1);
            subtotals.push(piece..piece + 1, tally);
        }
        subtotals
    }

    #[test]
    fn the_total_is_the_same_wherever_the_pieces_are_divided() {
        let whole = of(3..70).total(3..70).unwrap();
        for (first, second) in (3..=70).flat_map(|first| (first..=70).map(move |second| (first, second))) {
            let mut joined = of(3..first);
            joined.append(of(first..second));
            joined.append(of(second..70));
            assert_eq!(joined.total(3..70), Some(whole));
        }
    }

    #[test]
    fn few_are_kept_and_a_gap_gives_no_total() {
        assert!(of(1..100_000).0.len() <= 2 * 17);
        let mut gapped = of(0..3);
        gapped.append(of(4..8));
        assert_eq!(gapped.total(0..8), None);
    }
}
