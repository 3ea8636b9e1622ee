//! The readers take paths, so each input is written to a folder of this process's own.

use std::path::PathBuf;
use std::sync::LazyLock;

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::temp_dir().join(format!("audit-fuzz-{}", std::process::id()));
    std::fs::create_dir_all(&folder).unwrap();
    folder
});

pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = FOLDER.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    // Some file systems flush a file that is truncated and written again.
    _ = std::fs::remove_file(&path);
    std::fs::write(&path, bytes).unwrap();
    path
}
