//! Times the whole `audit` process on what training stacks write, against a bare read of the same files.
//!
//! `cargo bench --bench stacks` needs 5 GB of disk and of page cache. `LAYERS` sets the size, and is 24 by default.

#[path = "../support/mod.rs"]
mod support;
mod timing;

use std::fs::File;
use std::path::{Path, PathBuf};

use ckpt_audit_sdk::Dtype;
use support::stacks::{Chunk, Zero, write_distributed, write_pdparams};
use support::{Tensor, tensor, weight};
use timing::{GIB, ROUNDS, audit, bare_read, median, peak_memory, run, threads};

const WORLD: u64 = 8;

fn main() {
    let layers = std::env::var("LAYERS").map_or(24, |layers| layers.parse().unwrap());
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let folder = scratch.path().join("save");
    println!("{WORLD} ranks, in the page cache, {} threads, medians of {ROUNDS}", threads());
    // These come first: a child is charged with this process's memory, which writing the others raises.
    for protocol in [4, 2] {
        std::fs::create_dir(&folder).unwrap();
        write_pdparams(&folder.join("model_state.pdparams"), protocol, &decoder(layers));
        compare(&format!(".pdparams, protocol {protocol}"), &folder);
    }

    for stage in [2, 3] {
        let module = decoder(layers).into_iter().map(|(name, weight)| (name, weight.to(Dtype::BF16))).collect();
        Zero::new(stage, WORLD, module).write(&folder, |kind, _, length| state(kind, &[length]));
        compare(&format!("ZeRO-{stage}"), &folder);
    }

    let mut tensors = Vec::new();
    for (name, Tensor { shape, .. }) in decoder(layers) {
        for kind in ["weight", "exp_avg", "exp_avg_sq"] {
            let share = [&[shape[0] / WORLD], &shape[1..]].concat();
            let chunk = |rank: u64| Chunk {
                file: format!("__{rank}_0.distcp"),
                origin: [rank * share[0], 0][..shape.len()].to_vec(),
                values: state(kind, &share),
            };
            let name = if kind == "weight" { name.clone() } else { format!("optimizer.{name}.{kind}") };
            tensors.push((name, shape.clone(), (0..WORLD).map(chunk).collect()));
        }
    }
    write_distributed(&folder, &tensors);
    drop(tensors);
    compare("torch.distributed.checkpoint", &folder);
}

/// The weights of a decoder of width 1,024: 13.6 million parameters a layer.
fn decoder(layers: u64) -> Vec<(String, Tensor)> {
    let matrices = [("q", 1024), ("k", 1024), ("v", 1024), ("o", 1024), ("gate", 3072), ("up", 3072), ("down", 3072)];
    let layer = |at: u64| {
        let matrices = matrices.map(|(name, rows)| (format!("layers.{at}.{name}.weight"), state("", &[rows, 1024])));
        let norms = [1, 2].map(|norm| (format!("layers.{at}.norm{norm}.weight"), state("", &[1024])));
        matrices.into_iter().chain(norms)
    };
    (0..layers).flat_map(layer).collect()
}

fn state(kind: &str, shape: &[u64]) -> Tensor {
    let values = weight(&[4096]).pattern.into_iter();
    tensor(shape, &values.map(|value| if kind == "exp_avg_sq" { value * value } else { value }).collect::<Vec<_>>())
}

/// Measures the folder, and removes it.
fn compare(name: &str, folder: &Path) {
    let files: Vec<PathBuf> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.iter().for_each(|file| File::open(file).unwrap().sync_all().unwrap());
    let size = files.iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() as f64 / GIB as f64;
    let round = |_| (files.iter().map(|file| bare_read(file, threads())).sum::<f64>(), run(&mut audit(folder)).0);
    let (bare, scans): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    let (bare, scan, memory) = (median(bare), median(scans), peak_memory(folder));
    let ratio = scan / bare;
    println!(
        "{name}, {size:.2} GiB: bare read {bare:.3} s; audit {scan:.3} s, {ratio:.2}x the read; {memory} MiB of memory"
    );
    std::fs::remove_dir_all(folder).unwrap();
}
