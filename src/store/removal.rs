//! Removing a snapshot that nobody is using, and none of the other files in its directory.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::format::index::PackName;
use super::{INDEX_FILE, MANIFEST_FILE};
use crate::sys::locks;

/// The manifest's name from the first step to the last, by which the next removal knows what a killed one has left.
pub const REMOVED_MANIFEST: &str = "manifest.json.removed";

pub fn is_snapshot_file(name: &str) -> bool {
    PackName::is_file_name(name) || [INDEX_FILE, MANIFEST_FILE].contains(&name)
}

/// The locks of a writer and of all readers.
pub struct Removal<'a> {
    path: &'a Path,
    directory: File,
    manifest: Option<File>,
}

fn lock(path: &Path) -> io::Result<Option<File>> {
    // Where that is allowed it is opened for writing, which a lock on NFS needs.
    let file = File::options().read(true).write(true).open(path).or_else(|_| File::open(path))?;
    Ok(locks::try_lock_whole(&file)?.then_some(file))
}

impl<'a> Removal<'a> {
    /// None if the snapshot is in use.
    pub fn of_snapshot(path: &'a Path) -> io::Result<Option<Self>> {
        // Only once the removal is certain, since the manifest's lock turns readers away.
        let Some(directory) = lock(path)? else { return Ok(None) };
        Ok(lock(&path.join(MANIFEST_FILE))?.map(|manifest| Self { path, directory, manifest: Some(manifest) }))
    }

    /// Its readers are bound to fail, so only a writer keeps it.
    pub fn of_damaged(path: &'a Path) -> io::Result<Option<Self>> {
        let manifest = Some(File::open(path.join(MANIFEST_FILE))?);
        Ok(lock(path)?.map(|directory| Self { path, directory, manifest }))
    }

    /// None unless a removal has been interrupted there, and nobody has taken the directory since.
    pub fn of_remains(path: &'a Path) -> io::Result<Option<Self>> {
        let is_remains = |_: &File| path.join(REMOVED_MANIFEST).exists() && !path.join(MANIFEST_FILE).exists();
        Ok(lock(path)?.filter(is_remains).map(|directory| Self { path, directory, manifest: None }))
    }

    /// The directory goes too, if that leaves it empty.
    pub fn finish(self) -> io::Result<()> {
        if self.manifest.is_some() {
            fs::rename(self.path.join(MANIFEST_FILE), self.path.join(REMOVED_MANIFEST))?;
            // Or a power cut could leave a manifest without its packs.
            self.directory.sync_all()?;
        }
        for entry in fs::read_dir(self.path)? {
            let entry = entry?;
            if is_snapshot_file(&entry.file_name().to_string_lossy()) {
                fs::remove_file(entry.path())?;
            }
        }
        fs::remove_file(self.path.join(REMOVED_MANIFEST))?;
        let _ = fs::remove_dir(self.path);
        Ok(())
    }
}
