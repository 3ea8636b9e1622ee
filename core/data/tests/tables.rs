//! Parquet, Arrow and NumPy, as `tables/make_tables.py` has the real libraries write them.

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, ListArray, NullArray, RecordBatch};
use arrow_ipc::writer::StreamWriter;
use parquet::arrow::ArrowWriter;
use support::Model;
use tempfile::TempDir;

const FILES: [&str; 12] = [
    "tokens.datasets.parquet",
    "tokens.gzip.parquet",
    "tokens.lz4.feather",
    "tokens.npz",
    "tokens.objects.npz",
    "chat.npz",
    "votes.npz",
    "votes.checksums.parquet",
    "chat.pandas.parquet",
    "chat.json-feature.parquet",
    "mixed.zstd.arrow",
    "mixed.brotli.parquet",
];
const SHARDS: [&str; 2] = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"];

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tables").join(name)
}

/// A folder with these samples under new names.
fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, source) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::copy(sample(source), path).unwrap();
    }
    folder
}

#[track_caller]
fn assert_refused(folder: &TempDir, words: &str) {
    let message = Model::bare().read_path(folder.path()).unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

fn stream(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn ids(rows: impl IntoIterator<Item = Vec<Option<i32>>>) -> RecordBatch {
    let column = ListArray::from_iter_primitive::<Int32Type, _, _>(rows.into_iter().map(Some));
    RecordBatch::try_from_iter([("input_ids", Arc::new(column) as ArrayRef)]).unwrap()
}

#[test]
fn every_container_gives_the_rows_that_json_gives() {
    let model = Model::with_tokenizer();
    for name in FILES.into_iter().chain(["tokens.dict", "tokens.dict/train"]) {
        let wanted = model.read_path(&sample(&format!("{}.jsonl", name.split('.').next().unwrap()))).unwrap();
        assert!(wanted.len() > 1 && !wanted[1].1.is_empty());
        assert_eq!(model.read_path(&sample(name)).unwrap(), wanted, "{name}");
    }
}

#[test]
fn rows_across_batches_arrive_once_and_in_order() {
    let batch = ids((0..40_000).map(|id| vec![Some(id)]));
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    let (model, wanted) =
        (Model::bare(), Vec::from_iter((0..40_000).map(|id| (id as u64 + 1, vec![(vec![id], vec![id])]))));
    for file in [stream(&batch), writer.into_inner().unwrap()] {
        assert!(model.read(&file).unwrap() == wanted);
        assert_eq!(model.open(file).unwrap().show(39_000).unwrap().sequences[0].tokens[0].id, 38_999);
    }
}

#[test]
fn faults_name_their_row() {
    let model = Model::bare();
    model.refuses(stream(&ids([vec![Some(1)], vec![None]])), "row 2: `input_ids` holds null");
    model.refuses(stream(&ids([])), "it is empty");
    let nulls = RecordBatch::try_from_iter([("text", Arc::new(NullArray::new(1 << 20)) as ArrayRef)]).unwrap();
    model.refuses(stream(&nulls), "rows but no values");
    model.refuses(stream(&ids([vec![Some(1)]])).repeat(2), "its rows end at byte");
}

#[test]
fn no_cut_passes_and_no_changed_byte_panics() {
    let model = Model::bare();
    for name in ["tokens.gzip.parquet", "tokens.lz4.feather", "tokens.dict/train/data-00000-of-00002.arrow"] {
        let whole = fs::read(sample(name)).unwrap();
        let mut refused = 0;
        for at in (0..whole.len()).step_by(3) {
            assert!(model.read(&whole[..at]).is_err(), "{name} cut at {at}");
            let mut changed = whole.clone();
            changed[at] ^= [0x7f, 0xff][at % 2];
            refused += usize::from(model.read(changed).is_err());
        }
        assert!(refused > 50, "{name}");
    }
}

#[test]
fn a_changed_value_fails_its_checksum() {
    for (name, value) in [("votes.checksums.parquet", &b" yes"[..]), ("tokens.objects.npz", b"\x9c\xff\xff\xff")] {
        let mut bytes = fs::read(sample(name)).unwrap();
        let at = bytes.windows(value.len()).position(|it| it == value).unwrap();
        bytes[at] ^= 1;
        Model::with_tokenizer().refuses(bytes, "checksum");
    }
}

#[test]
fn a_folder_of_shards_gives_its_training_split() {
    let (five, other) = ("tokens.gzip.parquet", "chat.pandas.parquet");
    let count = |files: &[(&str, &str)]| Model::bare().read_path(folder(files).path()).unwrap().last().unwrap().0;
    let shards = [("data/train-00000-of-00002.parquet", five), ("data/train-00001-of-00002.parquet", five)];
    assert_eq!(count(&[shards[0], shards[1], ("data/test-00000-of-00001.parquet", other)]), 10);
    assert_eq!(count(&[("part-0.parquet", five), ("cache-1f.arrow", other), ("._part-0.parquet", other)]), 5);
    assert_refused(&folder(&shards[..1]), "1 of 2 shards");
    assert_refused(&folder(&[("test.parquet", five), ("dev.parquet", five)]), "several splits");
    assert_refused(&folder(&[("rows.jsonl", "tokens.jsonl")]), "no Parquet or Arrow file");
}

#[test]
fn a_saved_folder_must_be_whole_and_keep_to_itself() {
    let saved = folder(&[("state.json", "tokens.dict/train/state.json"), (SHARDS[0], "tokens.gzip.parquet")]);
    assert_refused(&saved, &format!("{}, which is missing", SHARDS[1]));
    fs::write(saved.path().join(SHARDS[1]), "version https://git-lfs.github.com/spec/v1").unwrap();
    assert_refused(&saved, "git lfs pull");
    fs::write(saved.path().join("state.json"), r#"{"_data_files": [{"filename": "../a.arrow"}]}"#).unwrap();
    assert_refused(&saved, "lies outside its folder");
    fs::write(saved.path().join("dataset_dict.json"), r#"{"splits": ["a", "b"]}"#).unwrap();
    assert_refused(&saved, "no one split is `train` (a, b)");
}
