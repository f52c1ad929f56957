//! Puts chunks into the packs of a directory, and follows their writes until they have ended.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::Result;
use parking_lot::Mutex;

use super::packs::Packs;
use super::pending_writes::PendingWrites;
use super::staging::Staging;
use crate::context::Context;
use crate::context::meter::Counter;
use crate::disk::{Buffer, Direction, Engine, Request, Restrictions, Transfer};
use crate::store::format::chunk::Chunk;
use crate::store::format::stream::ChunkId;
use crate::sys::threads::Background;

/// Files that are written at once over a network.
const ORDERED_LANES: usize = 4;

pub struct PackWriter {
    pub engine: Engine,
    pub staging: Staging,
    pub packs: Mutex<Packs>,
    pub pending_writes: Arc<PendingWrites>,
    syncer: Mutex<Option<Background<()>>>,
    batches: AtomicUsize,
}

impl PackWriter {
    pub fn create(context: &Context, directory: &Path, restrictions: Restrictions) -> Result<Self> {
        let staging = Staging::claim(context, directory)?;
        let engine = Engine::for_directory(context, &staging.directory.handle, restrictions)?;
        let pending_writes = PendingWrites::new(context);
        // On mounted object storage a sync can upload the whole file again, or end it.
        let syncer = if engine.is_inline() || engine.is_ordered() {
            pending_writes.defer_sync();
            None
        } else {
            let pending_writes = pending_writes.clone();
            Some(Background::spawn("sync", move |stop| pending_writes.keep_syncing(stop))?)
        };
        let (packs, syncer, batches) = (Mutex::default(), Mutex::new(syncer), AtomicUsize::new(0));
        Ok(Self { engine, staging, packs, pending_writes, syncer, batches })
    }

    pub fn has(&self, chunk: &Chunk) -> bool {
        self.packs.lock().find(&chunk.hash).is_some()
    }

    /// Waits for the writes, and ends the syncing beside them.
    pub fn settle(&self) {
        self.pending_writes.drain();
        self.syncer.lock().take();
    }

    /// Takes each chunk with its start in the buffer, and writes those that `find` does not.
    pub fn write(
        &self,
        buffer: Buffer,
        chunks: &[(Chunk, usize)],
        worker: usize,
        find: fn(&Packs, &[u8; 32]) -> Option<ChunkId>,
    ) -> Result<Vec<ChunkId>> {
        // Buffered writes to one file exclude each other, so there each worker has its own.
        let lane = match (self.engine.is_inline(), self.engine.is_ordered()) {
            (true, _) => worker,
            (_, true) => self.batches.fetch_add(1, SeqCst) % ORDERED_LANES,
            _ => 0,
        };
        let (mut ids, mut transfers, mut packs) = (Vec::new(), Vec::new(), self.packs.lock());
        if self.engine.is_ordered() {
            packs.keep_together(lane, chunks.iter().map(|(chunk, _)| chunk.size() as u64).sum());
        }
        for &(chunk, start) in chunks {
            if let Some(id) = find(&packs, &chunk.hash) {
                self.staging.directory.context.meter().add(Counter::Reused, chunk.len.into());
                ids.push(id);
                continue;
            }
            // After a failure the chunks placed so far are never written, so nothing may be published.
            let id = packs
                .place(chunk, lane, &self.staging, &self.engine)
                .inspect_err(|error| self.pending_writes.fail(error))?;
            let (placed, file) = packs.get(id);
            Transfer { file, position: placed.offset.into(), span: start..start + chunk.size() }
                .append_to(&mut transfers);
            ids.push(id);
        }
        if !transfers.is_empty() {
            let done = self.pending_writes.begin(&transfers);
            // Under the lock, requests are queued in the order of their offsets.
            let _order = self.engine.is_ordered().then_some(packs);
            self.engine.submit(Request { direction: Direction::Write, buffer, transfers, done });
        }
        Ok(ids)
    }
}
