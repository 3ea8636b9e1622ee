//! What a file may cost to read. There is no limit on the size of a tensor or of a file.

use std::collections::HashSet;

use ckpt_audit_sdk::text::grouped;

use crate::{Checkpoint, Fault};

pub const SAFETENSORS_HEADER: u64 = 100_000_000;
pub const GGUF_HEADER: u64 = 256 << 20;
pub const NPY_HEADER: u64 = 1 << 20;
/// Without the arrays that stay on disk.
pub const PICKLE_STREAM: u64 = 256 << 20;
pub const INTERPRETER_MEMORY: u64 = 512 << 20;
/// What each entry of an archive adds to that: the estimate for one tensor, with its copies in the plugins' tables.
pub const ENTRY_MEMORY: u64 = 3 << 10;
/// The tensors of one file, or its zip entries.
pub const TENSORS: u64 = 1 << 21;
/// A distributed checkpoint's index may take this many times its size instead, up to [`INDEX_MEMORY`].
pub const INDEX_FACTOR: u64 = 32;
pub const INDEX_MEMORY: u64 = 4 << 30;
/// Of an import or a storage, which a pickle can use again for two bytes.
pub const NAME: usize = 1024;
pub const NESTING: usize = 256;
pub const DIMENSIONS: usize = 64;
pub const TEXT_FILE: u64 = 256 << 20;
/// Views and compressed entries may multiply a file's bytes by this, plus [`WORK_ALLOWANCE`].
pub const WORK_FACTOR: u64 = 64;
pub const WORK_ALLOWANCE: u64 = 256 << 20;
/// Elements of a tensor that has more of them than its storage has.
pub const BROADCAST_ELEMENTS: u64 = 1 << 32;
/// Elements of such a tensor, where each repeat has to be read.
pub const REPEATED_ELEMENTS: u64 = 1 << 26;

pub(crate) fn exceeded(what: &str, limit: impl std::fmt::Display) -> Fault {
    Fault::Refused(format!("{what} is past the limit of {limit}"))
}

pub(crate) fn mebibytes(limit: u64) -> String {
    format!("{} MiB", limit >> 20)
}

pub(crate) fn check_count(tensors: u64) -> Result<(), Fault> {
    if tensors > TENSORS { Err(exceeded("its number of tensors", grouped(TENSORS))) } else { Ok(()) }
}

/// Refuses a file whose scan would cost far more than its size suggests.
pub(crate) fn check_work(checkpoint: &Checkpoint) -> Result<(), Fault> {
    check_count(checkpoint.tensors.len() as u64)?;
    let mut work: u128 = checkpoint.blobs.iter().map(|blob| u128::from(blob.len)).sum();
    let mut counted = HashSet::new();
    for tensor in &checkpoint.tensors {
        let Some(view) = tensor.view.as_ref().filter(|_| tensor.numel() > 0) else { continue };
        let span = view.span(&tensor.shape).unwrap_or(u64::MAX);
        if tensor.numel() > span.max(BROADCAST_ELEMENTS) {
            return Err(exceeded(&format!("the expanded view {} {:?}", tensor.name, tensor.shape), "2^32 elements"));
        }
        if counted.insert((view, &tensor.shape, tensor.dtype)) {
            let visited: u64 =
                tensor.shape.iter().zip(&view.strides).filter(|(_, s)| **s > 0).map(|(n, _)| n).product();
            // A sparse view also costs a little for each window of the scan that it spans.
            work += u128::from(visited.max(span >> 10)) * tensor.dtype.size() as u128;
        }
    }
    if work > u128::from(checkpoint.size) * u128::from(WORK_FACTOR) + u128::from(WORK_ALLOWANCE) {
        let limit = format!("{WORK_FACTOR} times the file's size plus {}", mebibytes(WORK_ALLOWANCE));
        return Err(exceeded("the work of scanning its overlapping views and compressed entries", limit));
    }
    Ok(())
}
