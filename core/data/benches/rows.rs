//! 1 GB of tokenized JSON Lines through the label-mask plugin, against a Python loop that only parses it, and
//! then the same rows as Parquet and as an Arrow stream.
//!
//! `cargo bench --bench rows [-- MEGABYTES]`; the files are written to the temporary folder, and read from the page cache.

use std::error::Error;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, ListArray, RecordBatch, RecordBatchWriter};
use arrow_ipc::writer::StreamWriter;
use ckpt_audit_data::Dataset;
use ckpt_audit_label_mask::LabelMask;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Handle, Session, Supplier};
use ckpt_audit_sdk::{Dtype, IGNORE_INDEX, Recipe, Role, Row, Stats, Tensor};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

/// As in `audit`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// As `datasets` writes them.
const ROWS_IN_BATCH: usize = 1000;
const VOCABULARY: u64 = 49_152;
const END_TOKEN: i64 = 2;
const RUNS: usize = 3;
/// Names the file that a process is to measure.
const ALONE: &str = "ROWS_BENCH_FILE";
const PYTHON_LOOP: &str = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)";

struct Host(Dataset);

impl Supplier for Host {
    fn stored(&self, _: usize, _: u64, _: &mut [u8]) -> Result<(), String> {
        Err("the benchmark has no stored tensor".to_owned())
    }

    fn floats(&self, _: usize, _: u64, out: &mut [f32]) -> Result<(), String> {
        out.fill(0.02);
        Ok(())
    }

    fn rows(&self, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String> {
        self.0.rows(&|_| {}, visit).map_err(|error| error.to_string())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    if let Some(path) = std::env::var_os(ALONE) {
        let mut times = (0..RUNS).map(|_| time(|| audit(path.as_ref()))).collect::<Result<Vec<_>, _>>()?;
        times.sort_by(f64::total_cmp);
        print!("{} {}", times[RUNS / 2], peak_memory());
        return Ok(());
    }
    let wanted: usize = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(1000);
    for mean_tokens in [512, 32] {
        let file = tempfile::NamedTempFile::new()?;
        let (rows, bytes) = write_json(file.path(), mean_tokens, wanted * 1_000_000)?;
        let (megabytes, (ours, memory)) = (bytes as f64 / 1e6, measure(file.path())?);
        println!("{megabytes:.0} MB in rows of about {mean_tokens} tokens");
        println!("  label-mask  {ours:.2} s, {:.0} MB/s, peak memory {memory}", megabytes / ours);
        match time(|| python(file.path())) {
            Ok(theirs) => println!("  Python      {theirs:.2} s, {:.1} times as long", theirs / ours),
            Err(cause) => println!("  Python      not measured: {cause}"),
        }

        let schema = columns(&[]).schema();
        let snappy = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let report = |name: &str| {
            let ((seconds, memory), size) = (measure(file.path())?, file.path().metadata()?.len() as f64 / 1e6);
            let ratio = seconds / ours;
            println!(
                "  {name:<10}  {seconds:.2} s for {size:.0} MB, {ratio:.2} times as long as JSON, peak memory {memory}"
            );
            Ok::<_, Box<dyn Error>>(())
        };
        write_table(StreamWriter::try_new_buffered(File::create(file.path())?, &schema)?, mean_tokens, rows)?;
        report("Arrow")?;
        write_table(ArrowWriter::try_new(File::create(file.path())?, schema, Some(snappy))?, mean_tokens, rows)?;
        report("Parquet")?;
    }
    Ok(())
}

/// The median time and the peak memory, in a process that holds nothing from writing the file.
fn measure(path: &Path) -> Result<(f64, String), Box<dyn Error>> {
    let ran = Command::new(std::env::current_exe()?).env(ALONE, path).output()?;
    let said = String::from_utf8(ran.stdout)?;
    let (seconds, memory) = said.split_once(' ').ok_or_else(|| String::from_utf8_lossy(&ran.stderr).into_owned())?;
    Ok((seconds.parse()?, memory.to_owned()))
}

fn time(work: impl Fn() -> Result<(), Box<dyn Error>>) -> Result<f64, Box<dyn Error>> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn audit(path: &Path) -> Result<(), Box<dyn Error>> {
    let host = Host(Dataset::open(path, &[], &Recipe::default())?);
    let mut embedding = Tensor::default();
    (embedding.name, embedding.shape) = ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, 576]);
    (embedding.dtype, embedding.role, embedding.stats) = (Dtype::F32, Role::Weight, Some(Stats::default()));
    let mut data = host.0.info();
    data.eos = vec![END_TOKEN];
    let tables = Tables { tensors: vec![embedding], data: Some(data), ..Tables::default() };
    let outcome = Session::new(&tables, &host).check(&Handle::linked::<LabelMask>()?, &[]);
    match (&outcome.failure, &outcome.supply_failure, &outcome.findings[..], &outcome.skipped[..]) {
        (None, None, [], []) => Ok(()),
        _ => Err(format!("the rows are healthy, but: {outcome:?}").into()),
    }
}

