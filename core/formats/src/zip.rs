//! The entries of a zip archive, which may be one of many in its file.

use std::io::{BufReader, ErrorKind};
use std::ops::Range;

use zip::read::{ArchiveOffset, Config};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use crate::{Blob, Encoding, Fault, OpenFile, limits};

pub(crate) const LOCAL_HEADER: u64 = 30;
pub(crate) const CENTRAL_HEADER: u64 = 46;
pub(crate) const END_RECORD: u64 = 22;
/// The zip64 end record and its locator, which come before that.
const ZIP64_RECORDS: u64 = 76;

/// Without this check the zip crate searches the whole of a cut file, and may find a signature among the weights.
pub(crate) fn has_end_record(file: &OpenFile, range: &Range<u64>) -> Result<bool, Fault> {
    // Only an archive with a comment needs the longer read.
    for reach in [END_RECORD, END_RECORD + u64::from(u16::MAX)] {
        let reach = reach.min(range.end - range.start);
        let tail = file.bytes(range.end - reach, reach)?;
        if tail.windows(END_RECORD as usize).rev().any(|record| record.starts_with(b"PK\x05\x06\0\0\0\0")) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// How many entries the zip64 record counts. An archive without one has at most 65,535.
fn declared_count(file: &OpenFile, range: &Range<u64>) -> Result<u64, Fault> {
    let start = range.end.saturating_sub(ZIP64_RECORDS + END_RECORD).max(range.start);
    let records = file.bytes(start, range.end - start)?;
    let count = records.strip_prefix(b"PK\x06\x06").and_then(|record| record.get(28..)?.first_chunk());
    Ok(count.copied().map_or(0, u64::from_le_bytes))
}

pub(crate) fn entries(file: &OpenFile, range: Range<u64>) -> Result<Vec<Blob>, Fault> {
    // The crate holds the whole directory in memory. A count that the file has no room for is damage, which it names.
    let count = declared_count(file, &range)?;
    if count <= (range.end - range.start) / CENTRAL_HEADER {
        limits::check_count(count)?;
    }
    let invalid = |error| match error {
        ZipError::Io(error) if error.kind() == ErrorKind::Other => Fault::Io(error),
        error => Fault::malformed(format!("its zip directory is damaged: {error}")),
    };
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    // A small buffer, since most reads are of one local header.
    let mut archive =
        ZipArchive::with_config(config, BufReader::with_capacity(512, file.section(range.clone()))).map_err(invalid)?;
    if archive.has_duplicate_names() {
        return Err(Fault::malformed("two of its zip entries have the same name"));
    }
    let mut blobs = Vec::with_capacity(archive.len());
    let directory = archive.metadata();
    let local_header = |&index: &usize| {
        let start = directory.entry(index).ok().and_then(|entry| entry.header_start().checked_add(range.start));
        start.map(|start| start..start.saturating_add(LOCAL_HEADER))
    };
    for &index in file.fetching_ahead(&Vec::from_iter(0..archive.len()), local_header) {
        let entry = archive.by_index_raw(index).map_err(invalid)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let start = entry.data_start().unwrap_or(u64::MAX).saturating_add(range.start);
        let Some(end) = start.checked_add(entry.compressed_size()).filter(|&end| end <= range.end) else {
            return Err(Fault::malformed(format!("the zip entry {name} runs past the end of the file")));
        };
        let encoding = match entry.compression() {
            _ if entry.encrypted() => return Err(Fault::Refused(format!("the zip entry {name} is encrypted"))),
            CompressionMethod::STORE if entry.size() == entry.compressed_size() => Encoding::Plain { start },
            CompressionMethod::STORE => return Err(Fault::malformed(format!("the zip entry {name} has two sizes"))),
            CompressionMethod::DEFLATE => Encoding::Deflated { stored: start..end },
            _ => {
                return Err(Fault::malformed(format!(
                    "the zip entry {name} has a compression that PyTorch and NumPy do not write"
                )));
            }
        };
        blobs.push(Blob { name, len: entry.size(), encoding, crc: Some(entry.crc32()) });
    }
    // `torch.serialization.set_crc32_options(False)` writes zeros.
    if blobs.iter().all(|blob| blob.crc == Some(0)) {
        blobs.iter_mut().for_each(|blob| blob.crc = None);
    }
    Ok(blobs)
}
