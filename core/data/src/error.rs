use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Why the data, or a model file that it needs, could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{}: {place}{cause}", path.display())]
pub struct Error {
    path: PathBuf,
    place: String,
    cause: String,
}

impl Error {
    pub(crate) fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.to_owned(), place: String::new(), cause: cause.to_string() }
    }

    pub(crate) fn at_line(path: &Path, line: u64, cause: impl Display) -> Self {
        Self { place: format!("line {line}: "), ..Self::new(path, cause) }
    }

    pub(crate) fn at_row(path: &Path, row: u64, cause: impl Display) -> Self {
        Self { place: format!("row {row}: "), ..Self::new(path, cause) }
    }
}
