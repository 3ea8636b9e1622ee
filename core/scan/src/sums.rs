//! What a scan of some of a file's bytes found. Those of successive shares add up to the whole file's.

use std::collections::BTreeMap;
use std::ops::Range;

use ckpt_audit_formats::{Checkpoint, Fault};
use ckpt_audit_sdk::{Observation, Observed, Stats};
use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

use crate::piece::Scanned;
use crate::plan::{Piece, Plan};
use crate::subtotals::Subtotals;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sums {
    /// By footprint.
    tallies: BTreeMap<usize, Subtotals>,
    /// By blob: the bytes that were read with no gap, and their CRC if the blob has one.
    checksums: BTreeMap<usize, (Range<u64>, u32)>,
    fault: Option<Observation>,
}

impl Sums {
    /// Values that were read from a file as it was rewritten describe neither its old nor its new contents.
    pub(crate) fn void(cause: Fault) -> Self {
        Self { fault: Some(cause.into()), ..Self::default() }
    }

    pub(crate) fn add(&mut self, piece: &Piece, result: Result<Scanned, Fault>) {
        match result {
            Ok(Scanned { checksum, parts }) => {
                self.add_checksum(piece.blob, piece.bytes.clone(), checksum.map_or(0, Hasher::finalize));
                for (&footprint, part) in piece.footprints.iter().zip(parts) {
                    self.tallies.entry(footprint).or_default().push(piece.number..piece.number + 1, part);
                }
            }
            Err(fault) => _ = self.fault.get_or_insert(fault.into()),
        }
    }

    fn add_checksum(&mut self, blob: usize, bytes: Range<u64>, crc: u32) {
        let (known, whole) = self.checksums.entry(blob).or_insert((bytes.clone(), crc));
        if known.end == bytes.start {
            let mut joined = Hasher::new_with_initial(*whole);
            joined.combine(&Hasher::new_with_initial_len(crc, bytes.end.wrapping_sub(bytes.start)));
            (known.end, *whole) = (bytes.end, joined.finalize());
        }
    }

    /// Adds those of the share that follows.
    pub fn append(&mut self, later: Self) {
        later.tallies.into_iter().for_each(|(footprint, it)| self.tallies.entry(footprint).or_default().append(it));
        later.checksums.into_iter().for_each(|(blob, (bytes, crc))| self.add_checksum(blob, bytes, crc));
        self.fault = self.fault.take().or(later.fault);
    }

    /// Why the file could not be read, if another try might go better.
    pub fn mishap(&self) -> Option<&str> {
        self.fault.as_ref().filter(|seen| seen.kind == Observed::Unreadable).map(|seen| seen.detail.as_str())
    }

    /// Gives the file's statistics in the order of its tensors, and adds to its observations what went wrong.
    pub fn finish(self, checkpoint: &mut Checkpoint) -> Vec<Option<Stats>> {
        let plan = Plan::new(checkpoint, 0..0);
        self.finish_with(&plan, checkpoint)
    }

    pub(crate) fn finish_with(self, plan: &Plan, checkpoint: &mut Checkpoint) -> Vec<Option<Stats>> {
        let checksum = |(index, blob): (usize, &ckpt_audit_formats::Blob)| match self.checksums.get(&index) {
            None if blob.len == 0 => Some(0),
            read => read.filter(|(bytes, _)| *bytes == (0..blob.len)).map(|(_, crc)| *crc),
        };
        let checksums: Vec<_> = checkpoint.blobs.iter().enumerate().map(checksum).collect();
        let stats_of = |index: usize| {
            let (footprint, none) = (&plan.footprints[index], Subtotals::default());
            let total = self.tallies.get(&index).unwrap_or(&none).total(Plan::pieces_of(footprint, checkpoint))?;
            Some(total.finish(footprint.repeats))
        };
        let stats: Vec<_> = plan.footprint_of_tensor.iter().map(|footprint| footprint.map(stats_of)).collect();
        let has_gap = checksums.contains(&None) || stats.contains(&Some(None));
        let gap =
            has_gap.then(|| Fault::Refused("its parts leave some of it unread; scan them again".to_owned()).into());
        checkpoint.observations.extend(self.fault.or(gap));
        observe_checksums(checkpoint, checksums);
        stats.into_iter().map(Option::flatten).collect()
    }
}

fn observe_checksums(checkpoint: &mut Checkpoint, checksums: Vec<Option<u32>>) {
    let mut failures = BTreeMap::new();
    for (index, (blob, checksum)) in checkpoint.blobs.iter().zip(checksums).enumerate() {
        if let Some((stored, computed)) = blob.crc.zip(checksum).filter(|(a, b)| a != b) {
            let seen: &mut Observation = failures.entry(index).or_default();
            (seen.kind, seen.subject) = (Observed::BadChecksum, blob.name.clone());
            seen.detail = format!("the CRC of {} is {computed:08x}, but {stored:08x} was saved", blob.name);
        }
    }
    for (index, tensor) in checkpoint.tensors.iter().enumerate() {
        if let Some(seen) = tensor.view.as_ref().and_then(|view| failures.get_mut(&view.blob)) {
            seen.tensors.push(index);
        }
    }
    checkpoint.observations.extend(failures.into_values());
}
