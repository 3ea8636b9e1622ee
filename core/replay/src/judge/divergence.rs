//! Whether the loss on rows that were trained on has ended far above where it began.

use crate::batch::Batch;
use crate::losses::{Loss, Part, Scores};
use crate::{Divergence, Number};

/// It must have risen by this share of itself, and by this much. A loss near 0 doubles by chance.
const LEAST_SHARE: f64 = 0.5;
const LEAST_RISE: f64 = 0.5;

/// Where the loss stands on some rows.
#[derive(Clone, Copy, Default)]
pub struct Level {
    pub loss: f64,
    /// The cross-entropy of the preferred answers, summed, and their tokens. A preference loss can fall while the model
    /// is ruined, so long as the other answers fare worse.
    preferred: (f64, usize),
}

/// The first step's loss, and what became of it.
pub struct Trend {
    pub first: Level,
    /// Those of the last step, unless it is the first, and of the pass after it. Their rows may be harder.
    pub latest: Vec<Level>,
    /// That of the first step's rows at the end, if it was measured.
    pub again: Option<Level>,
}

impl Level {
    pub fn of(loss: f64) -> Self {
        Self { loss, ..Self::default() }
    }

    pub fn add(&mut self, loss: Loss, batch: &Batch, part: &Part, scores: &Scores) {
        self.loss += part.loss;
        for line in (0..batch.desirable.len()).filter(|&line| loss.is_preference() && batch.desirable[line]) {
            self.preferred = (self.preferred.0 - scores.sums[line], self.preferred.1 + batch.tokens.counts[line]);
        }
    }

    /// One that it lacks is NaN.
    fn measures(self) -> [(&'static str, f64); 2] {
        [("loss", self.loss), ("preferred answers' cross-entropy", self.preferred.0 / self.preferred.1 as f64)]
    }
}

fn is_far_above(before: f64, after: f64) -> bool {
    after - before > (LEAST_SHARE * before.abs()).max(LEAST_RISE)
}

impl Trend {
    /// The measures on which one of the latest levels compares so with the first.
    fn suspects(&self, is_suspect: fn(f64, f64) -> bool) -> impl Iterator<Item = usize> {
        let has_moved = move |at: usize, level: &Level| is_suspect(self.first.measures()[at].1, level.measures()[at].1);
        (0..2).filter(move |&at| self.latest.iter().any(|level| has_moved(at, level)))
    }

    /// Whether the first rows are worth running again: to see if it diverged or, for a fix, if it rose at all.
    pub fn is_suspect(&self, is_fix: bool) -> bool {
        self.suspects(if is_fix { |before, after| after > before } else { is_far_above }).next().is_some()
    }

    pub fn divergence(&self) -> Option<Divergence> {
        let (first, again) = (self.first.measures(), self.again?.measures());
        let at = self.suspects(is_far_above).find(|&at| is_far_above(first[at].1, again[at].1))?;
        Some(Divergence { measure: first[at].0, before: Number(first[at].1), after: Number(again[at].1) })
    }

    pub fn has_risen(&self) -> bool {
        self.again.is_some_and(|again| again.loss > self.first.loss)
    }
}
