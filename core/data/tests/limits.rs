//! Rows that are very long, and files that change while they are read.

mod support;

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use ckpt_audit_data::Dataset;
use ckpt_audit_sdk::Recipe;
use serde_json::json;
use support::Model;
use tempfile::TempDir;

#[test]
fn a_long_text_gets_the_ids_that_one_call_gives() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../checkpoints/tiny-llama/tokenizer.json");
    let byte_level: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    // As Llama 2's: the whole text is one word, and gains a space at its start.
    let one_word = json!({
        "normalizer": {"type": "Prepend", "prepend": " "},
        "model": {"type": "BPE", "vocab": {" ": 0, "a": 1, " a": 2, "aa": 3, "aaaa": 4}, "merges": [[" ", "a"], ["a", "a"], ["aa", "aa"]]},
    });
    let prose: String = (0..30_000).map(|n| format!("The door {n} is  red.\n\n南京 😀 ")).collect();
    for (tokenizer, text) in [(byte_level, prose), (one_word, "a".repeat(1_100_001))] {
        let whole =
            tokenizers::Tokenizer::from_bytes(tokenizer.to_string()).unwrap().encode_fast(&*text, true).unwrap();
        let model = Model::bare().file("tokenizer.json", tokenizer.to_string());
        let (ids, _) = model.read(json!({"text": text}).to_string()).unwrap().remove(0).1.remove(0);
        assert!(text.len() > 1 << 20 && ids.into_iter().eq(whole.get_ids().iter().map(|&id| i64::from(id))));
    }
}

#[test]
fn a_row_that_would_not_fit_in_memory_is_refused() {
    let model = Model::with_tokenizer();
    model.refuses(format!("{{\"text\": \"{}\"}}", "hi ".repeat(11 << 20)), "limit of 32 MiB");
    model.refuses(format!("{{\"text\": \"hi\", \"pixels\": [{}0]}}", "0,".repeat(5 << 20)), "4194304 values");
    let data = model.open(json!({"input_ids": vec![6; 300_000]}).to_string()).unwrap();
    assert!(data.show(1).unwrap_err().to_string().contains("tokens that can be shown"));
}

#[test]
fn data_that_changes_while_it_is_read_is_refused() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tables");
    let changes: [fn(&Path, Vec<u8>); 4] = [
        |path, bytes| fs::write(path, bytes.repeat(2)).unwrap(),
        |path, bytes| fs::write(path, &bytes[..10]).unwrap(),
        |path, bytes| {
            fs::write(path.with_extension("new"), bytes).and(fs::rename(path.with_extension("new"), path)).unwrap()
        },
        |path, _| fs::remove_file(path).unwrap(),
    ];
    let files = ["tokens.jsonl", "tokens.gzip.parquet", "tokens.lz4.feather", "tokens.npz"].map(|name| (name, name));
    for (name, given) in files.into_iter().chain([("tokens.gzip.parquet", "")]) {
        for change in changes {
            let (folder, bytes) = (TempDir::new().unwrap(), fs::read(samples.join(name)).unwrap());
            fs::write(folder.path().join(name), &bytes).unwrap();
            let data = Dataset::open(&folder.path().join(given), &[], &Recipe::default()).unwrap();
            let mut pending = Some(bytes);
            let read = data.rows(&|_| {}, &mut |_| {
                pending.take().into_iter().for_each(|bytes| change(&folder.path().join(name), bytes));
                ControlFlow::Continue(())
            });
            assert!(read.unwrap_err().to_string().contains("changed while it was being read"), "{name}");
        }
    }
}
