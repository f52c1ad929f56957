//! Inheriting packs from an earlier snapshot, by hard link or through a remote target. Its files are only ever read.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Context as _, Result};

use super::known_pages::KnownPages;
use super::pack_files::PackFiles;
use super::pack_writer::{PackWriter, Storage};
use super::scrub::Scrub;
use super::tags_stream;
use crate::disk::Restrictions;
use crate::error::{Damage, Fallback};
use crate::store::format::chunk::Chunk;
use crate::store::format::index::Pack;
use crate::store::format::manifest::{Ancestry, RawFacts};
use crate::store::read::loader::Loader;
use crate::store::read::snapshot::{PackLocation, Snapshot};
use crate::store::read::verify;

pub(super) const UNUSABLE_PARENT: &str = "cannot take over the parent's data";

/// How much of a parent is read. What is found damaged beforehand is written afresh.
#[derive(Clone, Copy, PartialEq)]
pub enum ParentCheck {
    /// All of it, first. For a child that may become the only copy of its data.
    Whole,
    /// The packs that something has written to. For a parent in memory, which is as sound as the workload's own.
    Touched,
    /// Those, and a share of the others beside the child's writing. Damage there fails the child.
    Rolling,
}

pub struct Parent {
    snapshot: Arc<Snapshot>,
    check: ParentCheck,
    /// The packs that have been read, and have failed.
    damaged: Vec<(u32, Damage)>,
}

/// What a child has of its parent.
#[derive(Default)]
pub(super) struct Inheritance {
    /// The child's, but for its own id.
    pub ancestry: Ancestry,
    pub known_pages: Option<KnownPages>,
    /// Whether snapshots that shared the parent's packs have gone since it was written.
    pub follows_removal: bool,
    pub scrub: Option<Scrub>,
    pub fallbacks: Vec<Fallback>,
}

impl Parent {
    pub const UNUSABLE: &str = "cannot use the parent";

    pub fn new(snapshot: Snapshot, check: ParentCheck, restrictions: Restrictions) -> Result<Self> {
        let (touched, snapshot, is_whole) =
            (snapshot.touched_packs()?, Arc::new(snapshot), check == ParentCheck::Whole);
        let mut damaged = Vec::new();
        if is_whole || !touched.is_empty() {
            let _span = snapshot.context.timeline_span("parent", "read back");
            let loader = Loader::start(snapshot.clone(), restrictions)?;
            damaged = verify::damaged_packs(&loader, |pack| is_whole || touched.contains(&pack.name))?;
        }
        Ok(Self { snapshot, check, damaged })
    }

    pub(in crate::store) fn is_verified(&self) -> bool {
        self.check == ParentCheck::Whole
    }

    pub(super) fn facts(&self) -> RawFacts {
        self.snapshot.manifest.facts.clone()
    }

    fn warning_of_damage(&self) -> Option<Fallback> {
        let (_, Damage { file, offset, .. }) = self.damaged.first()?;
        let cause =
            format!("the parent's {} is damaged at offset {offset}, so its data was written afresh", file.display());
        let remedy = "check the storage, and `runsnap verify` the earlier snapshots, which may share that file";
        Some(Fallback::new("parent_damaged", cause, remedy).warning())
    }

    pub(super) fn pass_on(&self, output: &PackWriter) -> Result<Inheritance> {
        // First, while the packs are read through the page cache, where the next child will find most of the tags.
        let mut known_pages = match tags_stream::read(&self.snapshot) {
            Err(error) if error.is::<Damage>() && (self.is_verified() || !self.damaged.is_empty()) => None,
            read => read.context(UNUSABLE_PARENT)?,
        };
        let (manifest, files) = (&self.snapshot.manifest, self.snapshot.pack_files());
        let (links, unlinked) = match (&output.storage, &self.snapshot.location) {
            (Storage::Directory(own), PackLocation::Directory { .. }) => {
                let links = files.iter().flat_map(|file| file.metadata()).map(|metadata| metadata.nlink()).max();
                (links.unwrap_or(0), self.link_packs(output, own)?)
            }
            (Storage::Remote(uploads), PackLocation::Remote(packs)) => {
                uploads.parent_packs.get_or_init(|| packs.clone());
                self.intact_packs().for_each(|(pack, chunks)| output.packs.lock().inherit(pack, None, chunks));
                (uploads.target.relatives(), None)
            }
            _ => anyhow::bail!("a snapshot and its parent must both be in directories, or both in one bucket"),
        };
        if let Some(known) = &mut known_pages {
            let (packs, chunks) = (output.packs.lock(), &self.snapshot.index.chunks);
            known.state.get_mut().renumber(|id| packs.find(&chunks[id as usize].hash));
        }
        let (parent_id, root_id) = (Some(manifest.id()), Some(manifest.root_id()));
        let most_links = if unlinked.is_some() { 0 } else { links + 1 };
        let ancestry = Ancestry { id: None, parent_id, root_id, most_links, unscrubbed_chunks: 0 };
        // Where packs are copied, every unused byte takes room of its own.
        let is_copied = matches!(&output.storage, Storage::Remote(uploads) if !uploads.target.shares_packs());
        let follows_removal = is_copied || links < manifest.ancestry.most_links;
        let is_scrubbed = self.check == ParentCheck::Rolling && self.damaged.is_empty();
        let scrub = is_scrubbed.then(|| Scrub::start(self.snapshot.clone())).transpose()?;
        let fallbacks = unlinked.into_iter().chain(self.warning_of_damage()).collect();
        Ok(Inheritance { ancestry, known_pages, follows_removal, scrub, fallbacks })
    }

    fn intact_packs(&self) -> impl Iterator<Item = (Pack, &[Chunk])> {
        let index = &self.snapshot.index;
        let all = index.packs.iter().copied().zip(index.chunks.chunk_by(|a, b| a.pack == b.pack));
        all.filter(|(_, chunks)| self.damaged.iter().all(|(pack, _)| *pack != chunks[0].pack))
    }

    /// Links the packs now, so that the parent may be deleted during the checkpoint. The chunks of
    /// a pack that is damaged or cannot be linked stay unknown, and are written from memory.
    /// Returns why, if that is so for an intact pack.
    fn link_packs(
        &self,
        output: &PackWriter,
        PackFiles { staging, engine, .. }: &PackFiles,
    ) -> Result<Option<Fallback>> {
        let (directory, mut obstacle) = (&staging.directory, None);
        for (pack, chunks) in self.intact_packs() {
            let (name, file) = (pack.name.file_name(), &self.snapshot.pack_files()[chunks[0].pack as usize]);
            if !is_private(&file.metadata()?) {
                let cause = "belong to another user or are open to others".into();
                obstacle = Some((cause, "give them to this user, with mode 600"));
            } else if let Err(error) = directory.link(&self.snapshot.path.join(&name), &name) {
                let remedy = "put both snapshots on one file system that has hard links";
                obstacle = Some((format!("cannot be linked: {error}"), remedy));
            } else {
                output.packs.lock().inherit(pack, Some(engine.adopt(file.clone(), directory.path.join(name))), chunks);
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
