//! A directory on its way to being a snapshot: locked, and emptied again unless it is published.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context as _, Result, ensure};
use nix::libc::{ENOSYS, EOPNOTSUPP, EPERM};

use crate::context::Context;
use crate::context::watchdog::Wait;
use crate::disk::{Directory, DiskFile};
use crate::error::ErrorKind;
use crate::store::format::index::{self, Pack, PackName};
use crate::store::format::manifest;
use crate::store::removal::REMOVED_MANIFEST;
use crate::sys::files::is_served;
use crate::sys::paths::absolute_text_path;

/// It is there from the claim of a directory until its snapshot is published.
pub const DRAFT_MANIFEST: &str = "manifest.json.draft";

pub struct Staging {
    pub directory: Directory,
    /// As on mounted object storage: a file is written once, front to back, and ends when it is closed.
    pub is_append_only: bool,
    /// While set, the snapshot files in the directory are ours to remove.
    disposable: AtomicBool,
    /// Whether the file with the index's name is ours.
    owns_index: AtomicBool,
}

/// Removes what a checkpoint that died has left there, unless another has taken the directory.
pub fn remove_unfinished(context: &Context, path: &Path) {
    if path.is_dir() {
        drop(Staging::claim(context, path));
    }
}

fn is_unpublished_file(name: &str) -> bool {
    PackName::is_file_name(name) || [DRAFT_MANIFEST, REMOVED_MANIFEST].contains(&name)
}

fn foreign_index(directory: &Path) -> String {
    let (shown, name) = (directory.display(), index::FILE_NAME);
    format!("{shown} has an {name} that is not runsnap's; move that away or choose another directory")
}

/// It starts as ours do, or else it is blank, as after a power cut, and lies among our other files.
fn is_unfinished_index(directory: &Directory) -> bool {
    let (path, mut start) = (directory.path.join(index::FILE_NAME), Vec::new());
    let _wait = Wait::for_storage(&directory.context, &path);
    let is_ours = |name: &String| PackName::is_file_name(name) || name == DRAFT_MANIFEST;
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
        && File::open(&path).and_then(|file| file.take(index::MAGIC.len() as u64).read_to_end(&mut start)).is_ok()
        && (start == index::MAGIC
            || (start.iter().zip(index::MAGIC).all(|(found, ours)| *found == 0 || *found == ours)
                && directory.names().is_ok_and(|names| names.iter().any(is_ours))))
}

impl Staging {
    pub fn claim(context: &Context, path: &Path) -> Result<Self> {
        Self::claim_keeping(context, path, None)
    }

