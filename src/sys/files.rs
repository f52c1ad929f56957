//! File operations that the standard library lacks.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, fallocate, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::unistd::{Whence, lseek};

/// One by which it can be opened again.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Holds what is at that path, without opening it for any use.
pub fn open_place(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_PATH).open(path)
}

/// The same for all names of one file.
pub fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

pub fn is_on_tmpfs(file: &File) -> bool {
    fstatfs(file).is_ok_and(|stats| stats.filesystem_type() == TMPFS_MAGIC)
}

/// Whether another process or machine serves it: FUSE, NFS, SMB, 9P, Ceph or Lustre.
pub fn is_served(file: &File) -> bool {
    const MAGICS: [u32; 8] =
        [0x6573_5546, 0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0102_1997, 0x00c3_6400, 0x0bd0_0bd0];
    fstatfs(file).is_ok_and(|stats| MAGICS.contains(&(stats.filesystem_type().0 as u32)))
}

/// The bytes of a sparse file that are backed by storage.
pub fn committed_bytes(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.blocks() * 512)
}

/// Makes a whole file a hole.
pub fn punch_all(file: &File) -> io::Result<()> {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    Ok(fallocate(file, mode, 0, file.metadata()?.len().max(1) as i64)?)
}

pub fn is_mount_point(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    device(path).is_some() && device(path) != path.parent().and_then(device)
}

/// Of the file system that holds a path.
pub fn used_bytes(path: &Path) -> io::Result<u64> {
    let facts = nix::sys::statvfs::statvfs(path)?;
    Ok((facts.blocks() - facts.blocks_free()) * facts.fragment_size())
}

/// The bytes that we can still write on its file system, if that says.
pub fn free_bytes(file: &File) -> Option<u64> {
    let stats = nix::sys::statvfs::fstatvfs(file).ok().filter(|stats| stats.blocks() > 0)?;
    let blocks = if nix::unistd::geteuid().is_root() { stats.blocks_free() } else { stats.blocks_available() };
    blocks.checked_mul(stats.fragment_size())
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

/// The first position from `position` on that is not in a hole.
pub fn next_data(file: &File, position: u64) -> io::Result<Option<u64>> {
    match lseek(file, position as i64, Whence::SeekData) {
        Err(Errno::ENXIO) => Ok(None),
        found => Ok(Some(found? as u64)),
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

/// Call it before any thread starts. After that, each doubling of the kernel's table of descriptors
/// waits for a grace period of tens of milliseconds.
pub fn grow_descriptor_table() {
    const WANTED: u64 = 4096;
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    // The limit is put back, since runsc inherits it.
    let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    if let Ok(last) = fcntl(io::stderr(), FcntlArg::F_DUPFD_CLOEXEC(WANTED.min(hard).saturating_sub(1) as i32)) {
        let _ = nix::unistd::close(last);
    }
    let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|error| io::Error::other(error.to_string()))
}

/// Replaces a file in one step. Only its owner can read it.
pub fn write_json(directory: &Path, name: &str, value: &impl serde::Serialize) -> anyhow::Result<()> {
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        io::Write::write_all(&mut draft, &serde_json::to_vec(value)?)?;
        anyhow::Ok(draft.persist(directory.join(name)).map(drop)?)
    };
    write().map_err(|error| error.context(format!("cannot write to {}; make room there", directory.display())))
}

/// Puts a program in place in one step, so that nobody runs half of it.
pub fn install_program(
    directory: &Path,
    name: &str,
    fill: impl FnOnce(File) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let draft = tempfile::NamedTempFile::new_in(directory)?;
    fill(draft.as_file().try_clone()?)?;
    draft.as_file().set_permissions(std::fs::Permissions::from_mode(0o755))?;
    draft.persist(directory.join(name))?;
    Ok(())
}

/// Makes it, and the state directory that it is in, if need be.
pub fn open_state_file(directory: &Path, name: &str) -> io::Result<File> {
    let _ = std::fs::DirBuilder::new().recursive(true).mode(0o711).create(directory);
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(directory.join(name))
}
