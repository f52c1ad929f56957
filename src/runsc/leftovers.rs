//! Removing what an interrupted command has left: scratch directories, and bundles that got no container.
//!
//! A command locks each for as long as it has it, so one that is not locked has no owner.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Runsc;
use super::bundle::Bundle;
use super::flags::Flags;
use super::record::Record;
use crate::settings::state_directory;

pub const SCRATCH_PREFIX: &str = "runsnap-scratch-";

/// The container that a bundle is being made for.
#[derive(Serialize, Deserialize)]
struct Purpose {
    root: PathBuf,
    id: String,
}

/// The note of a bundle in the making. It has the bundle's name, and goes when this is dropped.
pub struct Pending {
    pub name: std::ffi::OsString,
    _note: tempfile::NamedTempFile,
}

impl Pending {
    pub fn new(runsc: &Runsc, id: &str) -> Result<Self> {
        let notes = state_directory()?.join("pending");
        DirBuilder::new().recursive(true).mode(0o711).create(&notes)?;
        let note = until_locked(
            || tempfile::Builder::new().prefix("").rand_bytes(16).tempfile_in(&notes),
            |note| note.as_file(),
        )?;
        serde_json::to_writer(&note, &Purpose { root: std::path::absolute(runsc.root())?, id: id.into() })?;
        Ok(Self { name: note.path().file_name().unwrap_or_default().into(), _note: note })
    }
}

/// Makes a file or directory and locks it; again, if a sweep has taken it in between.
pub fn until_locked<T>(make: impl Fn() -> io::Result<T>, file: impl Fn(&T) -> &File) -> io::Result<T> {
    loop {
        let made = make()?;
        if file(&made).lock().is_err() || file(&made).metadata()?.nlink() > 0 {
            return Ok(made);
        }
    }
}

/// The entries that are ours and have no owner, each with its lock.
fn abandoned(directory: &Path, prefix: &'static str) -> impl Iterator<Item = (PathBuf, File)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix)).filter_map(|entry| {
        entry
            .metadata()
            .ok()
            .filter(|metadata| metadata.uid() == nix::unistd::geteuid().as_raw() && !metadata.is_symlink())?;
        File::open(entry.path()).ok().filter(|file| file.try_lock().is_ok()).map(|lock| (entry.path(), lock))
    })
}

pub fn sweep() {
    for (scratch, _lock) in abandoned(&std::env::temp_dir(), SCRATCH_PREFIX) {
        let _ = fs::remove_dir_all(scratch);
    }
    let Ok(state) = state_directory() else { return };
    for (note, lock) in abandoned(&state.join("pending"), "") {
        let path = state.join("bundles").join(note.file_name().unwrap_or_default());
        let is_used = serde_json::from_reader(io::BufReader::new(&lock)).is_ok_and(|Purpose { root, id }| {
            let runsc = Runsc::at(PathBuf::new(), Flags::default().with("root", root));
            Record::exact(&runsc, &id)
                .is_some_and(|record| record.read().is_none_or(|contents| contents.bundle_dir == path))
        });
        // The note of a used one stays, since runsc may have been killed too early to run our hook at `delete`.
        if !is_used && (!path.exists() || Bundle::at(path).remove().is_ok()) {
            let _ = fs::remove_file(note);
        }
    }
}
