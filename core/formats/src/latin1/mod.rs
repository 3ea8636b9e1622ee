//! Bytes as pickle protocol 2 spells them: the UTF-8 of a string whose characters are the bytes' values.

#[cfg(target_arch = "x86_64")]
mod avx2;

use std::ops::Range;

use rayon::prelude::*;

use crate::{Fault, OpenFile};

/// How much of the spelling is decoded at once.
const BLOCK: u64 = 128 << 10;

/// Where such a string is, and how many bytes precede each of its blocks, so that any of them can be read alone.
#[derive(Debug)]
pub struct Latin1Index {
    stored: Range<u64>,
    /// One more than there are blocks. A character belongs to the block in which it ends.
    before: Vec<u64>,
    /// The byte before each block, which may begin its first character.
    leads: Vec<u8>,
}

fn is_wrong(before: u8, byte: u8) -> bool {
    (byte > 0xc3) | ((before >= 0xc0) != (byte & 0xc0 == 0x80))
}

impl Latin1Index {
    /// `None` unless every character is whole and under 256.
    pub(crate) fn of(file: &OpenFile, stored: Range<u64>) -> Result<Option<Self>, Fault> {
        let survey = |block: &mut Vec<u8>, start: u64| {
            block.resize((stored.end - start).min(BLOCK) as usize, 0);
            file.read_at(start, block)?;
            let (count, is_valid) = count(block);
            Ok::<_, Fault>((block[0], block[block.len() - 1], count, is_valid))
        };
        let starts = Vec::from_iter(stored.clone().step_by(BLOCK as usize)).into_par_iter();
        file.will_stream(stored.clone());
        let together = if file.is_on_disk() { 1 } else { usize::MAX };
        let blocks: Vec<_> = starts.with_min_len(together).map_init(Vec::new, survey).collect::<Result<_, _>>()?;

        let mut index = Self { stored, before: vec![0], leads: Vec::new() };
        let mut lead = 0;
        for (first, last, count, is_valid) in blocks {
            if !is_valid || is_wrong(lead, first) {
                return Ok(None);
            }
            index.before.push(index.decoded_len() + count);
            index.leads.push(std::mem::replace(&mut lead, last));
        }
        Ok((lead < 0xc0).then_some(index))
    }

    /// The blocks that spell a range of bytes.
    pub(crate) fn stored(&self, bytes: Range<u64>) -> Range<u64> {
        let blocks_to = |end: u64| self.before.partition_point(|&before| before < end) as u64;
        let place = |block: u64| (self.stored.start + block * BLOCK).min(self.stored.end);
        place(blocks_to(bytes.start + 1) - 1)..place(blocks_to(bytes.end))
    }

    pub(crate) fn decoded_len(&self) -> u64 {
        self.before[self.before.len() - 1]
    }
}

/// How many characters end in a block, and whether all after its first byte is right.
fn count(block: &[u8]) -> (u64, bool) {
    #[cfg(target_arch = "x86_64")]
    let (done, ends, is_valid) = pulp::x86::V3::try_new().map_or((0, 0, true), |simd| avx2::count(simd, block));
    #[cfg(not(target_arch = "x86_64"))]
    let (done, ends, is_valid) = (0, 0, true);
    let rest = block[done..].iter().zip(&block[done + 1..]);
    let is_any_wrong = rest.fold(false, |wrong, (&before, &byte)| wrong | is_wrong(before, byte));
    let more = block[done + 1..].iter().chain(&block[..1]).filter(|byte| **byte < 0xc0).count();
    (ends + more as u64, is_valid && !is_any_wrong)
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
                self.load(file, index, index.before.partition_point(|&before| before <= at) - 1)?;
            }
            let count = (out.len() - done).min((self.held.end - at) as usize);
            out[done..][..count].copy_from_slice(&self.decoded[(at - self.held.start) as usize..][..count]);
            done += count;
        }
        Ok(())
    }

    fn load(&mut self, file: &OpenFile, index: &Latin1Index, block: usize) -> Result<(), Fault> {
        let start = index.stored.start + block as u64 * BLOCK;
        let len = (index.stored.end - start).min(BLOCK) as usize;
        self.spelled.resize(len + 1, 0);
        self.decoded.resize(len, 0);
        (self.spelled[0], self.held) = (index.leads[block], 0..0);
        file.read_at(start, &mut self.spelled[1..])?;
        if decode(&self.spelled, &mut self.decoded) as u64 != index.before[block + 1] - index.before[block] {
            return Err(ckpt_audit_store::changed().into());
        }
        self.held = index.before[block]..index.before[block + 1];
        Ok(())
    }
}

/// Decodes all after the first byte of `spelled`, and counts the result.
fn decode(spelled: &[u8], decoded: &mut [u8]) -> usize {
    #[cfg(target_arch = "x86_64")]
    let (done, mut count) = pulp::x86::V3::try_new().map_or((0, 0), |simd| avx2::decode(simd, spelled, decoded));
    #[cfg(not(target_arch = "x86_64"))]
    let (done, mut count) = (0, 0);
    // Random bytes would defeat branch prediction: write every byte, and move on only where a character ends.
    for (&before, &byte) in spelled[done..].iter().zip(&spelled[done + 1..]) {
        decoded[count] = byte | (before << 6 & (byte >> 1) & 0x40);
        count += usize::from(byte < 0xc0);
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back_from_their_spelling() {
        for len in (0..200).chain([5000]) {
            let bytes: Vec<u8> =
                (0..len as u32).map(|at| ((at + len as u32).wrapping_mul(0x9e37_79b9) >> 13) as u8).collect();
            let spelled = ["\0".to_owned(), bytes.iter().map(|&byte| char::from(byte)).collect()].concat().into_bytes();
            let mut decoded = vec![0; spelled.len()];
            assert_eq!((decode(&spelled, &mut decoded), &decoded[..len]), (len, &bytes[..]));
            assert_eq!(count(&spelled), (len as u64 + 1, true));
        }
    }

    #[test]
    fn a_spelling_is_valid_just_when_it_is_the_utf8_of_bytes() {
        for (first, second) in (0..=255).flat_map(|first| (0..=255).map(move |second| (first, second))) {
            let is_valid = str::from_utf8(&[first, second]).is_ok_and(|text| text.chars().all(|it| it <= 'ÿ'));
            let is_overlong = matches!((first, second), (0xc0 | 0xc1, 0x80..0xc0));
            for at in [1, 32, 66] {
                let mut spelled = [b'a'; 70];
                spelled[at..at + 2].copy_from_slice(&[first, second]);
                assert!(count(&spelled).1 == is_valid || is_overlong, "{first:x} {second:x} at {at}");
            }
        }
    }
}
