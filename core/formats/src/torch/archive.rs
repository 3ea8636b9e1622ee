//! The zip format of PyTorch 1.6 and later: `NAME/data.pkl`, and one entry `NAME/data/KEY` for each storage.

use ckpt_audit_sdk::Value;

use super::storage::{Blobs, Storage};
use super::{tree, unpickle};
use crate::pickle::{Budget, Input};
use crate::zip::{CENTRAL_HEADER, END_RECORD, LOCAL_HEADER};
use crate::{Blob, BlobReader, Checkpoint, Fault, OpenFile};

/// The folder that holds an archive's `data.pkl`, if these are the entries of one.
pub(crate) fn archive_root(entries: &[Blob]) -> Option<String> {
    let is_root = |prefix: &&str| prefix.is_empty() || prefix.ends_with('/');
    let roots = entries.iter().filter_map(|blob| blob.name.strip_suffix("data.pkl")).filter(is_root);
    roots.min_by_key(|root| root.len()).map(str::to_owned)
}

/// Reads the archive whose entries are the checkpoint's blobs.
pub(crate) fn read_archive(
    file: &OpenFile,
    root: &str,
    budget: &mut Budget,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    let entry = |checkpoint: &Checkpoint, name: &str| {
        checkpoint.blobs.iter().find(|blob| blob.name.strip_prefix(root) == Some(name)).cloned()
    };
    budget.allow_for(checkpoint.blobs.len());
    checkpoint.tensors.reserve(checkpoint.blobs.len());
    let mut order = [0; 3];
    if let Some(blob) = entry(checkpoint, "byteorder").filter(|blob| blob.len == 3) {
        BlobReader::new(file, &blob).read_at(0, &mut order)?;
    }
    // TorchScript keeps a traced model's constant tensors in a second pickle.
    for (part, prefix) in [("data", ""), ("constants", "constants")] {
        let Some(blob) = entry(checkpoint, &format!("{part}.pkl")) else { continue };
        let pickle = unpickle(&mut Input::new(file, &blob, 0), budget, checkpoint).map_err(Fault::within_whole)?;
        let folder = format!("{root}{part}/");
        let keyed = checkpoint.blobs.iter().enumerate();
        let blobs: Blobs =
            keyed.filter_map(|(at, blob)| Some((blob.name.strip_prefix(&folder)?.to_owned(), Some(at)))).collect();
        let stores = tree::Stores { file, blobs: &blobs, big_endian: &order == b"big" };
        let metadata = tree::build(&pickle, stores, prefix, budget, checkpoint)?;
        if checkpoint.metadata == Value::Null {
            checkpoint.metadata = metadata;
        }
    }
    Ok(())
}

/// A lower bound on the size of a whole archive, from the pickle that PyTorch writes first.
pub(crate) fn least_size(file: &OpenFile) -> Option<u64> {
    let header: [u8; LOCAL_HEADER as usize] = file.bytes(0, LOCAL_HEADER).ok()?.try_into().ok()?;
    let field = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
    let (name_len, start) = (field(26), LOCAL_HEADER + field(26) + field(28));
    let rest = Blob::plain(start, file.size.checked_sub(start)?);
    let mut input = Input::new(file, &rest, 0);
    let pickle = unpickle(&mut input, &mut Budget::default(), &mut Checkpoint::default()).ok()?;
    // The shortest name of a storage, "data/0", is two bytes shorter than "data.pkl".
    let per_entry = LOCAL_HEADER + CENTRAL_HEADER + 2 * name_len.saturating_sub(2);
    let before = start + input.position() + CENTRAL_HEADER + END_RECORD;
    Storage::all(&pickle)
        .values()
        .map(Storage::byte_len)
        .try_fold(before, |total, size| total.checked_add(size.checked_add(per_entry)?))
}
