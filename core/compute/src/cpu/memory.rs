//! What the host has free.

use std::fs::read_to_string;

/// The memory that this process can still take on the host, within any control group and `ulimit`. `None` where Linux's
/// `/proc` is not there to ask.
pub fn available() -> Option<u64> {
    let machine = field(&read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? * 1024;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let room_in = |folder: String, limit: &str, used: &str| {
        let read = |name: &str| read_to_string(format!("{folder}/{name}")).ok();
        let stat = read("memory.stat")?;
        Some(read(limit)?.trim().parse::<u64>().ok()?.saturating_sub(field(&stat, used)?))
    };
    let ancestors = std::path::Path::new(own).ancestors();
    let version_2 = ancestors.map(|group| room_in(format!("/sys/fs/cgroup{}", group.display()), "memory.max", "anon"));
    let version_1 = room_in("/sys/fs/cgroup/memory".to_owned(), "memory.limit_in_bytes", "total_rss");
    let capped = [room_under("Max address space", "VmSize:"), room_under("Max data size", "VmData:")];
    version_2.chain([version_1, Some(machine)]).chain(capped).flatten().min()
}

/// These limits count addresses, and the allocator leaves some between its blocks unused.
fn room_under(limit: &str, used: &str) -> Option<u64> {
    let limits = read_to_string("/proc/self/limits").ok()?;
    let limit: u64 =
        limits.lines().find_map(|line| line.strip_prefix(limit))?.split_whitespace().next()?.parse().ok()?;
    let used = field(&read_to_string("/proc/self/status").ok()?, used)? * 1024;
    Some(limit.saturating_sub(used) / 5 * 4)
}

fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(name)).then(|| words.next())?)?.parse().ok()
}
