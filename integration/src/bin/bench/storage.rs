//! A directory for images, and the speed of what is under it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, PosixFadviseAdvice, fallocate, fcntl, posix_fadvise};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use runsnap_integration::{Tool, files_in};

use crate::Options;
use crate::measuring::{on_each, seconds};
use crate::table::Table;

const BLOCK: usize = 4 << 20;
const PAGE: u64 = 4096;
const THREADS: u64 = 16;

pub struct Storage {
    scratch: tempfile::TempDir,
    pub name: String,
    pub is_tmpfs: bool,
}

/// Syncs an image, as stock runsc does not.
pub fn make_durable(image: &Path) -> Result<()> {
    let paths = files_in(image).into_iter().chain(image.ancestors().take(2).map(PathBuf::from));
    Ok({ paths }.try_for_each(|path| File::open(path)?.sync_all())?)
}

pub fn make_cold(image: &Path) -> Result<()> {
    files_in(image)
        .iter()
        .try_for_each(|path| Ok(posix_fadvise(File::open(path)?, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?))
}

/// Also waits for the file system to finish with it, which would otherwise slow the next run.
pub fn remove(image: &Path) -> Result<()> {
    fs::remove_dir_all(image)?;
    Ok(nix::unistd::syncfs(File::open(image.parent().unwrap_or(image))?)?)
}

impl Storage {
    pub fn in_directory(directory: &Path) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("runsnap-bench-").tempdir_in(directory);
        let scratch = scratch.with_context(|| format!("cannot write to {}", directory.display()))?;
        Ok(Self {
            scratch,
            name: directory.display().to_string(),
            is_tmpfs: statfs(directory)?.filesystem_type() == TMPFS_MAGIC,
        })
    }

    /// What its files take of the host's memory for good.
    pub fn gigabytes_in_memory(&self) -> f64 {
        let facts = self.is_tmpfs.then(|| nix::sys::statvfs::statvfs(&self.path("")).ok()).flatten();
        facts.map_or(0.0, |facts| ((facts.blocks() - facts.blocks_free()) * facts.fragment_size()) as f64 / 1e9)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn measure(&self, options: &Options, table: &mut Table) -> Result<()> {
        let bytes = options.size << 20;
        for _ in 0..options.rounds {
            for (measure, time) in ["write and sync (GB/s)", "read (GB/s)"].into_iter().zip(self.time_alone(bytes)?) {
                table.add(["limit", &self.name, measure], Tool::Runsc, bytes as f64 / 1e9 / time);
            }
        }
        Ok(())
    }

    /// The seconds to write and sync `bytes`, and to read them cold: plain O_DIRECT transfers from
    /// many threads, with no hashing and none of runsnap's code.
    pub fn time_alone(&self, bytes: u64) -> Result<[f64; 2]> {
        let (directory, share) = (self.path("limit"), (bytes / THREADS).next_multiple_of(PAGE));
        let mut blocks = (0..THREADS).map(|_| filled_block()).collect::<Result<Vec<_>>>()?;
        fs::create_dir(&directory)?;
        let mut time = |writing| {
            let files = (0..THREADS).map(|number| directory.join(number.to_string())).zip(&mut blocks);
            let (time, ()) = seconds(|| on_each(files, |(path, block)| self.transfer(&path, share, block, writing)))?;
            make_cold(&directory).map(|()| time)
        };
        let times = [time(true)?, time(false)?];
        remove(&directory).map(|()| times)
    }

    fn transfer(&self, path: &Path, len: u64, block: &mut [u8], writing: bool) -> Result<()> {
        let file = File::options().read(true).write(true).create(writing).truncate(false).open(path)?;
        if !self.is_tmpfs {
            let _ = fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT));
            let _ = fallocate(&file, FallocateFlags::empty(), 0, len as i64);
        }
        for position in (0..len).step_by(BLOCK) {
            let part = &mut block[..BLOCK.min((len - position) as usize)];
            if writing { file.write_all_at(part, position) } else { file.read_exact_at(part, position) }?;
        }
        Ok(file.sync_all()?)
    }
}

fn filled_block() -> Result<MmapMut> {
    let mut block = MmapMut::map_anon(BLOCK)?;
    let _ = block.advise(Advice::HugePage);
    blake3::Hasher::new().finalize_xof().fill(&mut block);
    Ok(block)
}
