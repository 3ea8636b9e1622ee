//! Bytes as pickle protocol 2 spells them: the UTF-8 of a string whose characters are the bytes' values.

use std::ops::Range;

use crate::{Fault, OpenFile};

/// How much of the spelling is decoded at once.
pub(crate) const BLOCK: u64 = 64 << 10;

/// Where such a string is, and how many bytes precede each of its blocks, so that any of them can be read alone.
#[derive(Debug)]
pub struct Latin1Index {
    stored: Range<u64>,
    /// One more than there are blocks. A character belongs to the block in which it ends.
    before: Vec<u64>,
    last: u8,
    is_valid: bool,
}

impl Latin1Index {
    pub(crate) fn new(start: u64) -> Self {
        Self { stored: start..start, before: vec![0], last: 0, is_valid: true }
    }

    /// Takes the next block, which is whole unless it is the last.
    pub(crate) fn push(&mut self, block: &[u8]) {
        let is_wrong = |before: u8, byte: u8| (byte > 0xc3) | ((before >= 0xc0) != (byte & 0xc0 == 0x80));
        let Some((&first, rest)) = block.split_first() else { return };
        // These loops have no branches and narrow sums, so that they are vectorized.
        let wrong = block.iter().zip(rest).fold(false, |wrong, (&before, &byte)| wrong | is_wrong(before, byte));
        let count = |run: &[u8]| run.iter().fold(0u8, |count, &byte| count.wrapping_add(u8::from(byte < 0xc0)));
        self.before.push(self.decoded_len() + block.chunks(128).map(|run| u64::from(count(run))).sum::<u64>());
        self.is_valid &= !wrong && !is_wrong(self.last, first);
        self.last = block[rest.len()];
        self.stored.end += block.len() as u64;
    }

    /// The blocks that spell a range of bytes.
    pub(crate) fn stored(&self, bytes: Range<u64>) -> Range<u64> {
        let blocks_to = |end: u64| self.before.partition_point(|&before| before < end) as u64;
        let place = |block: u64| (self.stored.start + block * BLOCK).min(self.stored.end);
        place(blocks_to(bytes.start + 1) - 1) - 1..place(blocks_to(bytes.end))
    }

    pub(crate) fn decoded_len(&self) -> u64 {
        self.before[self.before.len() - 1]
    }

    /// Whether every character is whole and under 256.
    pub(crate) fn is_valid(&self) -> bool {
        self.is_valid && self.last < 0xc0
    }
}

/// Keeps the block that was read last, since the next read begins in it.
#[derive(Default)]
pub(crate) struct Latin1Reader {
    held: Range<u64>,
    spelled: Vec<u8>,
    decoded: Vec<u8>,
}

impl Latin1Reader {
    pub fn read_at(&mut self, file: &OpenFile, index: &Latin1Index, offset: u64, out: &mut [u8]) -> Result<(), Fault> {
        let mut done = 0;
        while done < out.len() {
            let at = offset + done as u64;
            if !self.held.contains(&at) {
                self.decode(file, index, index.before.partition_point(|&before| before <= at) - 1)?;
            }
            let count = (out.len() - done).min((self.held.end - at) as usize);
            out[done..][..count].copy_from_slice(&self.decoded[(at - self.held.start) as usize..][..count]);
            done += count;
        }
        Ok(())
    }

    fn decode(&mut self, file: &OpenFile, index: &Latin1Index, block: usize) -> Result<(), Fault> {
        let start = index.stored.start + block as u64 * BLOCK;
        // With the byte before it, which may begin its first character. The string's length precedes the first block.
        self.spelled.resize((index.stored.end - start).min(BLOCK) as usize + 1, 0);
        file.read_at(start - 1, &mut self.spelled)?;
        self.decoded.resize(BLOCK as usize, 0);
        let decoded = &mut self.decoded[..BLOCK as usize];
        // Random bytes would defeat branch prediction: write every byte, and move on only where a character ends.
        let mut count = 0usize;
        for (&before, &byte) in self.spelled.iter().zip(&self.spelled[1..]) {
            decoded[count % BLOCK as usize] = byte | (before << 6 & (byte >> 1) & 0x40);
            count = count.wrapping_add(usize::from(byte < 0xc0));
        }
        self.held = index.before[block]..index.before[block + 1];
        if count as u64 != self.held.end - self.held.start {
            self.held = 0..0;
            return Err(ckpt_audit_store::changed().into());
        }
        Ok(())
    }
}
