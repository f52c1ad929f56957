//! A directory's entries. With `DiskFile`, this is every way in which a snapshot reaches storage.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, RenameFlags, openat, renameat, renameat2};
use nix::sys::stat::{Mode, fstatat};
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};

use super::history::{Event, note};
use crate::context::Context;
use crate::context::watchdog::Wait;

pub struct Directory {
    pub path: PathBuf,
    pub handle: File,
    pub context: Context,
    /// The directories that we made, deepest first.
    created: Vec<PathBuf>,
}

impl Directory {
    /// Creates it, private, if need be.
    pub fn ensure(context: &Context, path: &Path) -> io::Result<Self> {
        let _wait = Wait::for_storage(context, path);
        let created = path.ancestors().take_while(|ancestor| !ancestor.exists()).map(PathBuf::from).collect();
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        Ok(Self { path: path.into(), handle: File::open(path)?, context: context.clone(), created })
    }

    fn wait(&self) -> Wait {
        Wait::for_storage(&self.context, &self.path)
    }

    /// False if somebody else has the lock. Some network file systems cannot lock a directory.
    pub fn try_lock(&self) -> io::Result<bool> {
        let _wait = self.wait();
        crate::sys::locks::try_lock_whole(&self.handle)
    }

    pub fn has(&self, name: &str) -> bool {
        let _wait = self.wait();
        fstatat(&self.handle, name, AtFlags::AT_SYMLINK_NOFOLLOW).is_ok()
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let _wait = self.wait();
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    /// The bytes that we can still write there, if the file system says.
    pub fn free_bytes(&self) -> Option<u64> {
        let _wait = self.wait();
        crate::sys::files::free_bytes(&self.handle)
    }

    /// A new file that only we can read.
    pub fn create(&self, name: &str) -> io::Result<File> {
        let _wait = self.wait();
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let file = openat(&self.handle, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?;
        note(&self.path.join(name), || Event::Created);
        Ok(file.into())
    }

    pub fn link(&self, original: &Path, name: &str) -> io::Result<()> {
        let _wait = self.wait();
        linkat(AT_FDCWD, original, &self.handle, name, AtFlags::empty())?;
        note(&self.path.join(name), || Event::Linked);
        Ok(())
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        let _wait = self.wait();
        unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir)?;
        note(&self.path.join(name), || Event::Removed);
        Ok(())
    }

    /// Never replaces a file.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let _wait = self.wait();
        match renameat2(&self.handle, from, &self.handle, to, RenameFlags::RENAME_NOREPLACE) {
            // The file system lacks the flag, which leaves the lock as the guard.
            Err(Errno::EINVAL | Errno::ENOSYS) if !self.has(to) => renameat(&self.handle, from, &self.handle, to)?,
            other => other?,
        }
        note(&self.path.join(from), || Event::Renamed(to.into()));
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        let _wait = self.wait();
        sync_entries(&self.handle)?;
        note(&self.path.join("."), || Event::EntriesSynced);
        Ok(())
    }

    /// Makes the directory's own name durable. Our caller may have made it a moment ago.
    pub fn sync_ancestors(&self) -> io::Result<()> {
        let _wait = self.wait();
        for parent in self.path.ancestors().skip(1).take(self.created.len().max(1)) {
            match File::open(parent) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                parent => sync_entries(&parent?)?,
            }
        }
        note(&self.path.join("."), || Event::AncestorsSynced);
        Ok(())
    }

    /// Removes the directories that we made, as far as they are empty.
    pub fn remove_created(&self) {
        let _wait = self.wait();
        let _ = self.created.iter().try_for_each(fs::remove_dir);
    }
}

fn sync_entries(directory: &File) -> io::Result<()> {
    match nix::unistd::fsync(directory) {
        // Such a file system has no cache of entries to write back.
        Err(Errno::EINVAL | Errno::ENOSYS | Errno::EOPNOTSUPP) => Ok(()),
        other => Ok(other?),
    }
}
