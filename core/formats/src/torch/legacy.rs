//! Files that start with a pickle: a plain `pickle.dump`, or PyTorch's format from before 1.6. That one is five
//! pickles (a magic number, a version, facts about the machine, the object, the storages' keys) and then each
//! storage after its element count.

use ckpt_audit_sdk::text::grouped;

use super::storage::{Blobs, Storage};
use super::{read_plain, tree, unpickle};
use crate::pickle::{Budget, Input, Object, Pickle};
use crate::{Blob, Checkpoint, Fault, Format, OpenFile};

const MAGIC: f64 = 0x1950_a86a_20f9_469c_fc6c_u128 as f64;
const COUNT_BYTES: u64 = 8;

pub(crate) fn read_pickles(file: &OpenFile, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let whole = Blob::plain(0, file.size);
    let (mut input, mut budget) = (Input::new(file, &whole, 0), Budget::default());
    let first = unpickle(&mut input, &mut budget, checkpoint)?;
    if !is_magic(&first) {
        checkpoint.metadata = read_plain(file, &first, "", &mut budget, checkpoint)?;
        return match input.remaining() {
            0 => Ok(()),
            rest => Err(Fault::Refused(format!(
                "{} bytes follow its pickle, in a layout that audit does not read",
                grouped(rest)
            ))),
        };
    }

    checkpoint.format = Format::TorchLegacy;
    let Body { pickle, storages, end } = read_body(&mut input, &mut budget, checkpoint)?;
    let mut blobs = Blobs::new();
    for Placed { key, numel, start, len } in storages {
        let is_whole = start.saturating_add(len) <= file.size;
        if is_whole && file.bytes(start - COUNT_BYTES, COUNT_BYTES)? != numel.to_le_bytes() {
            return Err(Fault::malformed(format!(
                "storage {key} does not have the {numel} elements that the pickle expects"
            )));
        }
        blobs.insert(key, is_whole.then_some(checkpoint.blobs.len()));
        checkpoint.blobs.extend(is_whole.then(|| Blob::plain(start, len)));
    }
    let stores = tree::Stores { file, blobs: &blobs, big_endian: false };
    checkpoint.metadata = tree::build(&pickle, stores, "", &mut budget, checkpoint)?;
    if end > file.size {
        return Err(Fault::truncated(end - file.size, "its pickle lists more data than follows"));
    }
    Ok(())
}

pub(super) fn is_magic(pickle: &Pickle) -> bool {
    matches!(pickle.get(pickle.root), Object::Float(number) if (number / MAGIC - 1.0).abs() < 1e-15)
}

pub(super) struct Body {
    pub pickle: Pickle,
    pub storages: Vec<Placed>,
    /// Where the file should end.
    pub end: u64,
}

pub(super) struct Placed {
    pub key: String,
    pub numel: u64,
    pub start: u64,
    pub len: u64,
}

/// Reads the pickles after the magic number, and works out where the storages are.
pub(super) fn read_body(input: &mut Input, budget: &mut Budget, checkpoint: &mut Checkpoint) -> Result<Body, Fault> {
    let mut next = || unpickle(input, budget, checkpoint);
    let (_version, _machine, pickle, keys) = (next()?, next()?, next()?, next()?);

    let mut position = input.position();
    let by_key = Storage::all(&pickle);
    let mut storages = Vec::new();
    for &key in keys.list(keys.root) {
        let storage = keys.text(key).and_then(|key| by_key.get(key));
        let storage = storage.ok_or_else(|| Fault::malformed("it lists a storage that its pickle never uses"))?;
        budget.charge(storage.key.len() as u64)?;
        let (start, len) = (position.saturating_add(COUNT_BYTES), storage.byte_len());
        storages.push(Placed { key: storage.key.to_owned(), numel: storage.numel, start, len });
        position = start.saturating_add(len);
    }
    Ok(Body { pickle, storages, end: position })
}
