//! The settings of runsc's that a snapshot depends on. This must never refuse what would work.

use serde::{Deserialize, Serialize};

use super::flags::Flags;
use super::spec::Spec;

pub const INODES_FLAG: &str = "inode-numbers";
pub const VALIDATION_FLAG: &str = "restore-spec-validation";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxSettings {
    pub overlay2: String,
    pub network: String,
    pub directfs: bool,
    pub platform: String,
    /// Whether the platform has rewritten the workload's system calls, which only it can then serve.
    pub syscall_patching: bool,
    /// Whether its files have inode numbers of its own, which are the same on any host.
    #[serde(default)]
    pub virtual_inodes: bool,
}

/// The global flags that a running sandbox was started with.
pub fn flags_of_sandbox(pid: i32) -> Option<Flags> {
    Flags::of_process(pid).filter(|(_, verb, _)| verb == "boot").map(|(globals, ..)| globals)
}

/// False if the user has overruled the checks of a restore.
pub fn is_validated(spec: &Spec, globals: &Flags) -> bool {
    spec.flag(VALIDATION_FLAG, globals).is_none_or(|mode| mode == "enforce")
}

/// The flag by which a later container of a sandbox gets inode numbers as its first has.
pub fn inode_flag_of(sentry_pid: i32, globals: &Flags) -> Flags {
    let flags = flags_of_sandbox(sentry_pid).unwrap_or_default().0.into_iter();
    Flags(flags.filter(|flag| flag.name == INODES_FLAG && !globals.has(INODES_FLAG)).collect())
}

/// Which mounts are overlaid, and whether their files are kept in a file of their own.
fn overlay_kind(value: &str, root_is_read_only: bool) -> (&str, bool) {
    match value.split_once(':') {
        Some((mounts, medium)) if mounts != "root" || !root_is_read_only => (mounts, !medium.starts_with("memory")),
        _ => ("none", false),
    }
}

impl SandboxSettings {
    pub fn new(spec: &Spec, globals: &Flags) -> Self {
        let value = |name, default: &str| spec.flag(name, globals).unwrap_or(default).to_owned();
        let is_set = |name| spec.switch(name, globals);
        let platform = value("platform", "systrap");
        Self {
            overlay2: value("overlay2", if is_set("overlay") == Some(true) { "all:memory" } else { "root:self" }),
            network: value("network", "sandbox"),
            directfs: is_set("directfs").unwrap_or(true),
            syscall_patching: platform == "systrap" && is_set("systrap-disable-syscall-patching") != Some(true),
            virtual_inodes: globals.value(INODES_FLAG).is_some_and(|kind| kind == "virtual"),
            platform,
        }
    }

    /// Why a sandbox that was saved with these cannot be restored with the `new` ones.
    pub fn obstacle(&self, new: &Self, spec: &Spec, validates_spec: bool) -> Option<String> {
        let differs = |name: &str, saved: &dyn std::fmt::Display, now: &dyn std::fmt::Display| {
            Some(format!(
                "it was saved with --{name}={saved}, and this is --{name}={now}; put the saved flag before the verb"
            ))
        };
        let [saved_overlay, new_overlay] =
            [self, new].map(|one| overlay_kind(&one.overlay2, spec.0["root"]["readonly"] == true));
        let is_on_host = [self, new].map(|one| one.network == "host");
        // An overlay in memory travels in the snapshot, and needs nothing of the new sandbox.
        if saved_overlay != new_overlay
            && (saved_overlay.0 == "none" || saved_overlay.1 || new_overlay.1 || new_overlay.0 == "all")
        {
            differs("overlay2", &self.overlay2, &new.overlay2)
        } else if is_on_host[0] != is_on_host[1] {
            differs("network", &self.network, &new.network)
        } else if self.directfs != new.directfs && validates_spec && !is_on_host[0] && spec.mapped_root().is_none() {
            // runsc adds a user namespace to the spec for it.
            differs("directfs", &self.directfs, &new.directfs)
        } else if new.platform == "auto" {
            None
        } else if self.syscall_patching && new.platform != self.platform {
            differs("platform", &self.platform, &new.platform)
        } else if self.syscall_patching && !new.syscall_patching {
            differs("systrap-disable-syscall-patching", &false, &true)
        } else {
            None
        }
    }
}
