//! The limits that a sandbox shows its workload. A restore brings back the original's, whatever the new ones are.

use anyhow::Result;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::control::Control;
use super::flags::Flags;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub cores: u64,
    pub memory_bytes: u64,
    /// In microseconds, as in a cgroup, where -1 means that there is none.
    pub cpu_quota: i64,
    pub cpu_period: i64,
}

impl Limits {
    /// What runsc has worked out for that sandbox.
    pub fn given_to(sentry_pid: i32) -> Option<Self> {
        let (.., words) = Flags::of_process(sentry_pid)?;
        let number = |flag| words.array_windows().find(|[name, _]| name == flag)?[1].to_str()?.parse::<u64>().ok();
        Some(Self {
            cores: number("--cpu-num").unwrap_or(crate::sys::cores() as u64),
            memory_bytes: number("--total-memory")?,
            cpu_quota: number("--cpu-quota").map_or(-1, |quota| quota as i64),
            cpu_period: number("--cpu-period").map_or(100_000, |period| period as i64),
        })
    }

    /// With the cores that it really has, which in a restored one are its original's.
    pub fn seen_in(control: &Control, container: &str, sentry_pid: i32) -> Option<Self> {
        let (given, range) =
            (Self::given_to(sentry_pid)?, control.read_file(container, "/sys/devices/system/cpu/online"));
        let last = range.ok().and_then(|range| range.trim().rsplit('-').next()?.parse::<u16>().ok());
        Some(Self { cores: last.map_or(given.cores, |last| u64::from(last) + 1), ..given })
    }

    /// Writes them into the sandbox's own cgroup files, where runtimes such as Java's look. A file that the sandbox
    /// lacks misleads nobody.
    pub fn show(self, control: &Control, containers: &[String]) -> Result<()> {
        // Each has the id with which its container first started.
        let cgroup = |container: &String| {
            let list = control.read_file(container, "/proc/1/cgroup").ok()?;
            list.lines().find_map(|line| Some(line.split_once(":memory:")?.1.to_owned()))
        };
        let values = [
            ("memory", "memory.limit_in_bytes", self.memory_bytes.to_string()),
            ("cpu", "cpu.cfs_period_us", self.cpu_period.to_string()),
            ("cpu", "cpu.cfs_quota_us", self.cpu_quota.to_string()),
        ];
        let writes = ["/".into()].into_iter().chain(containers.iter().filter_map(cgroup)).flat_map(|path| {
            values.each_ref().map(|(controller, name, value)| {
                json!({"file": {"controller": controller, "path": path, "name": name}, "value": value})
            })
        });
        control.call::<IgnoredAny>("Cgroups.WriteControlFiles", json!({"args": Vec::from_iter(writes)})).map(drop)
    }
}
