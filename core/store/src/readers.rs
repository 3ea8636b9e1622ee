//! Threads that read. They mostly wait, so there are more of them than there are cores.

use std::sync::OnceLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::remote;

/// Reads in flight that keep a disk busy.
const ON_DISK: usize = 16;
/// Less is read before more threads would have started.
const LONG_READ: u64 = 256 << 20;

/// Runs `work` with enough of rayon's threads to keep a store busy, if one is in use.
pub fn with_readers<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    with_readers_of(0, work)
}

/// The same for a disk too, if that many `bytes` are worth it and the user has not limited the threads.
pub fn with_readers_of<T: Send>(bytes: u64, work: impl FnOnce() -> T + Send) -> T {
    static POOLS: [OnceLock<Option<ThreadPool>>; 2] = [const { OnceLock::new() }; 2];
    let has_all_cores =
        || std::thread::available_parallelism().is_ok_and(|it| it.get() == rayon::current_num_threads());
    let (pool, threads) = match remote::is_in_use() {
        true => (&POOLS[0], remote::AT_ONCE),
        false if bytes >= LONG_READ && has_all_cores() => (&POOLS[1], ON_DISK),
        false => return work(),
    };
    let start = || ThreadPoolBuilder::new().num_threads(threads).build().ok();
    match (threads > rayon::current_num_threads()).then(|| pool.get_or_init(start).as_ref()).flatten() {
        Some(pool) => pool.install(work),
        None => work(),
    }
}
