//! Rows one at a time, with no update: which of them are enough for a fault, and how all of them rank.

use crate::trainer::Trainer;
use crate::watch::Watch;
use crate::{Number, Phase, Result, Row, RowFigures};

impl Trainer<'_> {
    /// Leaves the fault that a pass over the rows of `step` has just made with those that make one by themselves.
    pub(super) fn narrow(&mut self, step: usize) -> Result<()> {
        let Some(phase) = self.watch.fault.as_ref().map(|fault| fault.phase).filter(|_| self.is_baseline) else {
            return Ok(());
        };
        let mut rows: Vec<_> = self.batches.order.step(step).concat().into_iter().flat_map(Row::unpacked).collect();
        rows.sort_by_key(|row| row.number);
        rows.dedup_by(|one, other| one.numbers() == other.numbers() && one.packed.is_empty());
        let (mut kept, mut enough) = (std::mem::take(&mut self.watch), Vec::new());
        // A mean over nothing is a matter of the whole micro-batch.
        for (done, row) in rows.iter().enumerate().filter(|_| rows.len() > 1 && phase != Phase::Loss) {
            (self.report)("finding the rows", done, rows.len());
            enough.extend(self.fails_alone(row, phase)?.then_some(row));
        }
        if let Some(fault) = &mut kept.fault {
            fault.are_rows_to_blame =
                phase != Phase::Loss && (rows.len() == 1 || (1..rows.len()).contains(&enough.len()));
            if (1..rows.len()).contains(&enough.len()) {
                fault.rows = enough.iter().flat_map(|row| row.numbers()).copied().collect();
                fault.rows.dedup();
            }
        }
        self.watch = kept;
        Ok(())
    }

    fn fails_alone(&mut self, row: &Row, phase: Phase) -> Result<bool> {
        let (alone, task) = ([self.batches.of_rows(&[row])?], "finding the rows");
        self.watch = Watch::default();
        let (part, pass) = self.loss(&alone[0], &alone, phase == Phase::Backward, task)?;
        if phase == Phase::Backward && self.watch.fault.is_none() && part.steepest() > 0.0 {
            // Its tokens weigh as much as they did among the others.
            let scaled = part.steepened(self.scaler.scale * self.steepest / part.steepest());
            let mut gradients = vec![None; self.network.parameters.list.len()];
            self.network.backward((pass, &scaled), &mut gradients, true, &mut self.watch, &|_, _| {})?;
        }
        Ok(self.watch.fault.as_ref().is_some_and(|fault| fault.phase == phase))
    }

    /// Runs a row forward and backward as if it were a whole step.
    pub fn look_at(&mut self, row: &Row) -> Result<RowFigures> {
        let alone = [self.batches.of_rows(&[row])?];
        let (has_labels, tokens) = (alone[0].tokens.supervised() > 0, &alone[0].tokens);
        let attended = [Some(tokens), tokens.source.as_deref()].into_iter().flatten().flat_map(|it| &it.attended);
        let first_scale = self.scaler.scale;
        self.watch = Watch::default();
        let (level, gradients) = self.gradients(&alone, "")?;
        let norm = self.stepper.norm(&gradients, std::mem::replace(&mut self.scaler.scale, first_scale))?;
        let known = |figure| if has_labels { Number(figure) } else { Number::UNKNOWN };
        Ok(RowFigures {
            row: row.number,
            tokens: attended.filter(|is_attended| **is_attended).count(),
            loss: known(level.loss),
            grad_norm: known(norm),
            nearest_overflow: self.watch.closest_to_overflow().into_iter().find(|it| it.phase == Phase::Forward),
            first_non_finite: self.watch.fault.take().filter(|fault| has_labels || fault.phase != Phase::Loss),
        })
    }
}
