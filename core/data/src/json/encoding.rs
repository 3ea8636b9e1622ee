//! A text file as a stream of UTF-8, however it was saved.

use std::io;

use ckpt_audit_formats::OpenFile;

use crate::limits::CHUNK_BYTES;

pub const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Whether a file that begins so is text. Every binary format has a control byte among its first.
pub fn is_json(head: &[u8]) -> bool {
    utf16_order(head).is_some() && head.get(4..8) != Some(&[0; 4])
        || head.iter().take(16).all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

/// UTF-16 is what PowerShell writes.
fn utf16_order(head: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match head {
        [0xff, 0xfe, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

pub struct Utf8Reader<'a> {
    file: &'a OpenFile,
    utf16: Option<fn([u8; 2]) -> u16>,
    /// How much of the file has been read.
    pub offset: u64,
}

impl<'a> Utf8Reader<'a> {
    pub fn new(file: &'a OpenFile) -> io::Result<Self> {
        Ok(Self { file, utf16: utf16_order(&file.bytes(0, 2)?), offset: 0 })
    }

    pub fn is_done(&self) -> bool {
        self.offset == self.file.size
    }

    /// Appends the next part of the file.
    pub fn read_more(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        let mut count = (self.file.size - self.offset).min(CHUNK_BYTES as u64) as usize;
        let start = out.len();
        out.resize(start + count, 0);
        self.file.read_at(self.offset, &mut out[start..])?;
        if let Some(unit) = self.utf16 {
            let mut units: Vec<u16> = out[start..].as_chunks().0.iter().copied().map(unit).collect();
            // Half a surrogate pair waits for its other half.
            if count == CHUNK_BYTES && units.pop_if(|last| (0xd800..0xdc00).contains(last)).is_some() {
                count -= 2;
            }
            out.truncate(start);
            out.extend(String::from_utf16_lossy(&units).bytes());
        }
        self.offset += count as u64;
        Ok(())
    }
}
