//! Lists and reads files, on disk or in an object store. A URL is a path like any other.
//!
//! A store is reached only once the command line has [admitted](admit) a URL in it. A name that was read from a file
//! must be looked up with [`is_found`], so that no file can send the program to the network.

#![forbid(unsafe_code)]

mod entry;
mod file;
mod local;
mod readers;
mod remote;

pub use entry::{Entry, Kind, Version};
pub use file::{OpenFile, Section, changed};
pub use readers::{with_readers, with_readers_of};
pub use remote::{admit, as_typed, hub_home, take_failures, variables_for};

use std::io;
use std::path::{Path, PathBuf};

/// Whether a path begins with a scheme, such as `s3://`.
pub fn is_url(path: &Path) -> bool {
    remote::scheme(path).is_some()
}

/// What is at a path, through any links. A store is asked once, so that a whole run sees one version.
pub fn entry(path: &Path) -> io::Result<Entry> {
    if is_url(path) { remote::find(path)?.entry() } else { local::entry(path) }
}

/// A folder's entries, in the order of their names.
pub fn list(folder: &Path) -> io::Result<Vec<(PathBuf, Kind)>> {
    let mut names = if is_url(folder) { remote::find(folder)?.list() } else { local::list(folder) }?;
    names.sort_unstable();
    Ok(names.into_iter().map(|(name, kind)| (folder.join(name), kind)).collect())
}

/// The paths in a folder, and none if it is no folder.
pub fn paths_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    list(folder).unwrap_or_default().into_iter().map(|(path, _)| path)
}

pub fn is_file(path: &Path) -> bool {
    entry(path).is_ok_and(|entry| entry.kind == Kind::File)
}

pub fn is_folder(path: &Path) -> bool {
    entry(path).is_ok_and(|entry| entry.kind == Kind::Folder)
}

pub fn exists(path: &Path) -> bool {
    entry(path).is_ok_and(|entry| entry.kind != Kind::BrokenLink)
}

/// Whether anything has the name, even a link to nothing.
pub fn is_taken(path: &Path) -> bool {
    entry(path).is_ok()
}

/// Whether `path` exists, which was made of a `name` from a file. If that is a URL, it does not.
pub fn is_found(name: &str, path: &Path) -> bool {
    !is_url(name.as_ref()) && exists(path)
}

/// The one spelling of a path that exists.
pub fn canonical(path: &Path) -> Option<PathBuf> {
    match is_url(path) {
        true => remote::find(path).ok().filter(|place| place.entry().is_ok()).map(|place| place.path()),
        false => local::or_here(path).canonicalize().ok(),
    }
}

/// Writes a file whole or not at all, and makes its folder.
pub fn write(path: &Path, contents: Vec<u8>) -> io::Result<()> {
    if is_url(path) { remote::find(path)?.write(contents) } else { local::write(path, &contents) }
}
