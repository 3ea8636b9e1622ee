//! What the host has free.

use std::fs::read_to_string;

/// The memory that this process can still take on the host, within any control group. `None` where Linux's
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
    version_2.chain([version_1, Some(machine)]).flatten().min()
}

fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(name)).then(|| words.next())?)?.parse().ok()
}
