//! Whether the loss on rows that were trained on has ended far above where it began.

use crate::batch::Batch;
use crate::losses::{Loss, Part, Scores};
use crate::{Divergence, Number};

/// It must have risen by this share of itself, and by this much. A loss near 0 doubles by chance.
const LEAST_SHARE: f64 = 0.5;
const LEAST_RISE: f64 = 0.5;
/// Over the root of its count of labels, it must also exceed this. A classifier that leans to the class of its last few
/// rows is far off on any other few.
const SWING: f64 = 6.0;

/// Where the loss stands on some rows.
#[derive(Clone, Copy, Default)]
pub struct Level {
    pub loss: f64,
    /// How many terms it is the mean of.
    labels: usize,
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
    pub fn of(loss: f64, labels: usize) -> Self {
        Self { loss, labels, ..Self::default() }
    }

    pub fn add(&mut self, loss: Loss, batch: &Batch, part: &Part, scores: &Scores) {
        self.loss += part.loss;
        self.labels += if loss.is_preference() { batch.rows.len() } else { batch.tokens.supervised() };
        for line in (0..batch.desirable.len()).filter(|&line| loss.is_preference() && batch.desirable[line]) {
            self.preferred = (self.preferred.0 - scores.sums[line], self.preferred.1 + batch.tokens.counts[line]);
        }
    }

    /// One that it lacks is NaN.
    fn measures(self) -> [(&'static str, f64); 2] {
        [("loss", self.loss), ("preferred answers' cross-entropy", self.preferred.0 / self.preferred.1 as f64)]
    }
}

impl Trend {
    /// Whether a level is far above the first on one of the measures.
    fn is_far(&self, at: usize, level: &Level) -> bool {
        let (before, terms) = (self.first.measures()[at].1, [self.first.labels, self.first.preferred.1][at]);
        level.measures()[at].1 - before
            > (LEAST_SHARE * before.abs()).max(LEAST_RISE).max(SWING / (terms as f64).sqrt())
    }

    /// The measures on which one of the latest levels is far above the first.
    fn suspects(&self) -> impl Iterator<Item = usize> {
        (0..2).filter(|&at| self.latest.iter().any(|level| self.is_far(at, level)))
    }

    /// Whether the first rows are worth running again: to see if it diverged or, for a fix, if it rose at all.
    pub fn is_suspect(&self, is_fix: bool) -> bool {
        self.suspects().next().is_some() || is_fix && self.latest.iter().any(|level| level.loss > self.first.loss)
    }

    pub fn divergence(&self) -> Option<Divergence> {
        let at = self.suspects().find(|&at| self.again.is_some_and(|again| self.is_far(at, &again)))?;
        let (first, again) = (self.first.measures(), self.again?.measures());
        Some(Divergence { measure: first[at].0, before: Number(first[at].1), after: Number(again[at].1) })
    }

    pub fn has_risen(&self) -> bool {
        self.again.is_some_and(|again| again.loss > self.first.loss)
    }
}
