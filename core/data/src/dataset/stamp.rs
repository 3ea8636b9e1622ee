//! Tells whether the data is still what was opened.

use std::path::{Path, PathBuf};

use ckpt_audit_store as store;

use crate::Error;
use crate::table::shards;

/// The state of a data file, or of each shard of a folder, at one moment.
pub struct Stamp {
    path: PathBuf,
    files: Vec<Option<store::Entry>>,
}

impl Stamp {
    pub fn of(path: &Path) -> Self {
        let files = if store::is_folder(path) { shards(path).unwrap_or_default().1 } else { vec![path.to_owned()] };
        Self { path: path.to_owned(), files: files.iter().map(|file| store::entry(file).ok()).collect() }
    }

    /// What a read gave, unless the data has changed: then neither its rows nor its faults are those of the file.
    pub fn vouch_for<T>(&self, read: Result<T, Error>) -> Result<T, Error> {
        if Self::of(&self.path).files == self.files {
            return read;
        }
        Err(Error::new(&self.path, "it changed while it was being read; wait for its writer to finish, then run again"))
    }
}