    /// With `kept`, those packs stay, now and after a failure, for a transfer to go on from.
    pub fn claim_keeping(context: &Context, path: &Path, kept: Option<&HashSet<String>>) -> Result<Self> {
        let path = absolute_text_path(path)?;
        let shown = path.display();
        let unwritable = || format!("cannot write to {shown}; choose a directory that you can write to");
        let directory = Directory::ensure(context, &path).with_context(unwritable)?;
        let lock = directory.try_lock();
        ensure!(
            !matches!(lock, Ok(false)),
            ErrorKind::Busy
                .error(format!("another checkpoint is writing to {shown}; wait for it or choose another directory"))
        );
        ensure!(
            !directory.has(manifest::FILE_NAME),
            ErrorKind::Exists.error(format!("{shown} already holds a snapshot; choose another directory or remove it"))
        );
        let owns_index = directory.has(index::FILE_NAME);
        ensure!(!owns_index || is_unfinished_index(&directory), foreign_index(&path));
        let (disposable, owns_index) = (AtomicBool::new(lock.is_ok() && kept.is_none()), AtomicBool::new(owns_index));
        let mut staging = Self { directory, is_append_only: false, disposable, owns_index };
        match lock {
            Ok(_) => staging.remove_unpublished_files(kept).with_context(unwritable)?,
            // Whoever has made those files may be alive. Of two that find none, one gets the draft.
            Err(error) => ensure!(
                !staging.directory.names()?.iter().any(|name| is_unpublished_file(name)),
                ErrorKind::Busy.error(format!(
                    "{shown} holds part of a snapshot, and {error}; remove that if no checkpoint is writing there, or \
                     choose another directory"
                ))
            ),
        }
        let probe = staging.directory.create(DRAFT_MANIFEST).with_context(unwritable)?;
        *staging.disposable.get_mut() = kept.is_none();
        staging.is_append_only = is_served(&probe) && probe.set_len(1).is_err();
        Ok(staging)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<DiskFile> {
        let file = self.directory.create(name)?;
        self.owns_index.fetch_or(name == index::FILE_NAME, SeqCst);
        DiskFile::with_contents(&self.directory.context, file, self.directory.path.join(name), bytes)
    }

    /// The packs must be synced already. When this returns, the snapshot survives a power cut.
    pub fn publish(&self, index: &[u8], manifest: &[u8], packs: &[Pack]) -> Result<()> {
        let directory = &self.directory;
        ensure!(!directory.has(index::FILE_NAME), foreign_index(&directory.path));
        let publish = || -> io::Result<()> {
            directory.remove(DRAFT_MANIFEST)?;
            let files = [self.write(index::FILE_NAME, index)?, self.write(DRAFT_MANIFEST, manifest)?];
            files.into_iter().try_for_each(|file| file.sync())?;
            directory.sync()?;
            match directory.rename(DRAFT_MANIFEST, manifest::FILE_NAME) {
                // Mounted object storage may not rename, but there a file appears whole or not at all.
                Err(error) if matches!(error.raw_os_error(), Some(ENOSYS | EOPNOTSUPP | EPERM)) => {
                    let file = directory.create(manifest::FILE_NAME)?;
                    let written = DiskFile::with_contents(
                        &directory.context,
                        file,
                        directory.path.join(manifest::FILE_NAME),
                        manifest,
                    );
                    written.and_then(|file| file.sync()).inspect_err(|_| self.withdraw())?;
                    let _ = directory.remove(DRAFT_MANIFEST);
                }
                renamed => renamed?,
            }
            directory.sync().and_then(|()| directory.sync_ancestors()).inspect_err(|_| self.withdraw())
        };
        publish().with_context(|| {
            format!("cannot publish the snapshot in {}; check the storage and its free space", directory.path.display())
        })?;
        self.check_presence(packs).inspect_err(|_| self.withdraw())?;
        self.disposable.store(false, SeqCst);
        Ok(())
    }

    /// Writes to a file go on after it has been removed, so this looks for each as a reader will.
    fn check_presence(&self, packs: &[Pack]) -> Result<()> {
        let _wait = Wait::for_storage(&self.directory.context, &self.directory.path);
        let files = packs.iter().map(|pack| (pack.name.file_name(), Some(pack.len)));
        for (name, len) in files.chain([index::FILE_NAME, manifest::FILE_NAME].map(|name| (name.into(), None))) {
            let path = self.directory.path.join(name);
            ensure!(
                path.symlink_metadata().is_ok_and(|metadata| len.is_none_or(|len| metadata.size() == len)),
                "{} was removed or changed while the snapshot was being written; keep other programs out of that directory",
                path.display()
            );
        }
        Ok(())
    }

    /// The packs may go only once the manifest is certain to be gone.
    fn withdraw(&self) {
        if self.directory.remove(manifest::FILE_NAME).and_then(|()| self.directory.sync()).is_err() {
            self.disposable.store(false, SeqCst);
        }
    }

    /// Removes what an unfinished checkpoint wrote, and nothing else.
    fn remove_unpublished_files(&self, kept: Option<&HashSet<String>>) -> io::Result<()> {
        let owns_index = self.owns_index.swap(false, SeqCst);
        let ours = |name: &&String| is_unpublished_file(name) || (owns_index && *name == index::FILE_NAME);
        self.directory
            .names()?
            .iter()
            .filter(ours)
            .filter(|name| kept.is_none_or(|kept| !kept.contains(*name)))
            .try_for_each(|name| self.directory.remove(name))
    }

    pub fn discard(&self) {
        if self.disposable.swap(false, SeqCst) && !self.directory.has(manifest::FILE_NAME) {
            // What cannot be removed now is removed by the next checkpoint into this directory.
            let _ = self.remove_unpublished_files(None);
            self.directory.remove_created();
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.discard();
    }
}
