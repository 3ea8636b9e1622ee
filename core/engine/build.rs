//! Lists the Python package's files, so that the binary can give them to a Python that does not have it installed.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR").unwrap()).join("../python");
    println!("cargo::rerun-if-changed={}", root.display());
    let mut list = String::new();
    for entry in walkdir::WalkDir::new(&root).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "py" || extension == "txt") {
            writeln!(list, "({:?}, include_str!({path:?})),", path.strip_prefix(&root).unwrap()).unwrap();
        }
    }
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("package.rs"), format!("&[{list}]")).unwrap();
}
