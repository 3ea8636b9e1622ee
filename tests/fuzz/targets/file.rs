//! Every format of one file: pickles with the PyTorch, NumPy and Paddle readers on them, safetensors, GGUF,
//! `.npy`, `.npz` and shard indexes. The first byte chooses what the rest is, since few mutations of a zip archive leave it whole.

#![no_main]

mod consume;
mod scratch;

use std::io::{Cursor, Write};

use ckpt_audit_formats::{json, open, shards};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

fn archive(method: CompressionMethod, entries: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        zip.start_file(name, SimpleFileOptions::default().compression_method(method)).unwrap();
        zip.write_all(&bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, bytes)) = input.split_first() else { return };
    let file = match choice % 6 {
        0 => open(&scratch::write("a.pth", bytes)),
        1 => open(&scratch::write("a.pdopt", bytes)),
        2 => {
            let storages = (0..8).map(|key| (format!("a/data/{key}"), vec![key; 512]));
            let entries = storages.chain([("a/data.pkl".to_owned(), bytes.to_vec())]);
            open(&scratch::write("a.pth", &archive(CompressionMethod::Stored, entries)))
        }
        3 => open(&scratch::write("a.npz", &archive(CompressionMethod::Deflated, [("a.npy".into(), bytes.to_vec())]))),
        // A safetensors header, with its length and some data.
        4 => open(&scratch::write("a.safetensors", &[&bytes.len().to_le_bytes(), bytes, &[1; 64]].concat())),
        _ => {
            let mut index = json::open(&scratch::write("model.safetensors.index.json", bytes));
            for name in shards::named_by(&index) {
                assert!(!name.starts_with('/') && name.split('/').all(|part| part != ".."), "{name}");
                shards::ShardName::parse(&name);
            }
            shards::compare_with_index(&mut index, &[]);
            index
        }
    };
    consume::consume(&[file]);
});
