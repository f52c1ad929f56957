//! How much more memory a sandbox may use.

use std::fs;
use std::path::Path;

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub(super) fn field(path: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

/// The host's memory, or that of a cgroup.
#[derive(Clone)]
pub(super) struct Limit {
    pub name: String,
    pub headroom: u64,
}

/// The least that the host and any of the process's cgroups have left, counting the page cache
/// as free. None if that cannot be found out.
pub fn headroom_of(pid: i32) -> Option<u64> {
    headroom_under(Path::new("/"), pid)
}

pub fn own_headroom() -> Option<u64> {
    headroom_of(std::process::id() as i32)
}

fn headroom_under(root: &Path, pid: i32) -> Option<u64> {
    limits_under(root, pid).iter().map(|limit| limit.headroom).min()
}

pub(super) fn limits_of(pid: i32) -> Vec<Limit> {
    limits_under(Path::new("/"), pid)
}

fn limits_under(root: &Path, pid: i32) -> Vec<Limit> {
    let host = on_host(root).map(|headroom| Limit { name: "host".into(), headroom });
    in_cgroups(root, pid).into_iter().chain(host).collect()
}

fn on_host(root: &Path) -> Option<u64> {
    let meminfo = |name| field(&root.join("proc/meminfo"), name).map(|kib| kib * 1024);
    Some(meminfo("MemAvailable:")? + meminfo("SwapFree:").unwrap_or(0))
}

fn in_cgroups(root: &Path, pid: i32) -> Vec<Limit> {
    let groups = fs::read_to_string(root.join(format!("proc/{pid}/cgroup"))).unwrap_or_default();
    let in_hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, limit, usage, prefix) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max", "memory.current", ""),
            "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            _ => return None,
        };
        let in_group = |group: &Path| {
            let group = root.join(mount).join(group);
            let cache = |kind| field(&group.join("memory.stat"), &format!("{prefix}{kind}_file")).unwrap_or(0);
            let used = number(&group.join(usage))?.saturating_sub(cache("active") + cache("inactive"));
            Some(Limit {
                name: group.display().to_string(),
                headroom: number(&group.join(limit))?.saturating_sub(used),
            })
        };
        Some(Path::new(path.trim_start_matches('/')).ancestors().filter_map(in_group).collect::<Vec<_>>())
    };
    groups.lines().filter_map(in_hierarchy).flatten().collect()
}

/// With swap, a cgroup at its limit slows down instead of being killed.
pub fn has_swap() -> bool {
    field(Path::new("/proc/meminfo"), "SwapFree:").is_some_and(|free| free > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_ancestor_decides_and_cache_is_free() {
        let root = crate::testing::tree(&[
            ("proc/7/cgroup", "0::/pod/app\n"),
            ("proc/meminfo", "MemAvailable:    1000 kB\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "8000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 1\nactive_file 300\ninactive_file 200\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/app/memory.current", "7000\n"),
        ]);
        assert_eq!(headroom_under(root.path(), 7), Some(1500));
        assert_eq!(headroom_under(root.path(), 8), Some(1_024_000));
    }
}
