//! Giving up what serving a sandbox does not need. It binds the calling thread, and those that it
//! starts later. What fails is left out, and reported.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use caps::{CapSet, Capability, CapsHashSet};
use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};

use super::system_calls;
use crate::error::Fallback;

#[derive(Clone, Default)]
pub struct Needs {
    /// Directories in which files are still to be opened or made.
    pub directories: Vec<PathBuf>,
    /// Sockets, and reading any file: resolvers, certificates and tokens can be anywhere.
    pub network: bool,
    /// Whether an io_uring is still to be made, and `seal` called after that.
    pub ring: bool,
}

/// Returns what could not be done, but for a kernel without Landlock.
#[must_use]
pub fn confine(needs: &Needs) -> Vec<Fallback> {
    let failures = [
        failure("the chance of new privileges", nix::sys::prctl::set_no_new_privs()),
        failure("file access", restrict_files(needs)),
        failure("capabilities", drop_capabilities(needs)),
        failure("system calls", system_calls::restrict(needs.network, needs.ring)),
    ];
    failures.into_iter().flatten().collect()
}

#[must_use]
pub fn seal() -> Option<Fallback> {
    failure("use of io_uring", system_calls::forbid_new_rings())
}

fn failure(what: &str, outcome: Result<(), impl std::fmt::Display>) -> Option<Fallback> {
    let cause = format!("the gofer's {what} could not be limited: {}", outcome.err()?);
    Some(Fallback::new("no_confinement", cause, "run runsnap where seccomp, Landlock and capset are allowed").warning())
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

fn drop_capabilities(needs: &Needs) -> Result<(), caps::errors::CapsError> {
    let is_open_to_us = |path: &std::path::Path, wanted: u32| {
        let shift =
            |metadata: &std::fs::Metadata| if metadata.uid() == nix::unistd::geteuid().as_raw() { 6 } else { 0 };
        path.metadata().is_ok_and(|metadata| metadata.mode() >> shift(&metadata) & wanted == wanted)
    };
    // Root reaches another user's directory only by the first of these.
    let is_ours = |path: &PathBuf| is_open_to_us(path, 7) && path.ancestors().all(|above| is_open_to_us(above, 1));
    let mut kept: CapsHashSet = caps::read(None, CapSet::Permitted).unwrap_or_default();
    kept.retain(|capability| match capability {
        Capability::CAP_DAC_OVERRIDE => !needs.directories.iter().all(is_ours),
        Capability::CAP_DAC_READ_SEARCH => needs.network,
        _ => false,
    });
    caps::clear(None, CapSet::Inheritable)?;
    [CapSet::Effective, CapSet::Permitted].into_iter().try_for_each(|set| caps::set(None, set, &kept))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_thread_keeps_only_its_directories() {
        let (allowed, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (needs, secret) =
            (Needs { directories: vec![allowed.path().into()], ..Needs::default() }, other.path().join("x"));
        std::fs::write(&secret, "x").unwrap();
        let confined = move || {
            assert_eq!(confine(&needs), []);
            std::fs::write(needs.directories[0].join("pack"), "x").unwrap();
            assert!(std::fs::read(&secret).is_err() && std::fs::remove_file(&secret).is_err(), "is Landlock enabled?");
            assert!(std::os::unix::net::UnixDatagram::unbound().is_err());
            assert!(std::process::Command::new("/bin/true").status().is_err());
            // No list of refused calls had these: a ring can open sockets, and Landlock does not cover the others.
            assert!(io_uring::IoUring::new(2).is_err());
            let own = std::fs::File::open(needs.directories[0].join("pack")).unwrap();
            assert!(own.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o4755)).is_err());
            assert!(own.set_modified(std::time::UNIX_EPOCH).is_err());
            assert!(std::os::unix::net::UnixDatagram::pair().is_err());
            assert!(caps::read(None, CapSet::Permitted).unwrap().is_empty());
        };
        std::thread::spawn(confined).join().unwrap();
    }
}
