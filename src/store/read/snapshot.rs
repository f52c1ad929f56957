//! Opening a published snapshot, which is untrusted input.

use std::collections::{BTreeMap, HashSet};
use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail};
use nix::libc::O_NONBLOCK;

use super::pack_check::PackCheck;
use super::remote_packs::RemotePacks;
use crate::context::Context;
use crate::context::watchdog::Wait;
use crate::error::{Damage, ErrorKind, Incompatible};
use crate::store::Hold;
use crate::store::format::block::{BLOCK, HASH_OF_ZEROS, Hash};
use crate::store::format::index::{self, Index, Pack, PackName};
use crate::store::format::manifest::{self, Manifest, SHARED_PACKS, Sizes};
use crate::store::format::stream::{Content, Extent, Stream};
use crate::sys::paths::absolute_text_path;

/// A snapshot whose manifest and index are verified, and whose packs have the right sizes.
/// Its files stay open, so that the directory may be removed while pages still load.
pub struct Snapshot {
    /// Or a URL.
    pub path: PathBuf,
    /// That of whatever reads it.
    pub context: Context,
    pub manifest: Manifest,
    pub(in crate::store) index: Index,
    pub(in crate::store) location: PackLocation,
}

pub(in crate::store) enum PackLocation {
    Directory { index_file: File, pack_files: Vec<Arc<File>>, hold: Hold },
    Remote(Arc<dyn RemotePacks>),
}

impl Snapshot {
    pub fn open(context: &Context, path: &Path) -> Result<Self> {
        let path = absolute_text_path(path)?;
        crate::sys::files::raise_open_file_limit();
        let _wait = Wait::for_storage(context, &path);
        let manifest_path = path.join(manifest::FILE_NAME);
        match manifest_path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(unreadable(&path, error)),
            Err(_) if path.is_dir() => bail!(
                ErrorKind::NotFound.error(format!("{} is not a snapshot: it has no {}, which a checkpoint writes last; check the path or take the snapshot again",
                path.display(),
                manifest::FILE_NAME))),
            Err(_) => bail!(ErrorKind::NotFound.error(format!("there is no directory {}; check the path", path.display()))),
            Ok(metadata) if metadata.is_symlink() && path.join(index::FILE_NAME).is_symlink() => {
                bail!(Incompatible(format!(
                    "the files in {} are symbolic links, which runsnap does not follow; name the directory that they \
                 lead to, or copy it with `cp -a` or `cp -al`",
                    path.display()
                )))
            }
            Ok(_) => {}
        }
        let (bytes, file) = read_manifest(context, &manifest_path)?;
        let (hold, manifest) = (Hold::take(file, &manifest_path)?, Manifest::decode(&bytes, &manifest_path)?);
        let partial = format!(
            "{} is a copy of a bucket's snapshot without the packs that it shares; get it with `runsnap pull`",
            path.display()
        );
        anyhow::ensure!(!manifest.shared_packs, Incompatible(partial));
        let index_path = path.join(index::FILE_NAME);
        let (index_file, len) = open_regular(context, &index_path)?;
        let mut watched = Watched { context, file: &index_file, failure: None };
        let index = manifest.read_index(&mut watched, len, &index_path);
        let index = watched.failure.map_or_else(|| Ok(index?), |error| Err(unreadable(&index_path, error)))?;
        let pack_files = index.packs.iter().map(|pack| open_pack(context, &path, pack)).collect::<Result<_>>()?;
        Ok(Self {
            path,
            context: context.clone(),
            manifest,
            index,
            location: PackLocation::Directory { index_file, pack_files, hold },
        })
    }

    /// `reach` is given the packs, and returns the way to them.
    pub fn remote(
        context: &Context,
        url: PathBuf,
        manifest: Manifest,
        index: &[u8],
        reach: impl FnOnce(&[Pack]) -> Result<Arc<dyn RemotePacks>>,
    ) -> Result<Self> {
        let index = manifest.read_index(index, index.len() as u64, &url.join(index::FILE_NAME))?;
        Ok(Self {
            path: url,
            context: context.clone(),
            manifest,
            location: PackLocation::Remote(reach(&index.packs)?),
            index,
        })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.location, PackLocation::Remote(_))
    }

    /// For whoever closes it, and has another process open it again.
    pub fn hold(&self) -> Option<Hold> {
        if let PackLocation::Directory { hold, .. } = &self.location { Some(hold.clone()) } else { None }
    }

    /// The packs that something has written to since they were published. A bucket does not tell.
    pub(in crate::store) fn touched_packs(&self) -> io::Result<HashSet<PackName>> {
        let (mut touched, _wait) = (HashSet::new(), Wait::for_storage(&self.context, &self.path));
        if let PackLocation::Directory { index_file, pack_files, .. } = &self.location {
            let published = index_file.metadata()?.modified()?;
            for (pack, file) in self.index.packs.iter().zip(pack_files) {
                touched.extend((file.metadata()?.modified()? > published).then_some(pack.name));
            }
        }
        Ok(touched)
    }

    /// Empty if it is remote.
    pub fn pack_files(&self) -> &[Arc<File>] {
        if let PackLocation::Directory { pack_files, .. } = &self.location { pack_files } else { &[] }
    }

    pub fn pack_checks(&self) -> impl Iterator<Item = PackCheck<'_>> {
        let by_pack = (0..).zip(&self.index.packs).zip(self.index.chunks.chunk_by(|a, b| a.pack == b.pack));
        by_pack.map(|((number, pack), chunks)| PackCheck::new(*pack, self.pack_path(number), chunks))
    }

    /// The files of the index and the manifest, which are read again, and must not have changed.
    pub fn descriptions(&self) -> Result<[Vec<u8>; 2]> {
        let context = &self.context;
        let [index_path, manifest_path] = [index::FILE_NAME, manifest::FILE_NAME].map(|name| self.path.join(name));
        let (manifest, mut index) = (read_manifest(context, &manifest_path)?.0, Vec::new());
        open_regular(context, &index_path)?.0.take(self.manifest.index_bytes).read_to_end(&mut index)?;
        let hashes = [Manifest::decode(&manifest, &manifest_path)?.index_blake3, blake3::hash(&index).to_string()];
        anyhow::ensure!(
            hashes.iter().all(|hash| *hash == self.manifest.index_blake3),
            Damage::new(&index_path, 0, "it has changed")
        );
        Ok([index, manifest])
    }

    pub(in crate::store) fn pack_path(&self, pack: u32) -> PathBuf {
        let directory = if self.manifest.shared_packs { &self.path.with_file_name(SHARED_PACKS) } else { &self.path };
        directory.join(self.index.packs[pack as usize].name.file_name())
    }

    /// For a range of a stream of blocks.
    pub fn block_hashes(&self, name: &str, range: Range<u64>) -> Result<Vec<Hash>> {
        let mut hashes = Vec::new();
        for Extent { content, len } in self.stream(name)?.extents_in(range) {
            match content {
                Content::Zeros if len.is_multiple_of(BLOCK as u64) => {
                    hashes.extend(std::iter::repeat_n(*HASH_OF_ZEROS, len as usize / BLOCK))
                }
                Content::Slice { chunk, offset: 0 } if len == BLOCK as u64 => {
                    hashes.push(self.index.chunks[chunk as usize].hash)
                }
                _ => bail!(Damage::new(
                    &self.path.join(index::FILE_NAME),
                    0,
                    format!("{name} is not made of whole blocks")
                )),
            }
        }
        Ok(hashes)
    }

    pub fn version(&self) -> u32 {
        self.manifest.version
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

/// Each read counts as progress, since an index may be large.
struct Watched<'a> {
    context: &'a Context,
    file: &'a File,
    /// Storage that fails for a moment must not pass for damage.
    failure: Option<io::Error>,
}

