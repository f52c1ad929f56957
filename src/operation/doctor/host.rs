//! The kernel and the GPUs. `root` is `/`, except in tests.

use std::path::Path;

use super::Finding;
use crate::gpu::{driver, topology};
use crate::host::huge_pages;

pub fn kernel(root: &Path) -> Vec<Finding> {
    let read = |path| std::fs::read_to_string(root.join(path)).unwrap_or_default().trim().to_owned();
    let release = read("proc/sys/kernel/osrelease");
    let numbers: Vec<u32> = release.split(|c: char| !c.is_ascii_digit()).take(2).flat_map(str::parse).collect();
    let kernel = if numbers >= vec![6, 1] {
        Finding::ok("kernel", release)
    } else {
        Finding::warning(
            "kernel",
            format!("{release} cannot make huge pages on request, so restores are slower"),
            "use Linux 6.1 or later",
        )
    };
    let huge_pages = match huge_pages::mode(root) {
        Ok(mode) => Finding::ok("huge pages", format!("available (shmem_enabled is {mode})")),
        Err(lack) => Finding::warning(
            "huge pages",
            format!("{}, so restores and GPU copies are slower", lack.cause),
            lack.remedy,
        ),
    };
    let confinement = match crate::sys::confine::missing_landlock() {
        None => Finding::ok("Landlock", "available"),
        Some(lack) => Finding::warning("Landlock", lack.cause, lack.remedy),
    };
    let user = if nix::unistd::geteuid().is_root() {
        Finding::ok("user", "root")
    } else {
        Finding::warning(
            "user",
            "not root, so there is no pre-copy and no GPU buffer on the host",
            "run runsnap as root",
        )
    };
    vec![kernel, huge_pages, confinement, user]
}

/// `supported` is runsc's list of drivers.
pub fn gpus(root: &Path, supported: Option<&str>) -> Vec<Finding> {
    let Some(version) = driver::version(root) else { return vec![Finding::ok("GPU driver", "none is loaded")] };
    let mut findings = vec![if let Some(obstacle) = driver::obstacle_to_checkpoint(&version) {
        Finding::from_error("GPU driver", &anyhow::anyhow!(obstacle))
    } else if supported.is_some_and(|list| list.split_whitespace().all(|listed| listed != version)) {
        Finding::problem(
            "GPU driver",
            format!("runsc does not support {version}"),
            "install one from `runsc nvproxy list-supported-drivers`",
        )
    } else {
        Finding::ok("GPU driver", version)
    }];
    let has_nodes = root.join("sys/devices/system/node/node1").exists();
    for gpu in topology::on_host(root) {
        let finding = gpu.to_string();
        findings.push(match gpu.numa_node.filter(|_| has_nodes) {
            _ if !gpu.shares_uplink_with.is_empty() => Finding::warning(
                "GPU",
                finding,
                "checkpoint and restore GPUs on one uplink at different times, or expect each to be slower",
            ),
            Some(node) => Finding {
                remedy: Some(format!("give its containers a cpuset on node {node}")),
                ..Finding::ok("GPU", finding)
            },
            None => Finding::ok("GPU", finding),
        });
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::topology::tests::three_gpus_tree;
    use crate::operation::doctor::Level;
    use crate::sys::fake_tree::tree;

    #[test]
    fn an_old_kernel_and_denied_huge_pages_are_warned_of() {
        let root = tree(&[
            ("proc/sys/kernel/osrelease", "5.15.0-91-generic\n"),
            ("sys/kernel/mm/transparent_hugepage/shmem_enabled", "always never [deny] force\n"),
        ]);
        assert!(
            kernel(root.path())[..2].iter().all(|finding| finding.level == Level::Warning && finding.remedy.is_some())
        );
    }

    #[test]
    fn unsupported_drivers_and_shared_uplinks_are_found() {
        let root = three_gpus_tree();
        std::fs::write(root.path().join("proc/driver/nvidia/version"), "NVRM version: 580.1.2 x").unwrap();
        let levels = |list| gpus(root.path(), Some(list)).iter().map(|finding| finding.level).collect::<Vec<_>>();
        assert!(levels("570.1\n580.1.2\n") == [Level::Ok, Level::Warning, Level::Warning, Level::Ok]);
        assert!(levels("580.1.20\n")[0] == Level::Problem);
    }
}
