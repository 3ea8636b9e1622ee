//! What the benchmarks measure with.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use wait4::Wait4;

pub const GIB: u64 = 1 << 30;
pub const ROUNDS: usize = 7;

pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// `pread` into a 256 KiB buffer on each thread, and nothing else.
pub fn bare_read(path: &Path, threads: usize) -> f64 {
    const BUFFER: usize = 256 << 10;
    const SHARE: u64 = 8 << 20;
    let (start, next) = (Instant::now(), AtomicU64::new(0));
    let work = || {
        let (file, mut buffer) = (File::open(path).unwrap(), vec![0; BUFFER + 4096]);
        let aligned = buffer.as_ptr().addr().wrapping_neg() % 4096;
        loop {
            let first = next.fetch_add(SHARE, Ordering::Relaxed);
            for offset in (first..first + SHARE).step_by(BUFFER) {
                if file.read_at(&mut buffer[aligned..][..BUFFER], offset).unwrap() == 0 {
                    return;
                }
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    start.elapsed().as_secs_f64()
}

pub fn audit(path: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_audit"));
    command.arg(path);
    command
}

/// A child starts out charged with this process's peak, so reset that first.
pub fn peak_memory(path: &Path) -> u64 {
    _ = std::fs::write("/proc/self/clear_refs", "5");
    run(&mut audit(path)).1 >> 20
}

/// Seconds, and peak resident bytes.
#[allow(clippy::zombie_processes, reason = "wait4 reaps it")]
pub fn run(command: &mut Command) -> (f64, u64) {
    let start = Instant::now();
    let usage = command.stdout(Stdio::null()).spawn().unwrap().wait4().unwrap();
    assert!(usage.status.success(), "{command:?} failed");
    (start.elapsed().as_secs_f64(), usage.rusage.maxrss)
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
