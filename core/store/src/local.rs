//! Files on disk.

use std::ffi::OsString;
use std::fs::{self, DirEntry, File, FileType, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::{Entry, Kind, Version};

/// A bare file name's parent is empty.
pub fn or_here(folder: &Path) -> &Path {
    if folder.as_os_str().is_empty() { Path::new(".") } else { folder }
}

fn kind(of: FileType) -> Kind {
    match () {
        _ if of.is_file() => Kind::File,
        _ if of.is_dir() => Kind::Folder,
        _ => Kind::Special,
    }
}

fn version(file: &Metadata) -> Version {
    Version { size: file.len(), modified: file.modified().ok(), tag: None }
}

pub fn entry(path: &Path) -> io::Result<Entry> {
    match path.metadata() {
        Ok(file) => Ok(Entry {
            kind: kind(file.file_type()),
            version: version(&file),
            inode: Some(file.ino()),
            touched: Some((file.ctime(), file.ctime_nsec())),
        }),
        Err(_) if path.is_symlink() => Ok(Entry::of_kind(Kind::BrokenLink)),
        Err(error) => Err(error),
    }
}

pub fn list(folder: &Path) -> io::Result<Vec<(OsString, Kind)>> {
    let describe = |listed: DirEntry| match listed.file_type()? {
        link if link.is_symlink() => Ok((listed.file_name(), entry(&listed.path())?.kind)),
        other => Ok((listed.file_name(), kind(other))),
    };
    or_here(folder).read_dir()?.map(|listed| describe(listed?)).collect()
}

pub fn open(path: &Path) -> io::Result<(File, Version)> {
    let file = File::open(path)?;
    let version = version(&file.metadata()?);
    Ok((file, version))
}

pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = or_here(path.parent().unwrap_or(Path::new("")));
    fs::create_dir_all(folder)?;
    // As for any new file, the umask decides who may read it.
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(io::Error::from)
}
