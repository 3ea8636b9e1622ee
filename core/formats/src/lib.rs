//! Checkpoint files as a tensor table and a metadata tree.
//!
//! Readers find where the values are and leave them on disk. They never fail: whatever goes wrong becomes an
//! observation on the [`Checkpoint`], and plugins judge it.

#![forbid(unsafe_code)]

mod blob;
pub mod captured;
mod checkpoint;
pub mod credentials;
pub mod delimited;
mod elements;
mod fault;
mod foreign;
mod gguf;
pub mod json;
mod latin1;
pub mod limits;
pub mod log;
mod npy;
pub mod paddle;
mod parts;
mod pickle;
mod quantized;
mod ranks;
mod roles;
mod safetensors;
pub mod shards;
pub mod shell;
pub mod side;
mod sniff;
pub mod text;
mod torch;
mod widen;
mod zip;

pub use blob::{Blob, BlobReader, Encoding};
pub use checkpoint::{Checkpoint, Format, StoredTensor, View};
pub use ckpt_audit_store::OpenFile;
pub use elements::{ElementReader, without_repeats};
pub use fault::Fault;
pub use foreign::foreign_format;
pub use parts::Part;
pub use quantized::pair_codes_and_scales;
pub use ranks::{RankPattern, RankSet, Stack};
pub use roles::{SavedOptimizer, saved_optimizers};
pub use sniff::{Weights, weights_in};
pub use torch::Shard;
pub use widen::{byte_value, for_each_value, widen};

use std::path::Path;

/// Reads a checkpoint's structure. Its content alone decides the format.
pub fn open(path: &Path) -> Checkpoint {
    let mut checkpoint = Checkpoint::read_with(path, |file, checkpoint| {
        checkpoint.format = sniff::format_of(file, path)?;
        match checkpoint.format {
            Format::Safetensors => safetensors::read(file, 0, checkpoint),
            Format::Gguf => gguf::read(file, checkpoint),
            Format::Npy => npy::read_npy(file, checkpoint),
            Format::Torch => read_zip(file, checkpoint),
            _ => torch::read_pickles(file, checkpoint),
        }?;
        limits::check_work(checkpoint).inspect_err(|_| checkpoint.forget_contents())
    });
    paddle::reinterpret(&mut checkpoint);
    roles::assign(&mut checkpoint);
    checkpoint
}

fn read_zip(file: &OpenFile, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    if !zip::has_end_record(file, &(0..file.size))? {
        let missing = torch::least_size(file).unwrap_or(0).saturating_sub(file.size);
        return Err(Fault::truncated(missing, "the directory that ends every zip archive is absent"));
    }
    let entries = zip::entries(file, 0..file.size)?;
    let root = torch::archive_root(&entries);
    if root.is_none() && !entries.is_empty() && !entries.iter().any(|entry| entry.name.ends_with(".npy")) {
        let other = || Fault::NotACheckpoint("a zip archive with no data.pkl in it".to_owned());
        return Err(foreign::by_entries(&entries).map_or_else(other, foreign::not_read));
    }
    checkpoint.blobs = entries;
    limits::check_work(checkpoint).inspect_err(|_| checkpoint.forget_contents())?;
    match root {
        Some(root) => torch::read_archive(file, &root, &mut pickle::Budget::default(), checkpoint),
        None => {
            checkpoint.format = Format::Npz;
            npy::read_npz(file, checkpoint)
        }
    }
}
