//! A blob as the stream that pickles are read from.

use std::sync::Arc;

use crate::latin1::Latin1Index;
use crate::{Blob, BlobReader, Encoding, Fault, OpenFile};

const BUFFER: u64 = 16 << 10;

pub(crate) struct Input<'a> {
    blob: &'a Blob,
    reader: BlobReader<'a>,
    buffer: Vec<u8>,
    used: usize,
    position: u64,
}

impl<'a> Input<'a> {
    /// The stream from `position` on, which is within the blob.
    pub fn new(file: &OpenFile, blob: &'a Blob, position: u64) -> Self {
        Self { blob, reader: BlobReader::new(file, blob), buffer: Vec::new(), used: 0, position }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn remaining(&self) -> u64 {
        self.blob.len - self.position
    }

    pub(super) fn require(&self, count: u64) -> Result<(), Fault> {
        match count.saturating_sub(self.remaining()) {
            0 => Ok(()),
            missing => Err(Fault::truncated(missing, "its pickle breaks off")),
        }
    }

    pub(super) fn read(&mut self, mut out: &mut [u8]) -> Result<(), Fault> {
        self.require(out.len() as u64)?;
        while !out.is_empty() {
            if self.used == self.buffer.len() {
                if out.len() as u64 >= BUFFER {
                    self.reader.read_at(self.position, out)?;
                    self.position += out.len() as u64;
                    break;
                }
                self.buffer.resize(self.remaining().min(BUFFER) as usize, 0);
                self.used = self.buffer.len();
                self.reader.read_at(self.position, &mut self.buffer)?;
                self.used = 0;
            }
            let (now, later) = out.split_at_mut(out.len().min(self.buffer.len() - self.used));
            now.copy_from_slice(&self.buffer[self.used..][..now.len()]);
            self.used += now.len();
            self.position += now.len() as u64;
            out = later;
        }
        Ok(())
    }

    /// Where the stream stands in its file, unless it is encoded there.
    fn place(&self) -> Option<u64> {
        if let Encoding::Plain { start } = self.blob.encoding { Some(start + self.position) } else { None }
    }

    /// Whether a run of it can be left in the file, to be read later.
    pub(super) fn can_skip(&self) -> bool {
        self.place().is_some()
    }

    pub(super) fn skip_bytes(&mut self, count: u64) -> Result<Blob, Fault> {
        self.require(count)?;
        let skipped = self.blob.slice(self.position, count);
        self.used += count.min((self.buffer.len() - self.used) as u64) as usize;
        self.position += count;
        Ok(skipped)
    }

    /// Passes over a string of `count` bytes, and gives the bytes that it spells, if it spells any.
    pub(super) fn skip_latin1(&mut self, count: u64) -> Result<Option<Blob>, Fault> {
        let Some(stored) = self.skip_bytes(count)?.stored(&(0..count)) else { return Ok(None) };
        let index = Latin1Index::of(&self.reader.file, stored)?;
        Ok(index.map(|index| Blob::new(index.decoded_len(), Encoding::Latin1 { index: Arc::new(index), start: 0 })))
    }
}
