//! Filling GPU memory of the keeper's own from a snapshot. A piece counts only once its hashes on the GPU are right.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Receiver, bounded};

use super::MEMORY_STREAM;
use super::gpus::{Gpu, Gpus, MAX_HASHED};
use super::table::Entry;
use crate::disk::Pool;
use crate::error::Incompatible;
use crate::store::{Loader, Priority, Sink};
use crate::sys::cuda::{Driver, Memory};
use crate::sys::{HUGE_PAGE, MIB, ranges};

/// How much is being loaded while the oldest piece is verified.
const AHEAD: u64 = 1024 * MIB as u64;

struct PieceSink {
    memory: Arc<Memory>,
    verifies_itself: bool,
}

impl Sink for PieceSink {
    fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        self.memory.write(position, bytes)
    }

    fn write_zeros(&self, range: Range<u64>) -> Result<()> {
        self.memory.fill_with_zeros(range)
    }

    fn verifies_itself(&self) -> bool {
        self.verifies_itself
    }
}

struct Loading {
    gpu: Arc<Gpu>,
    memory: Arc<Memory>,
    /// In the stream.
    range: Range<u64>,
    outcome: Receiver<Result<()>>,
}

/// `entries` name the GPUs of this host. Nothing is allocated on them before `await_permission` has returned.
pub fn fill(
    driver: Driver,
    loader: &Loader,
    entries: &[Entry],
    await_permission: impl FnOnce() -> Result<()>,
    mut deliver: impl FnMut(Arc<Memory>),
) -> Result<()> {
    let (hashes, stream) = (Pool::new(1, HUGE_PAGE)?, loader.snapshot().stream(MEMORY_STREAM)?);
    let mut gpus = Gpus::new(driver, 1, 0, vec![hashes.clone(), loader.pool().clone()]);
    let unusable = |error| Incompatible(format!("{error:#}; end what uses the GPU, or choose another"));
    let opening = loader.snapshot().context.timeline_span("GPU memory", "open the GPU");
    entries.first().map(|entry| gpus.open_by_uuid(entry.gpu)).transpose().map_err(unusable)?;
    drop(opening);
    await_permission()?;
    let _span = loader.snapshot().context.timeline_span("GPU memory", "load and verify");
    let (mut waiting, mut under_way, mut end) = (entries.iter(), VecDeque::<Loading>::new(), 0);
    loop {
        while under_way.front().is_none_or(|oldest| end - oldest.range.end < AHEAD)
            && let Some(entry) = waiting.next()
        {
            let gpu = gpus.open_by_uuid(entry.gpu).map_err(unusable)?;
            let (memory, range) = (Arc::new(gpu.context.allocate(entry.len).map_err(unusable)?), end..end + entry.len);
            let (sink, (sender, outcome)) = (PieceSink { memory: memory.clone(), verifies_itself: true }, bounded(1));
            loader.load(stream, range.clone(), Priority::Background, sink, move |outcome| drop(sender.send(outcome)));
            end = range.end;
            under_way.push_back(Loading { gpu, memory, range, outcome });
        }
        let Some(piece) = under_way.pop_front() else { return Ok(()) };
        piece.outcome.recv().context("the loader has ended")??;
        if !piece.is_intact(loader, &mut hashes.take())? {
            // The loader's own check names the damaged file.
            loader.load_and_wait(
                stream,
                piece.range.clone(),
                PieceSink { memory: piece.memory.clone(), verifies_itself: false },
            )?;
            ensure!(
                piece.is_intact(loader, &mut hashes.take())?,
                "the GPU does not hold what was copied to it; check the card"
            );
        }
        deliver(piece.memory);
    }
}

impl Loading {
    fn is_intact(&self, loader: &Loader, pinned: &mut [u8]) -> Result<bool> {
        for part in ranges::split(&(0..self.memory.len()), MAX_HASHED) {
            let expected = loader
                .snapshot()
                .block_hashes(MEMORY_STREAM, self.range.start + part.start..self.range.start + part.end)?;
            if self.gpu.hash(&self.memory, part, 0, pinned)? != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
