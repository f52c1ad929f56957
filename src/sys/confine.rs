//! Giving up what serving a sandbox does not need. It binds the calling thread, and those that it
//! starts later. What the kernel lacks is left out.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use caps::{CapSet, Capability, CapsHashSet};
use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};
use nix::libc;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};

use crate::fallback::Fallback;

/// Root can do harm with these even without capabilities, or could win capabilities back.
const FORBIDDEN_CALLS: [i64; 24] = [
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_pidfd_send_signal,
    libc::SYS_kill,
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_open_by_handle_at,
    libc::SYS_chmod,
    libc::SYS_fchmodat,
    libc::SYS_chown,
    libc::SYS_fchownat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
];

#[derive(Clone, Default)]
pub struct Needs {
    /// Directories in which files are still to be opened or made.
    pub directories: Vec<PathBuf>,
    /// Sockets, and reading any file: resolvers, certificates and tokens can be anywhere.
    pub network: bool,
}

pub fn confine(needs: &Needs) {
    let _ = nix::sys::prctl::set_no_new_privs();
    let _ = restrict_files(needs);
    drop_capabilities(needs);
    let _ = restrict_calls(needs);
}

pub fn missing_landlock() -> Option<Fallback> {
    let strict = landlock::Compatible::set_compatibility(Ruleset::default(), landlock::CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::ReadFile).and_then(Ruleset::create).err()?;
    Some(Fallback::new(
        "no_landlock",
        "Landlock is not available, so the gofer's file access cannot be limited",
        "add landlock to the kernel's lsm= list",
    ))
}

fn restrict_files(needs: &Needs) -> Result<(), landlock::RulesetError> {
    let (all, read) = (AccessFs::from_all(ABI::V5), AccessFs::ReadFile | AccessFs::ReadDir);
    // The counts of cores and of free memory come from these two.
    let readable: &[&str] = if needs.network { &["/"] } else { &["/proc", "/sys"] };
    let write = read | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::MakeReg | AccessFs::RemoveFile;
    let rules = Ruleset::default().handle_access(all)?.create()?.add_rules(path_beneath_rules(readable, read))?;
    rules.add_rules(path_beneath_rules(&needs.directories, write))?.restrict_self().map(drop)
}

fn drop_capabilities(needs: &Needs) {
    let is_open_to_us = |path: &std::path::Path, wanted: u32| {
        let shift = |facts: &std::fs::Metadata| if facts.uid() == nix::unistd::geteuid().as_raw() { 6 } else { 0 };
        path.metadata().is_ok_and(|facts| facts.mode() >> shift(&facts) & wanted == wanted)
    };
    // Root reaches another user's directory only by the first of these.
    let is_ours = |path: &PathBuf| is_open_to_us(path, 7) && path.ancestors().all(|above| is_open_to_us(above, 1));
    let mut kept: CapsHashSet = caps::read(None, CapSet::Permitted).unwrap_or_default();
    kept.retain(|capability| match capability {
        Capability::CAP_DAC_OVERRIDE => !needs.directories.iter().all(is_ours),
        Capability::CAP_DAC_READ_SEARCH => needs.network,
        _ => false,
    });
    let _ = caps::clear(None, CapSet::Inheritable);
    for set in [CapSet::Effective, CapSet::Permitted] {
        let _ = caps::set(None, set, &kept);
    }
}

fn restrict_calls(needs: &Needs) -> Result<(), seccompiler::Error> {
    let sockets = [libc::SYS_socket, libc::SYS_connect].into_iter().filter(|_| !needs.network);
    let rules = FORBIDDEN_CALLS.into_iter().chain(sockets).map(|call| (call, Vec::new())).collect();
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(libc::EPERM as u32), TargetArch::x86_64)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_thread_keeps_only_its_directories() {
        let (allowed, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (needs, secret) =
            (Needs { directories: vec![allowed.path().into()], network: false }, other.path().join("x"));
        std::fs::write(&secret, "x").unwrap();
        let confined = move || {
            confine(&needs);
            std::fs::write(needs.directories[0].join("pack"), "x").unwrap();
            assert!(std::fs::read(&secret).is_err() && std::fs::remove_file(&secret).is_err(), "is Landlock enabled?");
            assert!(std::os::unix::net::UnixDatagram::unbound().is_err());
            assert!(std::process::Command::new("/bin/true").status().is_err());
            assert!(caps::read(None, CapSet::Permitted).unwrap().is_empty());
        };
        std::thread::spawn(confined).join().unwrap();
    }
}