impl Read for Watched<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.context.note_progress();
        self.file.read(bytes).map_err(|error| self.failure.insert(error).kind().into())
    }
}

pub(super) fn unreadable(path: &Path, error: io::Error) -> anyhow::Error {
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied => "; a snapshot is private to its owner, so run as that user",
        _ => "",
    };
    anyhow!("cannot read {}: {error}{remedy}", path.display())
}

fn open_pack(context: &Context, directory: &Path, pack: &Pack) -> Result<Arc<File>> {
    let path = directory.join(pack.name.file_name());
    let (file, len) = open_regular(context, &path)?;
    if len != pack.len {
        bail!(Damage::new(&path, len.min(pack.len), format!("it has {len} bytes instead of {}", pack.len)));
    }
    Ok(file.into())
}

fn open_regular(context: &Context, path: &Path) -> Result<(File, u64)> {
    let _wait = Wait::for_storage(context, path);
    // Checked before opening, since opening a device can have effects and a FIFO would block.
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_file() => {}
        Ok(metadata) if metadata.is_symlink() => {
            bail!(Damage::new(path, 0, "it is not a regular file but a symbolic link"))
        }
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

/// Of the snapshot in a directory, without a look at its other files.
pub fn peek_manifest(context: &Context, directory: &Path) -> Result<Manifest> {
    let path = directory.join(manifest::FILE_NAME);
    Manifest::decode(&read_manifest(context, &path)?.0, &path)
}

fn read_manifest(context: &Context, path: &Path) -> Result<(Vec<u8>, File)> {
    let (file, len) = open_regular(context, path)?;
    if len > manifest::MAX_LEN {
        bail!(Damage::new(path, 0, format!("its length of {len} bytes is above the limit of 1 MiB")));
    }
    let mut bytes = Vec::new();
    (&file).take(len).read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
    Ok((bytes, file))
}
