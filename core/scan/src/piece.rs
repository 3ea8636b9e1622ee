//! Reads pieces window by window, and checksums them on the way. Every back end reads through this.

use std::ops::Range;

use ckpt_audit_formats::{BlobReader, Checkpoint, Fault, OpenFile};
use crc32fast::Hasher;

use crate::WINDOW;
use crate::plan::Piece;
use crate::tally::Tally;

/// What one piece held.
pub(crate) struct Scanned {
    pub checksum: Option<Hasher>,
    /// One for each of the piece's footprints.
    pub parts: Vec<Tally>,
}

/// The pieces of one job. Their file is opened when the first is read.
pub(crate) struct Pieces<'a> {
    checkpoint: &'a Checkpoint,
    file: Option<OpenFile>,
    /// Where they lie in it, if that is in their order and close together.
    run: Option<Range<u64>>,
}

impl<'a> Pieces<'a> {
    pub fn new(checkpoint: &'a Checkpoint, job: &[Piece]) -> Self {
        let mut stored = job.iter().filter_map(|piece| checkpoint.blobs[piece.blob].stored(&piece.bytes));
        let follow = |run: Range<u64>, next: Range<u64>| {
            (run.end..run.end + WINDOW as u64).contains(&next.start).then_some(run.start..next.end)
        };
        Self { checkpoint, file: None, run: stored.next().and_then(|first| stored.try_fold(first, follow)) }
    }

    pub fn open(&mut self, piece: &Piece) -> Result<Windows<'a>, Fault> {
        let file = match &mut self.file {
            Some(file) => file,
            unopened => unopened.insert(self.checkpoint.reopen()?),
        };
        let blob = &self.checkpoint.blobs[piece.blob];
        file.will_stream(self.run.clone().or_else(|| blob.stored(&piece.bytes)).unwrap_or_default());
        let checksum = blob.crc.map(|_| Hasher::new());
        Ok(Windows { reader: BlobReader::new(file, blob), left: piece.bytes.clone(), checksum })
    }
}

pub(crate) struct Windows<'a> {
    reader: BlobReader<'a>,
    left: Range<u64>,
    pub checksum: Option<Hasher>,
}

impl Windows<'_> {
    /// The length of the next window, if there is one.
    pub fn next_len(&self) -> Option<usize> {
        (!self.left.is_empty()).then(|| (self.left.end - self.left.start).min(WINDOW as u64) as usize)
    }

    /// Fills `window`, which is as long as the next one, and says how far into the blob it begins.
    pub fn read(&mut self, window: &mut [u8]) -> Result<u64, Fault> {
        let start = self.left.start;
        self.reader.read_at(start, window)?;
        self.checksum.iter_mut().for_each(|checksum| checksum.update(window));
        self.left.start += window.len() as u64;
        Ok(start)
    }
}
