//! Rows whose turn depends on all the others: packed ones, and those of a run's own order. The file is read twice, so
//! that only the rows in use are held.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use ckpt_audit_data::{Dataset, OwnedRow, Tokens};
use ckpt_audit_replay::Row;
use ckpt_audit_sdk::{Fate, Side};

use super::packing::{Packing, Piece};
use super::{Rows, Wanted, owned};
use crate::Progress;

impl Wanted<'_> {
    pub(super) fn read_listed(
        &self,
        data: &Dataset,
        progress: &dyn Progress,
        packing: Option<Packing>,
    ) -> Result<Rows, String> {
        let (mut listed, mut total, mut last, mut misfit) = (Vec::new(), 0, 0, None);
        visit(data, progress, |row| {
            (total, last) = (total + 1, row.number);
            let length = match &row.sequences[..] {
                [only] if only.side == Side::Single && only.ids.len() == only.labels.len() => Some(only.ids.len()),
                _ => None,
            };
            if self.is_chosen(row.number) && (packing.is_some() || self.reaches_trainer(&row)) {
                misfit = misfit.or(length.is_none().then_some(row.number));
                listed.push(Piece { row: row.number, tokens: 0..length.unwrap_or(0) });
            }
        })?;
        self.require_chosen(data, last, listed.iter().map(|piece| piece.row))?;
        if let Some(row) = misfit.filter(|_| packing.is_some()) {
            let path = data.info().path;
            return Err(format!(
                "{path}: row {row} is not one text with its labels, so it cannot be packed; use --set packing=none"
            ));
        }
        let lines = packing.map(|packing| packing.lines(&listed));
        let count = lines.as_ref().map_or(listed.len(), Vec::len);
        let (turns, in_order) = match self.sampler.map(|sampler| sampler.upcoming(count, self.enough)) {
            Some(Ok(turns)) => (turns, Some(Ok(()))),
            Some(Err(why)) if packing.is_none() => {
                return Ok(Rows { in_order: Some(Err(why)), ..self.read_once(data, progress)? });
            }
            unknown => ((0..count.min(self.enough)).map(|at| (at, 0)).collect(), unknown.map(|it| it.map(drop))),
        };

        let line = |at: usize| lines.as_ref().map_or_else(|| &listed[at..=at], |lines| &lines[at]);
        let needed: HashSet<_> = turns.iter().flat_map(|&(at, _)| line(at)).map(|piece| piece.row).collect();
        let mut read = HashMap::new();
        visit(data, progress, |row| read.extend(needed.contains(&row.number).then(|| (row.number, owned(row)))))?;
        let assemble = |&(at, epoch): &(usize, u64)| match packing {
            Some(packing) => Row { epoch, ..packing.assemble(line(at), |row| &read[&row].sequences[0]) },
            None => Row { epoch, ..read[&listed[at].row].clone() },
        };
        Ok(Rows { kept: turns.iter().map(assemble).collect(), total, in_order })
    }

    /// Whether the trainer keeps the row among those that it shuffles.
    fn reaches_trainer(&self, row: &OwnedRow) -> bool {
        let sequences: Vec<_> = row.sequences.iter().map(Tokens::as_sequence).collect();
        !matches!(self.cuttings[0].fate(&sequences), Fate::Dropped) && (!self.drops_empty || self.kind_of(row).1[0])
    }
}

pub(super) fn visit(data: &Dataset, progress: &dyn Progress, mut each: impl FnMut(OwnedRow)) -> Result<(), String> {
    progress.start(&format!("reading {}", data.info().path), data.size());
    let read = data.owned_rows(&|bytes| progress.advance(bytes), &mut |row| {
        each(row);
        ControlFlow::Continue(())
    });
    read.map_err(|error| error.to_string())
}
