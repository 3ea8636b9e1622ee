//! The checksums of data in a zip archive, as `torch.save` and NumPy write it.

use std::path::Path;

use ckpt_audit_formats::{BlobReader, Fault};

use crate::Error;
use crate::limits::CHUNK_BYTES;
use crate::table::damaged;

pub fn verify(path: &Path) -> Result<(), Error> {
    match first_mismatch(path) {
        Ok(None) => Ok(()),
        Ok(Some(entry)) => Err(Error::new(path, damaged(format!("{entry} fails its checksum")))),
        Err(fault) => Err(Error::new(path, fault)),
    }
}

fn first_mismatch(path: &Path) -> Result<Option<String>, Fault> {
    let archive = ckpt_audit_formats::open(path);
    let (file, mut bytes) = (archive.reopen()?, Vec::new());
    for blob in archive.blobs.iter().filter(|blob| blob.crc.is_some()) {
        let (mut reader, mut checksum) = (BlobReader::new(&file, blob), crc32fast::Hasher::new());
        for start in (0..blob.len).step_by(CHUNK_BYTES) {
            bytes.resize((blob.len - start).min(CHUNK_BYTES as u64) as usize, 0);
            reader.read_at(start, &mut bytes)?;
            checksum.update(&bytes);
        }
        if blob.crc != Some(checksum.finalize()) {
            return Ok(Some(blob.name.clone()));
        }
    }
    Ok(None)
}
