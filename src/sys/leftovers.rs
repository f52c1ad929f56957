//! Files and directories that an interrupted command may leave.
//!
//! A command locks each for as long as it has it, so one that is not locked has no owner.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

const SCRATCH_PREFIX: &str = "runsnap-scratch-";

/// A private directory that goes with its owner, or with the next sweep of its place if that is killed.
pub struct Scratch(tempfile::TempDir, File);

impl Scratch {
    pub fn new(place: &Path) -> io::Result<Self> {
        let make = || loop {
            let mode = PermissionsExt::from_mode(0o700);
            let directory = tempfile::Builder::new().prefix(SCRATCH_PREFIX).permissions(mode).tempdir_in(place)?;
            match File::open(&directory) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                lock => return Ok(Self(directory, lock?)),
            }
        };
        until_locked(make, |scratch| &scratch.1)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn sweep(place: &Path) {
        for (scratch, _lock) in abandoned(place, SCRATCH_PREFIX) {
            let _ = fs::remove_dir_all(scratch);
        }
    }
}

/// Makes a file or directory and locks it; again, if a sweep has taken it in between.
pub fn until_locked<T>(make: impl Fn() -> io::Result<T>, file: impl Fn(&T) -> &File) -> io::Result<T> {
    loop {
        let made = make()?;
        file(&made).lock()?;
        if file(&made).metadata()?.nlink() > 0 {
            return Ok(made);
        }
    }
}

/// The entries that are ours and have no owner, each with its lock.
pub fn abandoned(directory: &Path, prefix: &'static str) -> impl Iterator<Item = (PathBuf, File)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix)).filter_map(|entry| {
        entry
            .metadata()
            .ok()
            .filter(|metadata| metadata.uid() == nix::unistd::geteuid().as_raw() && !metadata.is_symlink())?;
        File::open(entry.path()).ok().filter(|file| file.try_lock().is_ok()).map(|lock| (entry.path(), lock))
    })
}
