//! Whether a restore would find other files than the workload had in use, or share its data with another sandbox.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::{FileInUse, OVERRULE, Usage};
use crate::error::{Fallback, Incompatible};
use crate::host::digests::{self, Digests, Part};
use crate::operation::facts::Facts;
use crate::runsc::Runsc;
use crate::runsc::host_files::{self, MountSources};
use crate::runsc::spec::Spec;
use crate::sys::files::identity;
use crate::sys::threads::try_each_in_parallel;
use crate::sys::{PAGE, locks};

/// Files that have passed.
#[derive(Default)]
pub struct Passed {
    /// Keeps other restores off the workload's data, until its sandbox can be seen to have that open.
    pub claim: Option<File>,
    pub fallback: Option<Fallback>,
}

struct Candidate<'a> {
    name: &'a str,
    saved: &'a FileInUse,
    path: PathBuf,
    metadata: Metadata,
}

fn changed(what: String) -> anyhow::Error {
    Incompatible(format!("{what}; put back the image or the volume as it was at the checkpoint, {OVERRULE}")).into()
}

fn gone(name: &str, path: &Path) -> anyhow::Error {
    changed(format!("the workload had {name} open, and {} is gone", path.display()))
}

/// `sandbox` is the id of the one that is to be restored, or replaced.
pub fn check(runsc: &Runsc, facts: &Facts, (spec, bundle): (&Spec, &Path), sandbox: &str) -> Result<Passed> {
    let older = facts.dependencies.host_files.iter().filter(|_| facts.are_about(spec));
    let older = BTreeMap::from_iter(older.map(|(name, len)| (name, FileInUse { len: *len, ..FileInUse::default() })));
    let recorded = facts.dependencies.files.iter().filter(|files| files.are_about(spec)).flat_map(|files| &files.paths);
    let (mut candidates, mut missing_logs) = (Vec::new(), Vec::new());
    let mounts = MountSources::of(spec, bundle);
    for (name, saved) in recorded.chain(older.iter().map(|(name, file)| (*name, file))) {
        if saved.usage == Usage::Replaced {
            bail!(Incompatible(format!(
                "the workload had {name} open, which had been replaced before the checkpoint; take the snapshot again, {OVERRULE}"
            )));
        }
        let Some(place) = mounts.on_host(name.as_ref()) else { continue };
        let path = place.whole();
        match place.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => match saved.owner.filter(|_| place.is_writable()) {
                Some(owner) => missing_logs.push((name, place, owner)),
                None => return Err(gone(name, &path)),
            },
            found => candidates.extend(found.map(|metadata| Candidate { name, saved, path, metadata })),
        }
    }
    let claim = claim_data(runsc, &candidates, sandbox)?;
    let mut unread = Vec::new();
    for candidate in &candidates {
        unread.extend(candidate.part_to_read()?.map(|part| (candidate, part)));
    }
    if !unread.is_empty() {
        let digests = Digests::open(&runsc.context);
        unread.retain(|(candidate, part)| digests.known(part).is_none_or(|own| Some(own) != candidate.saved.digest));
        try_each_in_parallel(unread.iter(), digests::THREADS, |(candidate, part)| candidate.compare(&digests, part))?;
    }
    // As on another node. runsc would fail to open it.
    for (name, place, owner) in missing_logs {
        place.create(owner).map_err(|_| gone(name, &place.whole()))?;
    }
    let moved = candidates.iter().find(|file| file.saved.inode.is_some_and(|inode| inode != file.metadata.ino()));
    let fallback = moved.map(|Candidate { name, .. }| {
        let cause =
            format!("{name} has another inode number than the workload knows, which can mislead dlopen and SQLite");
        let remedy = "start the original with runsnap, or with --inode-numbers=virtual";
        Fallback::new("inodes_changed", cause, remedy).warning()
    });
    Ok(Passed { claim, fallback })
}

impl Candidate<'_> {
    /// None if it passes unread.
    fn part_to_read(&self) -> Result<Option<Part>> {
        let Self { name, saved, path, metadata } = self;
        let (shown, len) = (path.display(), metadata.len());
        // Earlier releases noted only a length, within whose last page a mapping still works.
        let usable = if saved.usage == Usage::Name { len.next_multiple_of(PAGE as u64) } else { len };
        let has_contents = saved.len > 0 || saved.stamp.is_some() || saved.digest.is_some();
        let difference = match saved.usage {
            _ if !has_contents => return Ok(None),
            _ if !metadata.is_file() => format!("the workload had {name} open, and {shown} is no longer a file"),
            _ if usable < saved.len => {
                format!("the workload had {} bytes of {name} mapped or open, and {shown} has only {len}", saved.len)
            }
            Usage::Name => return Ok(None),
            Usage::Data if len > saved.len => return Err(self.has_changed()),
            _ => {
                // Data without a stamp may have been written through a mapping, so no earlier reading of it counts.
                let stamp =
                    digests::stamp(path, metadata).filter(|_| saved.stamp.is_some() || saved.usage == Usage::Read);
                let is_same = stamp.is_some() && stamp == saved.stamp;
                return Ok((!is_same).then_some(Part { stamp, len: saved.len, extent: saved.extent }));
            }
        };
        Err(changed(difference))
    }

    fn compare(&self, digests: &Digests, part: &Part) -> Result<()> {
        let Some(saved) = &self.saved.digest else { return Err(self.has_changed()) };
        match digests.of_path(&self.path, &self.metadata, part) {
            Ok(own) if own == *saved => Ok(()),
            Ok(_) => Err(self.has_changed()),
            Err(error) => {
                digests.context.check()?;
                Err(error.context(format!("cannot read {}, which the workload had in use", self.path.display())))
            }
        }
    }

    fn has_changed(&self) -> anyhow::Error {
        let or_time = if self.saved.extent.is_whole() { "" } else { " or another modification time" };
        changed(format!(
            "the workload had {} in use, and {} has other contents{or_time}",
            self.name,
            self.path.display()
        ))
    }
}

/// gVisor keeps a file's locks to itself, so two sandboxes with one database would both write, and overwrite each other.
fn claim_data(runsc: &Runsc, candidates: &[Candidate], sandbox: &str) -> Result<Option<File>> {
    let data = Vec::from_iter(candidates.iter().filter(|file| file.saved.usage == Usage::Data));
    let Some(first) = data.iter().find(|file| file.metadata.is_file()) else { return Ok(None) };
    let refuse = |Candidate { name, path, .. }: &Candidate, other: &str| {
        bail!(Incompatible(format!(
            "the workload writes to {name} in place, and {other} has {} open too, so that they would overwrite each \
             other; end that one, give this one a copy of the volume, {OVERRULE}",
            path.display()
        )))
    };
    let claim = digests::open_again(&first.path, &first.metadata).ok();
    if claim.as_ref().is_some_and(|file| locks::try_lock_whole(file).is_ok_and(|is_ours| !is_ours)) {
        return refuse(first, "another restore");
    }
    for (pid, id) in host_files::other_sandboxes(runsc, sandbox) {
        let theirs = host_files::claimed_inodes(pid);
        if let Some(file) = data.iter().find(|file| theirs.contains(&identity(&file.metadata))) {
            return refuse(file, &format!("the sandbox {id:?}"));
        }
    }
    Ok(claim)
}
