//! Each part is one `srun`: a step of the job that this runs in, or else a job of its own.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

use super::Share;
use super::cluster::last_words;
use crate::Progress;

const ATTEMPTS: u64 = 4;
/// Outside a job there are no nodes to count.
const WORKERS: u64 = 8;
const MOST_AT_ONCE: u64 = 512;

pub fn scan(
    binary: &Path,
    arguments: &[OsString],
    workers: Option<u64>,
    progress: &dyn Progress,
) -> io::Result<Vec<Vec<u8>>> {
    let nodes =
        std::env::var("SLURM_JOB_NUM_NODES").ok().and_then(|nodes| nodes.parse::<u64>().ok()).filter(|&it| it > 0);
    let (count, done) = (workers.or(nodes).unwrap_or(WORKERS), AtomicU64::new(0));
    let attempt = |share: Share, earlier: u64| {
        let mut srun = Command::new("srun");
        srun.args(["--job-name=audit", "--nodes=1", "--ntasks=1", "--quiet"]);
        // It shares a node with whatever else the job runs, and moves on to the next if that is lost.
        if let Some(nodes) = nodes {
            srun.args(["--overlap", "--whole", &format!("--relative={}", (share.index + earlier) % nodes)]);
            srun.env_remove("SLURM_NTASKS_PER_NODE");
        }
        let ran = srun.arg(binary).arg(format!("--part={share}")).args(arguments).stdin(Stdio::null()).output();
        ran.map_err(|error| io::Error::other(format!("cannot run srun: {error}; run this on the cluster")))
    };
    let part = |index: u64| {
        let share = Share { index, count };
        let mut cause = String::new();
        for earlier in 0..ATTEMPTS {
            match attempt(share, earlier)? {
                ran if ran.status.success() && !ran.stdout.is_empty() => {
                    progress.stage("scanning on Slurm", done.fetch_add(1, Ordering::Relaxed) + 1, count);
                    return Ok(ran.stdout);
                }
                ran => cause = last_words(&ran),
            }
        }
        Err(io::Error::other(format!("part {share} failed {ATTEMPTS} times: {cause}")))
    };
    progress.stage("scanning on Slurm", 0, count);
    let waiters = rayon::ThreadPoolBuilder::new().num_threads(count.min(MOST_AT_ONCE) as usize).build();
    waiters.map_err(io::Error::other)?.install(|| (0..count).into_par_iter().map(part).collect())
}
