//! The ZeRO and distributed-checkpoint readers. The first byte chooses one file of the real samples, and the rest
//! replaces it or, in a DeepSpeed file, its pickle.

#![no_main]

mod consume;
mod scratch;

use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ckpt_audit_formats::{RankSet, Stack};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const SAMPLES: [&str; 4] = ["fsdp/step_1", "grid/step_1", "zero2/global_step2", "zero3/global_step2"];

/// Each file's name, its copy and its bytes, sorted by name.
static FILES: LazyLock<Vec<(String, PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    // Waking another thread would take longer than an input does.
    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap();
    let mut files = Vec::new();
    for sample in SAMPLES {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../support/stacks").join(sample);
        for entry in folder.read_dir().unwrap().map(Result::unwrap) {
            let name = format!("{sample}/{}", entry.file_name().display());
            let bytes = std::fs::read(entry.path()).unwrap();
            files.push((name.clone(), scratch::write(&name, &bytes), bytes));
        }
    }
    files.sort();
    files
});

fn with_pickle(original: &[u8], pickle: &[u8]) -> Vec<u8> {
    let mut old = ZipArchive::new(Cursor::new(original)).unwrap();
    let mut new = ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..old.len() {
        let entry = old.by_index_raw(index).unwrap();
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        if name.ends_with("data.pkl") {
            new.start_file(name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored)).unwrap();
            new.write_all(pickle).unwrap();
        } else {
            new.raw_copy_file(entry).unwrap();
        }
    }
    new.finish().unwrap().into_inner()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, bytes)) = input.split_first() else { return };
    let (name, path, original) = &FILES[usize::from(*choice) % FILES.len()];
    let (stack, folder) = (Stack::of(path).unwrap(), path.parent().unwrap());
    scratch::write(name, &if stack == Stack::DeepSpeed { with_pickle(original, bytes) } else { bytes.to_vec() });
    let files = FILES.iter().map(|(_, path, _)| path.clone()).filter(|path| path.starts_with(folder)).collect();
    consume::consume(&RankSet { stack, folder: folder.to_owned(), files, is_whole_folder: true }.open());
    scratch::write(name, original);
});
