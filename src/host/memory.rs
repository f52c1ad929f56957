//! How much more memory a sandbox may use.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::{FromRead, ProcessCGroup, ProcessCGroups};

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

/// The process's memory cgroups with their ancestors, and whether each is of the second version.
fn groups_of(root: &Path, pid: i32) -> Vec<(PathBuf, bool)> {
    let in_hierarchy = |ProcessCGroup { controllers, pathname, .. }| {
        let controllers = controllers.join(",");
        let mount = ["", "memory"].contains(&&*controllers).then(|| root.join("sys/fs/cgroup").join(&controllers))?;
        let groups = Path::new(pathname.trim_start_matches('/')).ancestors();
        Some(groups.map(|group| (mount.join(group), controllers.is_empty())).collect::<Vec<_>>())
    };
    let groups = ProcessCGroups::from_file(root.join(format!("proc/{pid}/cgroup")));
    groups.into_iter().flatten().filter_map(in_hierarchy).flatten().collect()
}

fn in_cgroups(root: &Path, pid: i32) -> Vec<Limit> {
    let in_group = |(group, is_second): (PathBuf, bool)| {
        let (limit, usage, prefix) = match is_second {
            true => ("memory.max", "memory.current", ""),
            false => ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        };
        let cache = |kind| field(&group.join("memory.stat"), &format!("{prefix}{kind}_file")).unwrap_or(0);
        let used = number(&group.join(usage))?.saturating_sub(cache("active") + cache("inactive"));
        Some(Limit { name: group.display().to_string(), headroom: number(&group.join(limit))?.saturating_sub(used) })
    };
    groups_of(root, pid).into_iter().filter_map(in_group).collect()
}

pub fn free_swap() -> u64 {
    free_swap_under(Path::new("/"))
}

fn free_swap_under(root: &Path) -> u64 {
    field(&root.join("proc/meminfo"), "SwapFree:").unwrap_or(0) * 1024
}

/// With swap, a cgroup at its limit slows down instead of being killed.
pub fn can_swap(pid: i32) -> bool {
    can_swap_under(Path::new("/"), pid)
}

fn can_swap_under(root: &Path, pid: i32) -> bool {
    let is_barred = |(group, _): &(PathBuf, bool)| {
        let read = |name: &str| number(&group.join(name));
        let is_used_up = |limit, usage| read(limit).zip(read(usage)).is_some_and(|(limit, usage)| limit <= usage);
        // In the first version of cgroups, the limit is on memory and swap together.
        is_used_up("memory.swap.max", "memory.swap.current")
            || (is_used_up("memory.memsw.limit_in_bytes", "memory.limit_in_bytes")
                && read("memory.limit_in_bytes") < Some(1 << 62))
    };
    free_swap_under(root) > 0 && !groups_of(root, pid).iter().any(is_barred)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_ancestor_decides_and_cache_is_free() {
        let root = crate::sys::fake_tree::tree(&[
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

    #[test]
    fn swap_helps_only_a_cgroup_that_may_use_it() {
        let root = crate::sys::fake_tree::tree(&[
            ("proc/7/cgroup", "0::/pod/app\n"),
            ("proc/8/cgroup", "0::/other\n"),
            ("proc/9/cgroup", "4:memory:/old\n"),
            ("proc/meminfo", "SwapFree:    1000 kB\n"),
            ("sys/fs/cgroup/pod/memory.swap.max", "0\n"),
            ("sys/fs/cgroup/pod/memory.swap.current", "0\n"),
            ("sys/fs/cgroup/other/memory.swap.max", "max\n"),
            ("sys/fs/cgroup/other/memory.swap.current", "0\n"),
            ("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/old/memory.memsw.limit_in_bytes", "9000\n"),
        ]);
        assert_eq!([7, 8, 9].map(|pid| can_swap_under(root.path(), pid)), [false, true, false]);
    }
}
