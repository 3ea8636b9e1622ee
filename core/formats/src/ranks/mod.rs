//! Checkpoints that are one file for each rank of a job. They are read as one [`Checkpoint`] of whole tensors.

mod dcp;
mod joiner;
mod zero;

use std::path::{Path, PathBuf};

use crate::{Checkpoint, OpenFile};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    DeepSpeed,
    /// `torch.distributed.checkpoint`.
    Distributed,
}

impl Stack {
    /// The stack that gives its files such names.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        match () {
            _ if zero::is_file_name(name) => Some(Self::DeepSpeed),
            _ if dcp::is_file_name(name) => Some(Self::Distributed),
            _ => None,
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
        }
    }
}
