//! One pass over pieces: copy a batch aside on the GPU, hash it there, and fetch only the blocks that are new.
//!
//! The copy makes the bytes that are stored those that were hashed, whatever the sandbox does meanwhile.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::MEMORY_STREAM;
use super::gpus::Gpu;
use super::table::{self, Entry};
use crate::disk::Pool;
use crate::store::{Snapshot, StoredBlock, Writer};
use crate::sys::cuda::Memory;
use crate::sys::threads::{self, Background, in_parallel};
use crate::sys::{MIB, ranges};

pub const BATCH: u64 = 16 * MIB as u64;

pub struct Piece {
    pub gpu: Arc<Gpu>,
    pub memory: Memory,
}

/// A piece is let go with its last batch. So ending the queue frees the GPU, even of workers that wait for storage.
type Queue = Mutex<VecDeque<(usize, Arc<Piece>, Range<u64>)>>;

pub struct Pass {
    queue: Arc<Queue>,
    entries: Vec<Entry>,
    thread: Option<Background<Result<Vec<StoredBlock>>>>,
}

impl Pass {
    /// It begins once `may_write` is set.
    pub fn start(
        pieces: &[Arc<Piece>],
        writer: Arc<Writer>,
        pool: Pool,
        threads: usize,
        may_write: Arc<AtomicBool>,
    ) -> Result<Self> {
        let entries = pieces.iter().map(|piece| Entry { len: piece.memory.len(), gpu: piece.gpu.uuid }).collect();
        let mut queue = VecDeque::new();
        for piece in pieces {
            ranges::split(&(0..piece.memory.len()), BATCH)
                .for_each(|range| queue.push_back((queue.len(), piece.clone(), range)));
        }
        let (count, queue) = (queue.len(), Arc::new(Mutex::new(queue)));
        let batches = queue.clone();
        let thread = Background::spawn("gpu-store", move |stop| {
            while !may_write.load(SeqCst) && !threads::sleep(stop, Duration::from_millis(2)) {}
            let _span = writer.context().timeline_span("GPU memory", "hash and store");
            let work = |worker| store_batches(&batches, &writer, &pool, worker).inspect_err(|_| batches.lock().clear());
            let mut stored = BTreeMap::new();
            for part in in_parallel(threads, work) {
                stored.extend(part?);
            }
            ensure!(stored.len() == count, "the sandbox has taken its GPU memory back before it was stored");
            Ok(stored.into_values().flatten().collect())
        })?;
        Ok(Self { queue, entries, thread: Some(thread) })
    }

    /// What is left to do.
    pub fn pending_bytes(&self) -> u64 {
        self.queue.lock().iter().map(|(_, _, range)| range.end - range.start).sum()
    }

    pub fn cancel(&self) {
        drop(std::mem::take(&mut *self.queue.lock()));
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(Background::is_finished)
    }

    /// Makes its pieces the snapshot's.
    pub fn add_to_snapshot(mut self, writer: &Writer) -> Result<()> {
        let blocks = self.thread.take().map(Background::finish).transpose()?.transpose()?;
        writer.add_blocks(MEMORY_STREAM, blocks.into_iter().flatten())?;
        table::store(&self.entries, writer)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn store_batches(queue: &Queue, writer: &Writer, pool: &Pool, worker: usize) -> Result<Vec<(usize, Vec<StoredBlock>)>> {
    let (mut stored, start) = (Vec::new(), worker as u64 * BATCH);
    loop {
        // Before the batch, so that no piece is held during the wait.
        let mut buffer = pool.take();
        let Some((number, piece, range)) = queue.lock().pop_front() else { return Ok(stored) };
        let (gpu, staged) = (piece.gpu.clone(), start..start + range.end - range.start);
        gpu.scratch.copy_from(start, &piece.memory, range)?;
        let hashes = gpu.hash(&gpu.scratch, staged, worker, &mut buffer)?;
        drop((buffer, piece));
        stored.push((
            number,
            writer.store_blocks(&hashes, pool, worker, |offset, bytes| gpu.scratch.read(start + offset, bytes))?,
        ));
    }
}

/// Stores the pieces that another snapshot has, as those of a suspended sandbox are.
pub fn store_from(copy: &Snapshot, writer: &Writer, stop: &CancellationToken) -> Result<()> {
    let (entries, pool) = (table::read(copy)?, writer.pool_for_blocks()?);
    let batches = Mutex::new(ranges::split(&(0..copy.stream(MEMORY_STREAM)?.len()), BATCH));
    let store = |worker, range: Range<u64>| {
        ensure!(!stop.is_cancelled(), "the pass over {MEMORY_STREAM} was stopped");
        let read = |offset, bytes: &mut [u8]| copy.read_into(MEMORY_STREAM, range.start + offset, bytes);
        Ok((range.start, writer.store_blocks(&copy.block_hashes(MEMORY_STREAM, range.clone())?, &pool, worker, read)?))
    };
    let work = |worker| std::iter::from_fn(|| batches.lock().next()).map(|range| store(worker, range)).collect();
    let parts: Result<Vec<Vec<_>>> = in_parallel(Writer::threads(), work).into_iter().collect();
    writer.add_blocks(MEMORY_STREAM, BTreeMap::from_iter(parts?.into_iter().flatten()).into_values().flatten())?;
    table::store(&entries, writer)
}
