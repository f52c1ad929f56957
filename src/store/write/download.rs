//! A copy of a snapshot that arrives pack by pack, perhaps in several tries.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::parent::is_private;
use super::staging::Staging;
use crate::context::watchdog::Wait;
use crate::disk::DiskFile;
use crate::error::Damage;
use crate::store::format::index::Pack;
use crate::store::read::pack_check::PackCheck;
use crate::store::read::snapshot::Snapshot;
use crate::sys::MIB;

pub struct Download(Staging, Vec<Pack>);

/// A pack that is verified as far as it has been written.
pub struct PackDownload<'a> {
    check: PackCheck<'a>,
    file: DiskFile,
    pub is_linked: bool,
}

impl Download {
    pub fn begin(path: &Path, original: &Snapshot) -> Result<Self> {
        let names = original.pack_checks().map(|check| check.name()).collect();
        Ok(Self(Staging::claim_keeping(&original.context, path, Some(&names))?, original.index.packs.clone()))
    }

    pub fn free_bytes(&self) -> Option<u64> {
        self.0.directory.free_bytes()
    }

    /// Takes over what is intact of an earlier try, or else links an intact copy from a relative.
    pub fn open<'a>(&self, check: PackCheck<'a>, relatives: &[PathBuf]) -> Result<PackDownload<'a>> {
        let (directory, name) = (&self.0.directory, check.name());
        let path = directory.path.join(&name);
        let mut copies = relatives
            .iter()
            .map(|relative| relative.join(&name))
            .filter(|copy| copy.symlink_metadata().is_ok_and(|metadata| metadata.is_file()));
        let mut has_file = directory.has(&name);
        while has_file || copies.any(|copy| directory.link(&copy, &name).is_ok()) {
            if let Some(pack) = self.examine(check.clone(), &path) {
                return Ok(pack);
            }
            directory.remove(&name).with_context(|| format!("cannot remove {}", path.display()))?;
            has_file = false;
        }
        let file = directory.create(&name).with_context(|| cannot_write(&path))?;
        Ok(PackDownload {
            check,
            file: DiskFile::with_contents(&directory.context, file, path, &[])?,
            is_linked: false,
        })
    }

    fn examine<'a>(&self, mut check: PackCheck<'a>, path: &Path) -> Option<PackDownload<'a>> {
        let context = &self.0.directory.context;
        let _wait = Wait::for_storage(context, path);
        let metadata = path
            .symlink_metadata()
            .ok()
            .filter(|metadata| metadata.is_file() && is_private(metadata) && metadata.len() <= check.pack.len)?;
        // A linked file is another snapshot's too, and is never written.
        let (is_linked, mut block) = (metadata.nlink() > 1, vec![0; 4 * MIB]);
        let may_write = !is_linked && !self.0.is_append_only;
        let mut file =
            File::options().read(true).write(may_write).custom_flags(nix::libc::O_NOFOLLOW).open(path).ok()?;
        while let Ok(count @ 1..) = file.read(&mut block)
            && check.feed::<Damage>(&block[..count], |_, _| Ok(())).is_ok()
        {
            context.note_progress();
        }
        let file = DiskFile::with_contents(context, file, path.into(), &[]).ok()?;
        (may_write || check.rewind() == check.pack.len).then_some(PackDownload { check, file, is_linked })
    }

    /// Every pack must be finished.
    pub fn publish(&self, index: &[u8], manifest: &[u8]) -> Result<()> {
        self.0.publish(index, manifest, &self.1)
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; check the storage and its free space, and pull again to go on", path.display())
}

impl PackDownload<'_> {
    /// What has yet to be received, from its start.
    pub fn missing(&mut self) -> std::ops::Range<u64> {
        self.check.rewind()..self.check.pack.len
    }

    pub fn receive(&mut self, bytes: &[u8]) -> Result<()> {
        let DiskFile { file, path, context, .. } = &self.file;
        self.check.feed(bytes, |position, span| {
            let _wait = Wait::for_storage(context, path);
            file.write_all_at(span, position).with_context(|| cannot_write(path))
        })
    }

    pub fn finish(self) -> Result<()> {
        // The kernel tells of a lost write only once, so the next try must not take this file over.
        let synced = self.file.sync().inspect_err(|_| drop(std::fs::remove_file(&self.file.path)));
        synced.with_context(|| cannot_write(&self.file.path))
    }
}
