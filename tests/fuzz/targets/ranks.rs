//! The readers of rank files. The first byte chooses one file of the real samples, and the rest replaces it or, in a
//! file of `torch.save`, its pickle.

#![no_main]

mod consume;
mod scratch;

use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ckpt_audit_formats::{RankPattern, RankSet, Stack, open};
use zip::read::{ArchiveOffset, Config};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// Each file's name, its copy and its bytes, sorted by name.
static FILES: LazyLock<Vec<(String, PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    // Waking another thread would take longer than an input does.
    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../support/stacks");
    let mut files = Vec::new();
    for path in walkdir::WalkDir::new(&root).min_depth(2).into_iter().map(|entry| entry.unwrap().into_path()) {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        if path.is_file() && !name.starts_with("single/") && !name.starts_with('_') && !name.ends_with("latest") {
            let bytes = std::fs::read(path).unwrap();
            files.push((name.clone(), scratch::write(&name, &bytes), bytes));
        }
    }
    files.sort();
    files
});

fn with_pickle(original: &[u8], pickle: &[u8]) -> Vec<u8> {
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut old = ZipArchive::with_config(config, Cursor::new(original)).unwrap();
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
    let folder = Stack::folder_of(path);
    scratch::write(name, &if name.ends_with(".pt") { with_pickle(original, bytes) } else { bytes.to_vec() });
    let files: Vec<_> = FILES.iter().map(|(_, path, _)| path.clone()).filter(|path| path.starts_with(folder)).collect();
    if let Some(stack) = Stack::of(path) {
        consume::consume(&RankSet { stack, folder: folder.to_owned(), files, is_whole_folder: true }.open());
    } else if let Some((pattern, _)) = RankPattern::of(&open(path)) {
        let ranks = files.iter().filter_map(|path| Some((pattern.rank_of(path)?, open(path))));
        consume::consume(&[pattern.join(ranks.collect(), true).unwrap()]);
    }
    scratch::write(name, original);
});
