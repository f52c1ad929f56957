//! A directory on its way to being a snapshot: locked, and emptied again unless it is published.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, ensure};

use super::index::{self, PackName};
use super::manifest;
use crate::disk::{Directory, DiskFile};

const DRAFT_MANIFEST: &str = "manifest.json.draft";

pub struct Staging {
    pub directory: Directory,
    /// While set, the snapshot files in the directory are ours to remove.
    disposable: AtomicBool,
}

/// Removes what a checkpoint that died has left there, unless another has taken the directory.
pub fn remove_unfinished(path: &Path) {
    if path.is_dir() {
        drop(Staging::claim(path));
    }
}

impl Staging {
    pub fn claim(path: &Path) -> Result<Self> {
        let path = crate::sys::files::absolute_text_path(path)?;
        let shown = path.display();
        let unwritable = || format!("cannot write to {shown}; choose a directory that you can write to");
        let directory = Directory::ensure(&path).with_context(unwritable)?;
        ensure!(
            directory.try_lock(),
            "another checkpoint is writing to {shown}; wait for it or choose another directory"
        );
        ensure!(
            !directory.has(manifest::FILE_NAME),
            "{shown} already holds a snapshot; choose another directory or remove it"
        );
        let staging = Self { directory, disposable: AtomicBool::new(true) };
        staging.remove_unpublished_files().with_context(unwritable)?;
        staging.directory.create(DRAFT_MANIFEST).with_context(unwritable)?;
        Ok(staging)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<DiskFile> {
        DiskFile::with_contents(self.directory.create(name)?, self.directory.path.join(name), bytes)
    }

    /// The packs must be synced already. When this returns, the snapshot survives a power cut.
    pub fn publish(&self, index: &[u8], manifest: &[u8]) -> Result<()> {
        let directory = &self.directory;
        let publish = || -> io::Result<()> {
            directory.remove(DRAFT_MANIFEST)?;
            let files = [self.write(index::FILE_NAME, index)?, self.write(DRAFT_MANIFEST, manifest)?];
            files.iter().try_for_each(DiskFile::sync)?;
            directory.sync()?;
            directory.rename(DRAFT_MANIFEST, manifest::FILE_NAME)?;
            directory.sync().and_then(|()| directory.sync_ancestors()).inspect_err(|_| self.withdraw())
        };
        publish().with_context(|| {
            format!("cannot publish the snapshot in {}; check the storage and its free space", directory.path.display())
        })?;
        self.disposable.store(false, SeqCst);
        Ok(())
    }

    /// The packs may go only once the manifest is certain to be gone.
    fn withdraw(&self) {
        if self.directory.remove(manifest::FILE_NAME).and_then(|()| self.directory.sync()).is_err() {
            self.disposable.store(false, SeqCst);
        }
    }

    /// Removes what an unfinished checkpoint wrote, and nothing else.
    fn remove_unpublished_files(&self) -> io::Result<()> {
        let ours = |name: &&String| {
            PackName::is_file_name(name) || [index::FILE_NAME, DRAFT_MANIFEST].contains(&name.as_str())
        };
        self.directory.names()?.iter().filter(ours).try_for_each(|name| self.directory.remove(name))
    }

    pub fn discard(&self) {
        if self.disposable.swap(false, SeqCst) && !self.directory.has(manifest::FILE_NAME) {
            // What cannot be removed now is removed by the next checkpoint into this directory.
            let _ = self.remove_unpublished_files();
            self.directory.unmake();
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.discard();
    }
}
