//! Reading the packs of a snapshot that is here, through the page cache or past it.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;

use super::plan::Read;
use super::snapshot::Snapshot;
use crate::disk::{self, Buffer, Direction, DiskFile, Done, Engine, Request, Restrictions, Transfer, TransferError};
use crate::error::Fallback;
use crate::sys::cache::{ReaderLock, cached_share};

pub struct Files {
    pub engine: Engine,
    /// Whether a read is only a memory copy, best made by the core that then hashes the bytes.
    pub in_memory: bool,
    packs: Vec<Arc<DiskFile>>,
    reader_lock: ReaderLock,
    /// Whether O_DIRECT was given up because the page cache is faster here.
    prefers_cache: AtomicBool,
}

impl Files {
    pub fn open(snapshot: &Snapshot, index_file: &File, restrictions: Restrictions, group: u64) -> Result<Self> {
        let engine = Engine::for_directory(&snapshot.context, index_file, restrictions)?;
        let adopt = |(number, file): (u32, &Arc<File>)| engine.adopt(file.clone(), snapshot.pack_path(number));
        let packs: Vec<_> = (0..).zip(snapshot.pack_files()).map(adopt).collect();
        let in_memory = engine.is_inline() || is_mostly_cached(&packs);
        let reader_lock = ReaderLock::join(index_file.try_clone()?, group);
        let files = Self { engine, in_memory, packs, reader_lock, prefers_cache: AtomicBool::new(false) };
        if in_memory {
            files.go_buffered();
        }
        Ok(files)
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        let direct = self.engine.missing_direct_io().filter(|_| !self.prefers_cache.load(Relaxed));
        self.engine.missing_uring().into_iter().chain(direct).collect()
    }

    fn go_buffered(&self) {
        self.prefers_cache.store(true, Relaxed);
        for pack in &self.packs {
            let _ = pack.go_buffered();
        }
    }

    fn transfer(&self, Read { pack, offset, span }: Read) -> Transfer {
        Transfer { file: self.packs[pack].clone(), position: offset, span }
    }

    pub fn submit(&self, buffer: Buffer, reads: Vec<Read>, done: Done) {
        // Through the page cache, clones that start together read the disk once between them.
        if self.engine.is_direct() && self.reader_lock.has_others() {
            self.go_buffered();
        }
        let transfers = reads.into_iter().map(|read| self.transfer(read)).collect();
        self.engine.submit(Request { direction: Direction::Read, buffer, transfers, done });
    }

    pub fn read_now(&self, reads: impl IntoIterator<Item = Read>, buffer: &mut Buffer) -> Result<(), TransferError> {
        disk::transfer_now(
            Direction::Read,
            buffer,
            &reads.into_iter().map(|read| self.transfer(read)).collect::<Vec<_>>(),
        )
    }
}

/// O_DIRECT would read from the disk what is already in memory.
fn is_mostly_cached(packs: &[Arc<DiskFile>]) -> bool {
    let sample: Vec<_> = packs.iter().step_by(packs.len().div_ceil(32).max(1)).collect();
    let len = |pack: &&Arc<DiskFile>| pack.file.metadata().map_or(0.0, |metadata| metadata.len() as f64);
    sample.iter().map(|pack| len(pack) * (cached_share(&pack.file) - 0.5)).sum::<f64>() > 0.0
}
