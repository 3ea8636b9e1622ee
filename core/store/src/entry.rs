use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    #[default]
    File,
    Folder,
    BrokenLink,
    /// A pipe, a socket or a device.
    Special,
}

/// What is at a path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    pub version: Version,
    /// On disk: its inode.
    pub inode: Option<u64>,
    /// On disk: the time of its last change of any kind, which no writer can put back.
    pub touched: Option<(i64, i64)>,
}

/// Tells a file's contents from those that it had at other times.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub size: u64,
    pub(crate) modified: Option<SystemTime>,
    /// An object's ETag without its quotes.
    pub(crate) tag: Option<String>,
}

impl Entry {
    pub(crate) fn of_kind(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }
}
