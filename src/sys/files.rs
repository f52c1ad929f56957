//! File operations that the standard library lacks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::unistd::{Whence, lseek};

pub fn is_on_tmpfs(file: &File) -> bool {
    fstatfs(file).is_ok_and(|facts| facts.filesystem_type() == TMPFS_MAGIC)
}

/// Whether another process or machine serves it: FUSE, NFS, SMB, 9P, Ceph or Lustre.
pub fn is_served(file: &File) -> bool {
    const MAGICS: [u32; 8] =
        [0x6573_5546, 0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0102_1997, 0x00c3_6400, 0x0bd0_0bd0];
    fstatfs(file).is_ok_and(|facts| MAGICS.contains(&(facts.filesystem_type().0 as u32)))
}

/// The bytes of a sparse file that are backed by storage.
pub fn committed_bytes(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.blocks() * 512)
}

/// The parts of a file that are not holes, in ascending order.
pub fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut position = 0;
    loop {
        let found = lseek(file, position, Whence::SeekData)
            .and_then(|start| Ok((start, lseek(file, start, Whence::SeekHole)?)));
        match found {
            Ok((start, end)) => {
                // A live file can lose the page between the two seeks.
                ranges.extend((start < end).then_some(start as u64..end as u64));
                position = end;
            }
            Err(Errno::ENXIO) => return Ok(ranges),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Fills `bytes` from `position`, or up to the end of the file. Returns the count.
pub fn read_up_to(file: &File, bytes: &mut [u8], position: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], position + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

/// A large snapshot keeps thousands of packs open. If this fails, opening them says so.
pub fn raise_open_file_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|error| io::Error::other(error.to_string()))
}

pub fn is_url(path: &Path) -> bool {
    let scheme = path.to_str().and_then(|text| text.split_once("://"));
    scheme.is_some_and(|(scheme, _)| !scheme.is_empty() && scheme.bytes().all(|c| c.is_ascii_alphanumeric()))
        && !path.exists()
}

/// Paths go into JSON, so they must be text.
pub fn absolute_text_path(path: &Path) -> anyhow::Result<PathBuf> {
    anyhow::ensure!(
        !is_url(path),
        "{} is a URL, where a directory is needed; use `runsnap push` or `pull`",
        path.display()
    );
    let path = std::path::absolute(path)?;
    anyhow::ensure!(path.to_str().is_some(), "{} is not valid UTF-8; choose another name", path.display());
    Ok(path)
}
