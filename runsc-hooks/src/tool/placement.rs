//! How many workers a process gets, and where. `root` is empty, except in tests.

use alloc::string::String;

use super::os;
use crate::channel::CPU_WORDS;

/// Beyond this, the driver's two staging buffers are the limit.
const MAX_WORKERS: u64 = 11;

/// The helpers for each of several processes that copy at once. The driver's thread works too,
/// and on a large host a quarter of the cores stay free for the application and for storage.
pub fn workers(cores: u64, processes: usize) -> u64 {
    ((cores - cores / 4) / processes.max(1) as u64).saturating_sub(1).min(MAX_WORKERS)
}

/// The tightest CPU quota on a process, in whole cores. Spinning past a quota stalls everything.
pub fn quota(root: &str, pid: u64) -> Option<u64> {
    let groups = os::read_text(format_args!("{root}/proc/{pid}/cgroup"))?;
    let limit = |controllers: &str, path: &str| -> Option<u64> {
        let read = |mount, file| os::read_text(format_args!("{root}/sys/fs/cgroup{mount}{path}/{file}"));
        let pair = match controllers {
            "" => read("", "cpu.max")?,
            _ if controllers.split(',').any(|name| name == "cpu") => {
                read("/cpu", "cpu.cfs_quota_us")? + " " + &read("/cpu", "cpu.cfs_period_us")?
            }
            _ => return None,
        };
        let mut numbers = pair.split_whitespace().map(str::parse::<u64>);
        numbers.next()?.ok()?.checked_div(numbers.next()?.ok()?)
    };
    let hierarchies = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let tightest = |(controllers, path): (&str, &str)| {
        let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
        ends.filter_map(|end| limit(controllers, &path[..end])).min()
    };
    hierarchies.filter_map(tightest).min().map(|cores| cores.max(1))
}

/// The NUMA node of the GPU that a process uses most, with the node's CPUs. A sandbox shows
/// neither; there the host places the buffer.
pub fn node(root: &str, pid: u64) -> Option<(u64, [u64; CPU_WORDS])> {
    let mut uses = [0u32; 255];
    for descriptor in os::list(format_args!("{root}/proc/{pid}/fd")) {
        let target = os::read_link(format_args!("{root}/proc/{pid}/fd/{descriptor}"));
        let minor = target.and_then(|target| target.strip_prefix("/dev/nvidia")?.parse::<usize>().ok());
        if let Some(count) = minor.and_then(|minor| uses.get_mut(minor)) {
            *count += 1;
        }
    }
    let minor = (0..uses.len()).filter(|&minor| uses[minor] > 0).max_by_key(|&minor| uses[minor])?;
    let has_minor = |address: &String| {
        let text =
            os::read_text(format_args!("{root}/proc/driver/nvidia/gpus/{address}/information")).unwrap_or_default();
        text.lines()
            .any(|line| line.strip_prefix("Device Minor:").is_some_and(|value| value.trim().parse() == Ok(minor)))
    };
    let address = os::list(format_args!("{root}/proc/driver/nvidia/gpus")).into_iter().find(has_minor)?;
    let read = |file| os::read_text(format_args!("{root}/sys/bus/pci/devices/{address}/{file}"));
    let node = read("numa_node")?.trim().parse().ok()?;
    let mut cpus = [0; CPU_WORDS];
    for (number, group) in read("local_cpus")?.trim().rsplit(',').enumerate().take(2 * CPU_WORDS) {
        cpus[number / 2] |= u64::from(u32::from_str_radix(group, 16).ok()?) << (32 * (number % 2));
    }
    Some((node, cpus))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text.strip_prefix("-> ") {
                Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
                None => fs::write(path, text).unwrap(),
            }
        }
        root
    }

    #[test]
    fn processes_share_the_cores() {
        assert_eq!([1, 2, 4, 16, 128].map(|cores| workers(cores, 1)), [0, 1, 2, 11, 11]);
        assert_eq!([2, 4, 32].map(|processes| workers(16, processes)), [5, 2, 0]);
    }

    #[test]
    fn the_tightest_quota_of_any_ancestor_counts() {
        let v2 = tree(&[
            ("proc/7/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/cpu.max", "350000 100000\n"),
            ("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n"),
        ]);
        assert_eq!(quota(v2.path().to_str().unwrap(), 7), Some(3));
        let v1 = tree(&[
            ("proc/7/cgroup", "3:cpuset:/x\n2:cpu,cpuacct:/app\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"),
            ("sys/fs/cgroup/cpu/app/cpu.cfs_quota_us", "50000\n"),
            ("sys/fs/cgroup/cpu/app/cpu.cfs_period_us", "100000\n"),
        ]);
        assert_eq!(quota(v1.path().to_str().unwrap(), 7), Some(1));
    }

    #[test]
    fn the_node_is_that_of_the_gpu_in_use() {
        let root = tree(&[
            ("proc/7/fd/3", "-> /dev/nvidiactl"),
            ("proc/7/fd/4", "-> /dev/nvidia0"),
            ("proc/7/fd/5", "-> /dev/nvidia1"),
            ("proc/7/fd/6", "-> /dev/nvidia1"),
            ("proc/8/fd/4", "-> /dev/nvidia0"),
            ("proc/driver/nvidia/gpus/0000:10:00.0/information", "Device Minor: \t 0\n"),
            ("proc/driver/nvidia/gpus/0000:90:00.0/information", "Device Minor: \t 1\n"),
            ("sys/bus/pci/devices/0000:10:00.0/numa_node", "-1\n"),
            ("sys/bus/pci/devices/0000:90:00.0/numa_node", "1\n"),
            ("sys/bus/pci/devices/0000:90:00.0/local_cpus", "000000ff,ffff0000,00000000\n"),
        ]);
        let (found, cpus) = node(root.path().to_str().unwrap(), 7).unwrap();
        assert_eq!((found, &cpus[..3]), (1, &[0xffff_0000_0000_0000, 0xff, 0][..]));
        assert_eq!(node(root.path().to_str().unwrap(), 8), None);
    }
}
