//! Checkpoints that are one file for each rank of a job. They are read as one [`Checkpoint`] of whole tensors.

mod dcp;
mod dtensor;
mod joiner;
mod megatron;
mod slices;
mod zero;

use std::path::{Path, PathBuf};

use crate::{Checkpoint, OpenFile};
pub use dtensor::RankPattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    DeepSpeed,
    /// `torch.distributed.checkpoint`.
    Distributed,
    /// The same, as Hugging Face's shards.
    DistributedShards,
    Megatron,
}

impl Stack {
    pub const ALL: [Self; 4] = [Self::DeepSpeed, Self::Distributed, Self::DistributedShards, Self::Megatron];

    /// The folder of the save that a file is in. Megatron gives each rank a folder within that.
    pub fn folder_of(path: &Path) -> &Path {
        path.ancestors().nth(if Self::of(path) == Some(Self::Megatron) { 2 } else { 1 }).unwrap_or(Path::new(""))
    }

    /// The stack that gives its files such names.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        match () {
            _ if zero::is_file_name(name) => Some(Self::DeepSpeed),
            _ if dcp::is_file_name(name) => Some(Self::Distributed),
            _ if dcp::loose::rank_of(name).is_some() => Some(Self::DistributedShards),
            _ => megatron::numbers(path).map(|_| Self::Megatron),
        }
    }

    /// Whether a file's content is that of a distributed checkpoint's index.
    pub fn is_index(path: &Path) -> bool {
        let head = OpenFile::open(path).and_then(|file| file.bytes(0, 128)).unwrap_or_default();
        String::from_utf8_lossy(&head).contains(".checkpoint.")
    }
}

/// The rank files of one save.
#[derive(Clone, Debug)]
pub struct RankSet {
    pub stack: Stack,
    pub folder: PathBuf,
    pub files: Vec<PathBuf>,
    /// Whether these are all that the folder has, so that an absent rank is a lost one.
    pub is_whole_folder: bool,
}

impl RankSet {
    /// The joined checkpoint, and any of the files that are whole by themselves.
    pub fn open(&self) -> Vec<Checkpoint> {
        match self.stack {
            Stack::DeepSpeed => zero::open(self),
            Stack::Distributed => vec![dcp::open(self)],
            Stack::DistributedShards => dcp::loose::open(self),
            Stack::Megatron => megatron::open(self),
        }
    }
}
