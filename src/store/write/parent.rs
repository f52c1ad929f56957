//! Inheriting packs from an earlier snapshot, by hard link. Its files are only ever read.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::Result;

use super::pack_writer::PackWriter;
use crate::context::Context;
use crate::disk::Restrictions;
use crate::error::Fallback;
use crate::store::read::loader::Loader;
use crate::store::read::snapshot::Snapshot;
use crate::store::read::verify;
use crate::sys::MIB;

/// Unused bytes in linked packs, as a share of the used bytes, that a child may carry.
const MAX_UNUSED_SHARE: f64 = 0.2;
const SMALL_PACK: u64 = 8 * MIB as u64;
const MAX_SMALL_PACKS: usize = 32;

pub struct Parent {
    snapshot: Arc<Snapshot>,
    /// The packs that failed, if they have been read.
    damaged: Option<Vec<u32>>,
}

impl Parent {
    pub fn open(context: &Context, path: &std::path::Path, verify: bool, restrictions: Restrictions) -> Result<Self> {
        let snapshot = Arc::new(Snapshot::open(context, path)?);
        let damaged =
            verify.then(|| verify::damaged_packs(&Loader::start(snapshot.clone(), restrictions)?)).transpose()?;
        Ok(Self { snapshot, damaged })
    }

    pub(in crate::store) fn is_verified(&self) -> bool {
        self.damaged.is_some()
    }

    /// Links the packs now, so that the parent may be deleted during the checkpoint. The chunks of
    /// a pack that is damaged or cannot be linked stay unknown, and are written from memory.
    /// Returns why, if that is so for an intact pack.
    pub(super) fn link_packs(
        &self,
        PackWriter { packs, staging, engine, .. }: &PackWriter,
    ) -> Result<Option<Fallback>> {
        let (index, mut obstacle) = (&self.snapshot.index, None);
        let packs_with_files = index.packs.iter().zip(self.snapshot.pack_files());
        for ((pack, file), chunks) in packs_with_files.zip(index.chunks.chunk_by(|a, b| a.pack == b.pack)) {
            let (name, directory) = (pack.name.file_name(), &staging.directory);
            if self.damaged.as_ref().is_some_and(|damaged| damaged.contains(&chunks[0].pack)) {
                continue;
            } else if !is_private(&file.metadata()?) {
                let cause = "belong to another user or are open to others".into();
                obstacle = Some((cause, "give them to this user, with mode 600"));
            } else if let Err(error) = directory.link(&self.snapshot.path.join(&name), &name) {
                let remedy = "put both snapshots on one file system that has hard links";
                obstacle = Some((format!("cannot be linked: {error}"), remedy));
            } else {
                packs.lock().inherit(*pack, engine.adopt(file.clone(), directory.path.join(name)), chunks);
            }
        }
        let parent = self.snapshot.path.display();
        let report = |(cause, remedy)| {
            let cause = format!("the parent's data is written again, because packs of {parent} {cause}");
            Fallback::new("parent_not_linked", cause, remedy).slow()
        };
        Ok(obstacle.map(report))
    }
}

/// A link shares its owner and mode, and a snapshot must be private to us.
pub fn is_private(metadata: &std::fs::Metadata) -> bool {
    metadata.mode() & 0o077 == 0 && metadata.uid() == nix::unistd::geteuid().as_raw()
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub pack: usize,
    pub len: u64,
    pub used: u64,
}

/// The inherited packs whose used chunks are to be written anew, so that a long line of children
/// neither grows nor splinters. `total_used` counts the child's own packs too.
pub fn packs_to_rewrite(mut inherited: Vec<Usage>, total_used: u64) -> Vec<usize> {
    inherited.retain(|usage| usage.used > 0);
    inherited.sort_by(|a, b| (a.used * b.len).cmp(&(b.used * a.len)));
    let splintered = inherited.iter().filter(|usage| usage.len < SMALL_PACK).count() > MAX_SMALL_PACKS;
    let mut unused: u64 = inherited.iter().map(|usage| usage.len - usage.used).sum();
    let is_due = |usage: &Usage| {
        let due = 2 * usage.used < usage.len
            || unused as f64 > MAX_UNUSED_SHARE * total_used as f64
            || (splintered && usage.len < SMALL_PACK);
        unused -= if due { usage.len - usage.used } else { 0 };
        due
    };
    inherited.into_iter().filter(is_due).map(|usage| usage.pack).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(len_mib: u64, used_percent: &[u64]) -> Vec<usize> {
        let len = len_mib * MIB as u64;
        let packs: Vec<_> = used_percent
            .iter()
            .enumerate()
            .map(|(pack, percent)| Usage { pack, len, used: len * percent / 100 })
            .collect();
        packs_to_rewrite(packs.clone(), packs.iter().map(|usage| usage.used).sum())
    }

    #[test]
    fn the_emptiest_packs_go_until_little_is_unused() {
        assert_eq!(rewritten(256, &[99, 90, 100, 0]), [0; 0]);
        assert_eq!(rewritten(256, &[100, 100, 100, 100, 100, 40]), [5]);
        assert_eq!(rewritten(256, &[80, 70, 75, 85]), [1]);
    }

    #[test]
    fn many_small_packs_are_merged() {
        assert!(rewritten(1, &[100; MAX_SMALL_PACKS]).is_empty());
        assert_eq!(rewritten(1, &[100; MAX_SMALL_PACKS + 1]).len(), MAX_SMALL_PACKS + 1);
    }
}