fn python(path: &Path) -> Result<(), Box<dyn Error>> {
    let status = Command::new("python3").args(["-c", PYTHON_LOOP]).arg(path).status()?;
    if status.success() { Ok(()) } else { Err(status.to_string().into()) }
}

/// Ids, a mask and labels for a masked prompt, an answer and the end token.
fn make_rows(mean_tokens: u64) -> impl Iterator<Item = [Vec<i64>; 3]> {
    let mut state = 1u64;
    let mut below = move |bound: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % bound
    };
    std::iter::repeat_with(move || {
        let length = (mean_tokens / 2 + below(mean_tokens)) as usize;
        // Low ids are the common ones, so numbers vary in length as they do in real data.
        let mut ids: Vec<_> = (0..length).map(|_| 3 + (below(VOCABULARY - 3) >> below(10)) as i64).collect();
        ids[length - 1] = END_TOKEN;
        let mut labels = ids.clone();
        labels[..length / 3].fill(IGNORE_INDEX);
        [ids, vec![1; length], labels]
    })
}

/// Rows as `json.dumps` writes them, up to this size. Returns how many, and their bytes.
fn write_json(path: &Path, mean_tokens: u64, size: usize) -> std::io::Result<(usize, usize)> {
    let (mut out, mut rows, mut written) = (BufWriter::new(File::create(path)?), 0, 0);
    for [ids, mask, labels] in make_rows(mean_tokens) {
        let line = format!("{{\"input_ids\": {ids:?}, \"attention_mask\": {mask:?}, \"labels\": {labels:?}}}\n");
        out.write_all(line.as_bytes())?;
        (rows, written) = (rows + 1, written + line.len());
        if written >= size {
            break;
        }
    }
    out.into_inner()?.sync_all().map(|()| (rows, written))
}

fn write_table(mut out: impl RecordBatchWriter, mean_tokens: u64, count: usize) -> Result<(), Box<dyn Error>> {
    let mut rows = make_rows(mean_tokens).take(count);
    for _ in 0..count.div_ceil(ROWS_IN_BATCH) {
        out.write(&columns(&Vec::from_iter(rows.by_ref().take(ROWS_IN_BATCH))))?;
    }
    Ok(out.close()?)
}

fn columns(rows: &[[Vec<i64>; 3]]) -> RecordBatch {
    let columns = ["input_ids", "attention_mask", "labels"].into_iter().enumerate().map(|(at, name)| {
        let lists = rows.iter().map(|row| Some(row[at].iter().map(|&id| Some(id as i32))));
        (name, Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists)) as ArrayRef)
    });
    RecordBatch::try_from_iter(columns).expect("the columns have one length")
}

fn peak_memory() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
    kibibytes.map_or_else(|| "unknown".to_owned(), |size: u64| format!("{} MiB", size >> 10))
}
