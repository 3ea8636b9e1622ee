//! Tells whether the data is still what was opened.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::table::shards;

/// The state of a data file, or of each shard of a folder, at one moment.
pub struct Stamp {
    path: PathBuf,
    files: Vec<Option<[i64; 4]>>,
}

impl Stamp {
    pub fn of(path: &Path) -> Self {
        let files = if path.is_dir() { shards(path).unwrap_or_default().1 } else { vec![path.to_owned()] };
        // A writer can put the time of modification back, and not that of the change.
        let state = |file: Metadata| [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()];
        Self { path: path.to_owned(), files: files.iter().map(|file| file.metadata().ok().map(state)).collect() }
    }

    /// What a read gave, unless the data has changed: then neither its rows nor its faults are those of the file.
    pub fn vouch_for<T>(&self, read: Result<T, Error>) -> Result<T, Error> {
        if Self::of(&self.path).files == self.files {
            return read;
        }
        Err(Error::new(&self.path, "it changed while it was being read; wait for its writer to finish, then run again"))
    }
}
