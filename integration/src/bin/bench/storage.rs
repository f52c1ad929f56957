//! A directory for images, and the speed of what is under it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, PosixFadviseAdvice, fallocate, fcntl, posix_fadvise};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use runsnap_integration::{Tool, files_in};

use crate::Options;
use crate::table::Table;

const BLOCK: usize = 4 << 20;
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

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Plain O_DIRECT transfers from many threads, with no hashing and none of runsnap's code.
    pub fn measure(&self, options: &Options, table: &mut Table) -> Result<()> {
        let (directory, share) = (self.path("limit"), (options.size << 20) / THREADS);
        for _ in 0..options.rounds {
            fs::create_dir(&directory)?;
            for (measure, writing) in [("write and sync (GB/s)", true), ("read (GB/s)", false)] {
                let began = Instant::now();
                std::thread::scope(|scope| {
                    let paths = (0..THREADS).map(|number| directory.join(number.to_string()));
                    let threads: Vec<_> =
                        paths.map(|path| scope.spawn(move || self.transfer(&path, share, writing))).collect();
                    threads.into_iter().try_for_each(|thread| thread.join().expect("a transfer panicked"))
                })?;
                table.add(
                    ["limit", &self.name, measure],
                    Tool::Runsc,
                    (share * THREADS) as f64 / 1e9 / began.elapsed().as_secs_f64(),
                );
                make_cold(&directory)?;
            }
            remove(&directory)?;
        }
        Ok(())
    }

    fn transfer(&self, path: &Path, len: u64, writing: bool) -> Result<()> {
        let file = File::options().read(true).write(true).create(writing).truncate(false).open(path)?;
        let mut block = MmapMut::map_anon(BLOCK)?;
        let _ = block.advise(Advice::HugePage);
        block.iter_mut().enumerate().for_each(|(at, byte)| *byte = (at.wrapping_mul(at) >> 7) as u8);
        if !self.is_tmpfs {
            let _ = fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT));
            let _ = fallocate(&file, FallocateFlags::empty(), 0, len as i64);
        }
        for position in (0..len).step_by(BLOCK) {
            if writing { file.write_all_at(&block, position) } else { file.read_exact_at(&mut block, position) }?;
        }
        Ok(file.sync_all()?)
    }
}
