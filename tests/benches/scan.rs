//! Times the whole `audit` process against a bare read of the same file, and against PyTorch.
//!
//! `cargo bench --bench scan` needs 5 GB of disk and of page cache. Set `PYTHON` to an interpreter that has torch and
//! safetensors to include PyTorch.

#[path = "../support/mod.rs"]
mod support;
mod timing;

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use ckpt_audit_scan::Kernel;
use ckpt_audit_sdk::Dtype;
use support::{Tensor, dict, safetensors_header, weight, write_pth, write_safetensors};
use timing::{GIB, ROUNDS, audit, bare_read, median, peak_memory, run, threads};

fn main() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (safetensors, pth) = (folder.path().join("model.safetensors"), folder.path().join("model.pth"));
    let kernels: Vec<_> =
        Kernel::available().iter().map(|kernel| kernel.name()).filter(|name| *name != "portable").collect();
    println!("4 GiB in the page cache, {} threads, medians of {ROUNDS}", threads());
    for dtype in [Dtype::F8E4M3Fn, Dtype::F32, Dtype::F16, Dtype::BF16] {
        write_safetensors(&safetensors, &layers(dtype, 4 * GIB));
        compare(&format!("{dtype} safetensors"), &safetensors, &kernels);
    }
    compare_cold("bfloat16 safetensors", &safetensors);
    std::fs::remove_file(&safetensors).unwrap();
    write_pth(&pth, &dict(layers(Dtype::BF16, 4 * GIB)));
    compare("bfloat16 .pth", &pth, &kernels);
    compare_cold("bfloat16 .pth", &pth);

    // Holes take no disk, and are read like any other bytes.
    let header = safetensors_header(&layers(Dtype::BF16, 40 * GIB));
    let mut sparse = File::create(&safetensors).unwrap();
    sparse.write_all(&header).and_then(|()| sparse.set_len(header.len() as u64 + 40 * GIB)).unwrap();
    println!("40 GiB sparse file: {} MiB of memory", peak_memory(&safetensors));

    let small: Vec<_> = (0..100_000).map(|at| (format!("layers.{at}.weight"), weight(&[4, 4]))).collect();
    write_safetensors(&safetensors, &small);
    write_pth(&pth, &dict(small));
    for (name, path) in [("safetensors", &safetensors), (".pth", &pth)] {
        let seconds = median((0..ROUNDS).map(|_| run(&mut audit(path)).0).collect());
        println!("100,000 small tensors, {name}: {seconds:.2} s");
    }
}

fn layers(dtype: Dtype, bytes: u64) -> Vec<(String, Tensor)> {
    let layer = weight(&[4096, 8192]).to(dtype);
    let layer = Tensor { pattern: layer.pattern[..4096].to_vec(), ..layer };
    (0..bytes / layer.byte_len()).map(|at| (format!("layers.{at}.weight"), layer.clone())).collect()
}

/// The disk's speed is the best of three ways to read the file.
fn compare_cold(name: &str, path: &Path) {
    let dd =
        |flags: &[&str]| run(Command::new("dd").arg(format!("if={}", path.display())).arg("status=none").args(flags)).0;
    let ways: [&dyn Fn() -> f64; 3] =
        [&|| bare_read(path, threads()), &|| bare_read(path, 16), &|| run(&mut audit(path)).0];
    let cold = |way: &dyn Fn() -> f64| (dd(&["iflag=nocache", "count=0"]), way()).1;
    // A virtual machine hands idle memory back to its host, which slows whatever fills the cache next. So the direct
    // reads, which leave it idle, come last, and the others take turns to go first.
    let mut times = [const { Vec::new() }; 3];
    for way in (0..3 * ROUNDS).flat_map(|round| (round..round + 3).map(|turn| turn % 3)) {
        times[way].push(cold(ways[way]));
    }
    let [few, many, scan] = times.map(median);
    let direct = median((0..ROUNDS).map(|_| cold(&|| dd(&["iflag=direct", "bs=16M"]))).collect());
    let share = 100.0 * few.min(many).min(direct) / scan;
    println!(
        "{name}, cold: bare read {few:.2} s, by 16 threads {many:.2} s, direct {direct:.2} s; audit {scan:.2} s, {share:.0}% of the disk"
    );
}

fn compare(name: &str, path: &Path, kernels: &[&str]) {
    File::open(path).unwrap().sync_all().unwrap();
    let (mut bare, mut scans) = (Vec::new(), vec![Vec::new(); kernels.len()]);
    for _ in 0..ROUNDS {
        bare.push(bare_read(path, threads()));
        kernels
            .iter()
            .zip(&mut scans)
            .for_each(|(kernel, times)| times.push(run(audit(path).env("AUDIT_KERNEL", kernel)).0));
    }
    let (bare, scans): (_, Vec<_>) = (median(bare), scans.into_iter().map(median).collect());
    print!("{name}: bare read {bare:.3} s");
    kernels
        .iter()
        .zip(&scans)
        .for_each(|(kernel, scan)| print!("; {kernel} {scan:.3} s, {:.2}x the read", scan / bare));
    if let (Some(python), Some(scan)) = (std::env::var_os("PYTHON"), scans.first()) {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/benches/scan_torch.py");
        let times = ["aminmax", "sum", "aminmax", "sum"]
            .map(|method| run(Command::new(&python).arg(script).arg(path).arg(method)).0);
        let fastest = times.into_iter().fold(f64::INFINITY, f64::min);
        print!("; PyTorch {fastest:.2} s, {:.1}x audit", fastest / scan);
    }
    println!("; {} MiB of memory", peak_memory(path));
}
