//! Checkpoint files as a tensor table and a metadata tree.
//!
//! Readers find where the values are and leave them on disk. They never fail: whatever goes wrong becomes an
//! observation on the [`Checkpoint`], and plugins judge it.

#![forbid(unsafe_code)]

mod blob;
mod checkpoint;
mod elements;
mod fault;
pub mod json;
pub mod limits;
mod paddle;
mod pickle;
mod roles;
mod safetensors;
pub mod shards;
mod sniff;
pub mod text;
mod torch;

pub use blob::{Blob, BlobReader, Encoding, OpenFile};
pub use checkpoint::{Checkpoint, Format, StoredTensor, View};
pub use elements::ElementReader;
pub use fault::Fault;
pub use roles::{SavedOptimizer, saved_optimizers};
pub use sniff::foreign_format;

use std::path::Path;

/// Reads a checkpoint's structure. Its content alone decides the format.
pub fn open(path: &Path) -> Checkpoint {
    let mut checkpoint = Checkpoint::read_with(path, |file, checkpoint| {
        checkpoint.format = sniff::format_of(file, path)?;
        match checkpoint.format {
            Format::Safetensors => safetensors::read(file, checkpoint),
            Format::Torch => torch::read_archive(file, checkpoint),
            _ => torch::read_pickles(file, checkpoint),
        }?;
        limits::check_work(checkpoint).inspect_err(|_| checkpoint.forget_contents())
    });
    paddle::reinterpret(&mut checkpoint);
    roles::assign(&mut checkpoint);
    checkpoint
}
