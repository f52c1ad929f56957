//! A directory on its way to being a snapshot: locked, and emptied again unless it is published.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{RenameFlags, renameat2};

use super::index::{self, PackName};
use super::manifest;

const DRAFT_MANIFEST: &str = "manifest.json.draft";

pub struct Staging {
    pub path: PathBuf,
    /// Holds the lock.
    pub directory: File,
    /// The directories that we made, deepest first.
    created: Vec<PathBuf>,
    /// While set, the snapshot files in the directory are ours to remove.
    disposable: AtomicBool,
}

impl Staging {
    pub fn claim(path: &Path) -> Result<Self> {
        let path = crate::sys::files::absolute_text_path(path)?;
        let unwritable = || format!("cannot write to {}; choose a directory that you can write to", path.display());
        let created = path.ancestors().take_while(|ancestor| !ancestor.exists()).map(PathBuf::from).collect();
        DirBuilder::new().recursive(true).mode(0o700).create(&path).with_context(unwritable)?;
        let directory = File::open(&path).with_context(unwritable)?;
        // Some network file systems cannot lock a directory; publishing still never overwrites.
        if let Err(TryLockError::WouldBlock) = directory.try_lock() {
            bail!("another checkpoint is writing to {}; wait for it or choose another directory", path.display());
        }
        if path.join(manifest::FILE_NAME).symlink_metadata().is_ok() {
            bail!("{} already holds a snapshot; choose another directory or remove it", path.display());
        }
        let staging = Self { path: path.clone(), directory, created, disposable: AtomicBool::new(true) };
        staging.remove_unpublished_files().with_context(unwritable)?;
        staging.create(DRAFT_MANIFEST).with_context(unwritable)?;
        Ok(staging)
    }

    pub fn create(&self, name: &str) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(self.path.join(name))
    }

    /// The packs must be synced already. When this returns, the snapshot survives a power cut.
    pub fn publish(&self, index: &[u8], manifest: &[u8]) -> Result<()> {
        let publish = || -> io::Result<()> {
            fs::remove_file(self.path.join(DRAFT_MANIFEST))?;
            let mut files = [(self.create(index::FILE_NAME)?, index), (self.create(DRAFT_MANIFEST)?, manifest)];
            files.iter_mut().try_for_each(|(file, bytes)| file.write_all(bytes))?;
            files.iter().try_for_each(|(file, _)| file.sync_all())?;
            self.directory.sync_all()?;
            self.rename_manifest()?;
            self.sync_names().inspect_err(|_| drop(fs::remove_file(self.path.join(manifest::FILE_NAME))))
        };
        publish().with_context(|| format!("cannot publish the snapshot in {}", self.path.display()))?;
        self.disposable.store(false, SeqCst);
        Ok(())
    }

    fn rename_manifest(&self) -> io::Result<()> {
        let directory = &self.directory;
        match renameat2(directory, DRAFT_MANIFEST, directory, manifest::FILE_NAME, RenameFlags::RENAME_NOREPLACE) {
            // The file system lacks the flag, which leaves the lock as the guard.
            Err(Errno::EINVAL | Errno::ENOSYS) if !self.path.join(manifest::FILE_NAME).exists() => {
                fs::rename(self.path.join(DRAFT_MANIFEST), self.path.join(manifest::FILE_NAME))
            }
            other => Ok(other?),
        }
    }

    fn sync_names(&self) -> io::Result<()> {
        self.directory.sync_all()?;
        // The caller may have made the directory a moment ago, so its own entry is synced too.
        for parent in self.path.ancestors().skip(1).take(self.created.len().max(1)) {
            match File::open(parent) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                parent => parent?.sync_all()?,
            }
        }
        Ok(())
    }

    /// Removes what an unfinished checkpoint wrote, and nothing else.
    fn remove_unpublished_files(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let ours = |name: &str| PackName::is_file_name(name) || [index::FILE_NAME, DRAFT_MANIFEST].contains(&name);
            if entry.file_name().to_str().is_some_and(ours) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    pub fn discard(&self) {
        if self.disposable.swap(false, SeqCst) && !self.path.join(manifest::FILE_NAME).exists() {
            // What cannot be removed now is removed by the next checkpoint into this directory.
            let _ = self.remove_unpublished_files();
            let _ = self.created.iter().try_for_each(fs::remove_dir);
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.discard();
    }
}
