//! NumPy's arrays of text, in which every entry is padded to one length of UTF-32.

use std::ops::Range;

use ckpt_audit_formats::{BlobReader, Checkpoint, Fault};
use ckpt_audit_sdk::Value;

use crate::limits::ROW_BYTES;

#[derive(Clone, Copy)]
pub struct Strings {
    pub blob: usize,
    pub count: u64,
    /// The bytes of each entry.
    pub size: u64,
    start: u64,
    unit: fn([u8; 4]) -> u32,
}

impl Strings {
    /// The array that a file's metadata describes here, if it is one of text with an entry for each row.
    pub fn of(column: &Value) -> Option<Self> {
        let (order, characters) = column.get("__dtype__").as_str()?.split_once('U')?;
        let [count] = column.get("shape").items() else { return None };
        Some(Self {
            blob: column.get("blob").as_u64()? as usize,
            count: count.as_u64()?,
            size: characters.parse::<u64>().ok().filter(|&count| (1..=ROW_BYTES as u64 / 4).contains(&count))? * 4,
            start: column.get("start").as_u64()?,
            unit: if order == ">" { u32::from_be_bytes } else { u32::from_le_bytes },
        })
    }

    pub fn open(self, file: &Checkpoint) -> Result<BlobReader<'_>, String> {
        let end = self.count.saturating_mul(self.size).saturating_add(self.start);
        let blob = file.blobs.get(self.blob).filter(|blob| end <= blob.len);
        let blob = blob.ok_or("an array of text was cut short; save the file again")?;
        Ok(BlobReader::new(&file.reopen().map_err(|cause| cause.to_string())?, blob))
    }

    pub fn read(self, blob: &mut BlobReader, rows: &Range<u64>) -> Result<Vec<String>, Fault> {
        let mut bytes = vec![0; ((rows.end - rows.start) * self.size) as usize];
        blob.read_at(self.start + rows.start * self.size, &mut bytes)?;
        let text = |entry: &[u8]| {
            let units = entry.as_chunks().0.iter().copied().map(self.unit);
            let text: String = units.map(|unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER)).collect();
            text.trim_end_matches('\0').to_owned()
        };
        Ok(bytes.chunks(self.size as usize).map(text).collect())
    }
}
