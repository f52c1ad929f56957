//! What is in a directory, by a digest for each file.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use nix::sys::statfs::{self, statfs};
use parking_lot::Mutex;

use crate::context::Context;
use crate::host::digests::{self, Digests, Extent, Part};
use crate::sys::short_hash;
use crate::sys::threads::try_each_in_parallel;

/// Each by its path on the host.
pub type Listing = BTreeMap<PathBuf, Metadata>;

/// For a kubelet that is waiting.
#[derive(Clone, Copy)]
pub struct Deadline(pub Option<Instant>);

impl Deadline {
    fn check(self) -> Result<()> {
        ensure!(self.0.is_none_or(|time| Instant::now() < time), "it takes too long to read");
        Ok(())
    }
}

/// The kernel makes up their files, and reading one may have effects.
fn is_kernels(directory: &Path) -> bool {
    let kinds = [
        statfs::PROC_SUPER_MAGIC,
        statfs::SYSFS_MAGIC,
        statfs::CGROUP_SUPER_MAGIC,
        statfs::CGROUP2_SUPER_MAGIC,
        statfs::DEBUGFS_MAGIC,
        statfs::TRACEFS_MAGIC,
    ];
    statfs(directory).is_ok_and(|facts| kinds.contains(&facts.filesystem_type()))
}

/// With `root` itself, which may be a file or a link to either.
pub fn list(
    context: &Context,
    root: &Path,
    limit: usize,
    deadline: Deadline,
    is_wanted: impl Fn(&Path) -> bool,
) -> Result<Listing> {
    let (mut listing, mut unread) = (Listing::new(), vec![(root.to_owned(), root.metadata()?, 0)]);
    while let Some((path, facts, device_above)) = unread.pop() {
        if facts.dev() != device_above && !facts.is_symlink() && is_kernels(&path) {
            continue;
        }
        for entry in facts.is_dir().then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten() {
            let entry = entry?;
            ensure!(listing.len() + unread.len() < limit, "it has more than {limit} files");
            if is_wanted(&entry.path()) {
                unread.push((entry.path(), entry.metadata()?, facts.dev()));
            }
            deadline.check()?;
        }
        listing.insert(path, facts);
        context.note_progress();
    }
    Ok(listing)
}

/// Of each one's kind, mode and contents. With a `budget`, large files are only sampled, and the host keeps the digests.
pub fn digests(
    digests: &Digests,
    listing: &Listing,
    budget: Option<u64>,
    deadline: Deadline,
) -> Result<BTreeMap<PathBuf, String>> {
    let lengths = listing.values().filter(|facts| facts.is_file()).map(Metadata::len);
    let (extent, found) = (Extent::by_length(lengths, budget.unwrap_or(u64::MAX)), Mutex::new(BTreeMap::new()));
    try_each_in_parallel(listing.iter(), digests::THREADS, |(path, facts)| {
        deadline.check()?;
        let contents = if facts.is_file() && facts.len() > 0 {
            let stamp = budget.and_then(|_| digests::stamp(path, facts));
            let part = Part { stamp, len: facts.len(), extent: extent(facts.len()) };
            digests.of_path(path, facts, &part).with_context(|| format!("cannot read {}", path.display()))?
        } else {
            format!("{:?}", facts.is_symlink().then(|| path.read_link().ok()))
        };
        found.lock().insert(path.clone(), short_hash(format!("{:o} {contents}", facts.mode())));
        Ok(())
    })?;
    Ok(found.into_inner())
}
