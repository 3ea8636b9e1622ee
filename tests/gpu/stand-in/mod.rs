//! The stand-in driver, for the tests of any crate.

#![allow(dead_code, reason = "each crate uses a part")]

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Set in the process that runs a test on the stand-in.
const INSIDE: &str = "STAND_IN_TEST";

/// The folder to put on `LD_LIBRARY_PATH`. The driver is built once for all test binaries.
pub static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::current_exe().unwrap().with_file_name("stand-in");
    let lock = File::create(folder.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let above = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let script = above.map(|root| root.join("tests/gpu/stand-in/build")).find(|script| script.exists()).unwrap();
    let built = Command::new(script).arg(&folder).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    folder
});

pub fn is_inside() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// Runs the calling test again on a stand-in of this compute capability. The loader reads its path only as a process
/// starts, and the stand-in ends a process that misuses it.
pub fn run_this_test(capability: u32) {
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&name, "--exact", "--nocapture"]).env(INSIDE, "1").env("LD_LIBRARY_PATH", &*DRIVER);
    let ran = command.env("STAND_IN_CAPABILITY", capability.to_string()).output().unwrap();
    let [stdout, stderr] = [&ran.stdout, &ran.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(stdout.contains("ok. 1 passed"), "on a GPU of capability {capability}, {}:\n{stderr}", ran.status);
}

/// Compares a crate's printed kernels with the file that holds them, or with `UPDATE_KERNELS` set, writes that.
pub fn assert_source_is_current(file: &str, source: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
    if std::env::var_os("UPDATE_KERNELS").is_some() {
        std::fs::write(&path, source).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == source, "{file} is stale; run .ci/cuda --write");
}
