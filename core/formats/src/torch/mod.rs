//! What `torch.save` and `pickle.dump` write.

mod archive;
mod dtensor;
mod legacy;
mod modules;
mod numpy;
mod quantized;
mod storage;
mod tensors;
mod tree;

pub(crate) use archive::{archive_root, least_size, read_archive};
pub use dtensor::Shard;
pub(crate) use legacy::read_pickles;

use ckpt_audit_sdk::Value;

use crate::pickle::{self, Budget, Input, Pickle};
use crate::{Checkpoint, Fault, OpenFile};

/// Parses one pickle. Its globals are observed even when it is broken.
pub(crate) fn unpickle(input: &mut Input, budget: &mut Budget, checkpoint: &mut Checkpoint) -> Result<Pickle, Fault> {
    let (pickle, outcome) = pickle::parse(input, budget);
    pickle::observe_globals(&pickle, &mut checkpoint.observations);
    outcome.map(|()| pickle)
}

/// Adds the tensors of a pickle that refers to nothing outside itself, with names under `prefix`.
pub(crate) fn read_plain(
    file: &OpenFile,
    pickle: &Pickle,
    prefix: &str,
    budget: &mut Budget,
    checkpoint: &mut Checkpoint,
) -> Result<Value, Fault> {
    let stores = tree::Stores { file, blobs: &storage::Blobs::new(), big_endian: false };
    tree::build(pickle, stores, prefix, budget, checkpoint)
}
