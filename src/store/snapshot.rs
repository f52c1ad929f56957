//! Opening a published snapshot, which is untrusted input.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use nix::libc::O_NONBLOCK;

use super::index::{self, Index, Pack};
use super::manifest::{self, Facts, Manifest, Sizes};
use super::stream::Stream;
use crate::error::Damage;

/// An index takes 61 bytes for a chunk of 256 KiB, so this allows for more than 16 TiB.
const MAX_INDEX: u64 = 4 << 30;

/// A snapshot whose manifest and index are verified, and whose packs have the right sizes.
pub struct Snapshot {
    pub path: PathBuf,
    manifest: Manifest,
    pub(super) index: Index,
}

impl Snapshot {
    pub fn open(path: &Path) -> Result<Self> {
        let path = crate::sys::files::absolute_text_path(path)?;
        let manifest_path = path.join(manifest::FILE_NAME);
        match manifest_path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(unreadable(&path, error)),
            Err(_) if path.is_dir() => bail!(
                "{} is not a snapshot: it has no {}, which a checkpoint writes last; check the path or take the snapshot again",
                path.display(),
                manifest::FILE_NAME
            ),
            Err(_) => bail!("there is no directory {}; check the path", path.display()),
            Ok(_) => {}
        }
        let manifest = Manifest::decode(&read(&manifest_path, |len| len <= manifest::MAX_LEN)?, &manifest_path)?;

        let index_path = path.join(index::FILE_NAME);
        let bytes = read(&index_path, |len| len == manifest.index_bytes && len <= MAX_INDEX)?;
        if blake3::hash(&bytes).to_hex().as_str() != manifest.index_blake3 {
            bail!(Damage::new(&index_path, 0, "it does not match the hash in the manifest"));
        }
        let index = Index::decode(&bytes).map_err(|bad| Damage::new(&index_path, bad.offset, bad.problem))?;
        let snapshot = Self { path, manifest, index };
        snapshot.index.packs.iter().try_for_each(|pack| snapshot.open_pack(pack).map(drop))?;
        Ok(snapshot)
    }

    pub(super) fn open_pack(&self, pack: &Pack) -> Result<(File, PathBuf)> {
        let path = self.path.join(pack.name.file_name());
        let (file, len) = open_regular(&path)?;
        if len != pack.len {
            bail!(Damage::new(&path, len.min(pack.len), format!("it has {len} bytes instead of {}", pack.len)));
        }
        Ok((file, path))
    }

    pub fn pack_files(&self) -> impl Iterator<Item = Result<File>> {
        self.index.packs.iter().map(|pack| Ok(self.open_pack(pack)?.0))
    }

    pub fn version(&self) -> u32 {
        self.manifest.version
    }

    pub fn facts(&self) -> &Facts {
        &self.manifest.facts
    }

    pub fn sizes(&self) -> Sizes {
        Sizes::of(&self.index, self.manifest.lineage)
    }

    pub fn pack_count(&self) -> usize {
        self.index.packs.len()
    }

    pub fn chunk_count(&self) -> usize {
        self.index.chunks.len()
    }

    pub fn streams(&self) -> &BTreeMap<String, Stream> {
        &self.index.streams
    }

    pub fn stream(&self, name: &str) -> Result<&Stream> {
        let missing = || Damage::new(&self.path.join(index::FILE_NAME), 0, format!("it lacks the stream {name}"));
        Ok(self.index.streams.get(name).ok_or_else(missing)?)
    }
}

fn unreadable(path: &Path, error: io::Error) -> anyhow::Error {
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied => "; a snapshot is private to its owner, so run as that user",
        _ => "",
    };
    anyhow!("cannot read {}: {error}{remedy}", path.display())
}

fn open_regular(path: &Path) -> Result<(File, u64)> {
    // Checked before opening, since opening a device can have effects and a FIFO would block.
    match path.symlink_metadata() {
        Ok(facts) if facts.is_file() => {}
        Ok(_) => bail!(Damage::new(path, 0, "it is not a regular file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => bail!(Damage::new(path, 0, "it is missing")),
        Err(error) => return Err(unreadable(path, error)),
    }
    let flags = O_NONBLOCK | nix::libc::O_NOFOLLOW;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).map_err(|error| unreadable(path, error))?;
    // io_uring would take O_NONBLOCK as an order not to wait for the disk.
    nix::fcntl::fcntl(&file, nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::empty()))?;
    let len = file.metadata()?.len();
    Ok((file, len))
}

fn read(path: &Path, plausible: impl Fn(u64) -> bool) -> Result<Vec<u8>> {
    let (file, len) = open_regular(path)?;
    if !plausible(len) {
        bail!(Damage::new(path, 0, format!("its length of {len} bytes is wrong")));
    }
    let mut bytes = Vec::new();
    file.take(len).read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}
