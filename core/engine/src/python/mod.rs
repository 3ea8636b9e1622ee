//! The Python package that the binary carries, and a Python process that runs it.

mod link;

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub use link::Link;
use tempfile::TempDir;

const PACKAGE: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/package.rs"));

const ON_THE_PATH: &str = "python3";

/// The one that the wheel was installed into, which lies beside the binary, or else the one on the `PATH`.
pub fn usual() -> PathBuf {
    let beside = std::env::current_exe().map(|binary| binary.with_file_name(ON_THE_PATH));
    beside.ok().filter(|python| python.exists()).unwrap_or(ON_THE_PATH.into())
}

/// A new folder that only this user can read. Its `python` holds the package, and `entry` of that as `name`.
pub fn unpack(entry: &str, name: &str) -> Result<TempDir, String> {
    let write = || -> io::Result<TempDir> {
        let private = fs::Permissions::from_mode(0o700);
        let temporary = std::path::absolute(std::env::temp_dir())?;
        let folder = tempfile::Builder::new().prefix("audit-").permissions(private).tempdir_in(temporary)?;
        let root = folder.path().join("python");
        for (path, text) in PACKAGE {
            fs::create_dir_all(root.join(Path::new(path).parent().unwrap_or(&root)))?;
            fs::write(root.join(path), text)?;
        }
        fs::copy(root.join("ckpt_audit").join(entry), root.join(name))?;
        Ok(folder)
    };
    write().map_err(|error| format!("cannot write to {}: {error}; set TMPDIR", std::env::temp_dir().display()))
}
