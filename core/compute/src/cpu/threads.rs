//! Sets up the threads that compute.

#![allow(unsafe_code, reason = "candle takes its number of threads only from the environment")]

const COUNT: &str = "RAYON_NUM_THREADS";

/// Without this, candle reads `/proc/cpuinfo` for every matrix product, and counts cores that the process may not use.
/// It must be called before any thread starts.
pub fn settle_count() {
    if let (None, Ok(count)) = (std::env::var_os(COUNT), std::thread::available_parallelism()) {
        // SAFETY: there is one thread, so nothing reads the environment meanwhile.
        unsafe { std::env::set_var(COUNT, count.to_string()) };
    }
}

/// Makes this thread one of the pool. A replay has thousands of short parallel operations, and would otherwise sleep
/// and wake for each.
pub fn join_the_pool() {
    // A pool that is there already works too.
    _ = rayon::ThreadPoolBuilder::new().use_current_thread().build_global();
}
