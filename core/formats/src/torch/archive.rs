//! The zip format of PyTorch 1.6 and later: `NAME/data.pkl`, and one entry `NAME/data/KEY` for each storage.

use std::io::BufReader;

use ckpt_audit_sdk::Value;
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::storage::{Blobs, Storage};
use super::{tree, unpickle};
use crate::pickle::Budget;
use crate::{Blob, BlobReader, Checkpoint, Encoding, Fault, OpenFile, limits, sniff};

const LOCAL_HEADER: u64 = 30;
const CENTRAL_HEADER: u64 = 46;
const END_RECORD: u64 = 22;

pub(crate) fn read_archive(file: &OpenFile, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    // Without this the zip crate searches the whole of a cut file, and may find a signature among the weights.
    if !has_end_record(file)? {
        let missing = least_size(file).unwrap_or(0).saturating_sub(file.size);
        return Err(Fault::truncated(missing, "the zip directory that ends every PyTorch file is absent"));
    }
    checkpoint.blobs = entries(file)?;
    let is_root = |prefix: &&str| prefix.is_empty() || prefix.ends_with('/');
    let roots = checkpoint.blobs.iter().filter_map(|blob| blob.name.strip_suffix("data.pkl")).filter(is_root);
    let Some(root) = roots.min_by_key(|root| root.len()).map(str::to_owned) else {
        let is_numpy = checkpoint.blobs.iter().all(|blob| blob.name.ends_with(".npy"));
        checkpoint.blobs.clear();
        return Err(match is_numpy {
            true => sniff::not_read("NumPy"),
            false => Fault::NotACheckpoint("a zip archive with no data.pkl in it".to_owned()),
        });
    };
    limits::check_work(checkpoint).inspect_err(|_| checkpoint.forget_contents())?;

    let big_endian = load(file, checkpoint, &format!("{root}byteorder"))?.is_some_and(|order| order == b"big");
    let mut budget = Budget::default();
    // TorchScript keeps a traced model's constant tensors in a second pickle.
    for (part, prefix) in [("data", ""), ("constants", "constants")] {
        let Some(bytes) = load(file, checkpoint, &format!("{root}{part}.pkl"))? else { continue };
        let (pickle, _) =
            unpickle(&mut &bytes[..], bytes.len() as u64, &mut budget, checkpoint).map_err(|fault| match fault {
                Fault::Truncated { detail, .. } => Fault::Malformed(detail),
                fault => fault,
            })?;
        let folder = format!("{root}{part}/");
        let keyed = checkpoint.blobs.iter().enumerate();
        let blobs: Blobs =
            keyed.filter_map(|(at, blob)| Some((blob.name.strip_prefix(&folder)?.to_owned(), Some(at)))).collect();
        let metadata = tree::build(&pickle, &blobs, big_endian, prefix, &mut budget, checkpoint)?;
        if checkpoint.metadata == Value::Null {
            checkpoint.metadata = metadata;
        }
    }
    Ok(())
}

fn has_end_record(file: &OpenFile) -> Result<bool, Fault> {
    let reach = END_RECORD + u64::from(u16::MAX);
    let tail = file.bytes(file.size.saturating_sub(reach), reach)?;
    Ok(tail.windows(END_RECORD as usize).rev().any(|record| record.starts_with(b"PK\x05\x06\0\0\0\0")))
}

/// A lower bound on the size of the whole file, from the pickle that PyTorch writes first.
fn least_size(file: &OpenFile) -> Option<u64> {
    let header: [u8; LOCAL_HEADER as usize] = file.bytes(0, LOCAL_HEADER).ok()?.try_into().ok()?;
    let field = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
    let (name_len, start) = (field(26), LOCAL_HEADER + field(26) + field(28));
    let mut input = BufReader::new(file.section(start..file.size));
    let available = file.size.checked_sub(start)?;
    let (pickle, length) = unpickle(&mut input, available, &mut Budget::default(), &mut Checkpoint::default()).ok()?;
    // The shortest name of a storage, "data/0", is two bytes shorter than "data.pkl".
    let per_entry = LOCAL_HEADER + CENTRAL_HEADER + 2 * name_len.saturating_sub(2);
    let before = start + length + CENTRAL_HEADER + END_RECORD;
    Storage::all(&pickle)
        .values()
        .map(Storage::byte_len)
        .try_fold(before, |total, size| total.checked_add(size.checked_add(per_entry)?))
}

fn entries(file: &OpenFile) -> Result<Vec<Blob>, Fault> {
    let invalid = |error| Fault::malformed(format!("its zip directory is damaged: {error}"));
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    // A small buffer, since most reads are of one local header.
    let mut archive =
        ZipArchive::with_config(config, BufReader::with_capacity(512, file.section(0..file.size))).map_err(invalid)?;
    if archive.has_duplicate_names() {
        return Err(Fault::malformed("two of its zip entries have the same name"));
    }
    let mut blobs = Vec::with_capacity(archive.len());
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(invalid)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let start = entry.data_start().unwrap_or(u64::MAX);
        let Some(end) = start.checked_add(entry.compressed_size()).filter(|&end| end <= file.size) else {
            return Err(Fault::malformed(format!("the zip entry {name} runs past the end of the file")));
        };
        let encoding = match entry.compression() {
            _ if entry.encrypted() => return Err(Fault::Refused(format!("the zip entry {name} is encrypted"))),
            CompressionMethod::STORE if entry.size() == entry.compressed_size() => Encoding::Plain { start },
            CompressionMethod::STORE => return Err(Fault::malformed(format!("the zip entry {name} has two sizes"))),
            CompressionMethod::DEFLATE => Encoding::Deflated { stored: start..end },
            _ => {
                return Err(Fault::malformed(format!(
                    "the zip entry {name} has a compression that PyTorch cannot read"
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

fn load(file: &OpenFile, checkpoint: &Checkpoint, name: &str) -> Result<Option<Vec<u8>>, Fault> {
    let Some(blob) = checkpoint.blobs.iter().find(|blob| blob.name == name) else { return Ok(None) };
    if blob.len > limits::PICKLE_STREAM {
        return Err(limits::exceeded("its pickle stream", limits::mebibytes(limits::PICKLE_STREAM)));
    }
    let mut bytes = vec![0; blob.len as usize];
    BlobReader::new(file, blob).read_at(0, &mut bytes)?;
    Ok(Some(bytes))
}
