//! Puts chunks into packs, in a directory or on their way to a remote target, and follows their writes until they have ended.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use super::pack_files::PackFiles;
use super::packs::{NewPack, Packs};
use super::pending_writes::PendingWrites;
use super::uploads::{RemoteTarget, UPLOADED_PACK, Uploads};
use crate::context::Context;
use crate::context::meter::Counter;
use crate::disk::{Buffer, Direction, Request, Restrictions, Transfer};
use crate::store::format::chunk::Chunk;
use crate::store::format::stream::ChunkId;

pub enum Storage {
    Directory(PackFiles),
    Remote(Uploads),
}

pub struct PackWriter {
    pub context: Context,
    pub storage: Storage,
    pub packs: Mutex<Packs>,
    pub pending_writes: Arc<PendingWrites>,
}

impl PackWriter {
    pub fn in_directory(context: &Context, directory: &Path, restrictions: Restrictions) -> Result<Self> {
        Self::new(context, |writes| Ok(Storage::Directory(PackFiles::claim(context, directory, restrictions, writes)?)))
    }

    pub fn for_target(context: &Context, target: Arc<dyn RemoteTarget>, allows_unused: bool) -> Result<Self> {
        Self::new(context, |writes| {
            writes.defer_sync();
            Ok(Storage::Remote(Uploads::start(target, allows_unused, writes)?))
        })
    }

    fn new(context: &Context, open: impl FnOnce(&Arc<PendingWrites>) -> Result<Storage>) -> Result<Self> {
        let pending_writes = PendingWrites::new(context);
        Ok(Self { context: context.clone(), storage: open(&pending_writes)?, packs: Mutex::default(), pending_writes })
    }

    /// None for a remote target.
    pub fn files(&self) -> Option<&PackFiles> {
        if let Storage::Directory(files) = &self.storage { Some(files) } else { None }
    }

    /// Whether a write is a copy in memory, which has ended when it returns.
    pub fn is_inline(&self) -> bool {
        self.files().is_some_and(|files| files.engine.is_inline())
    }

    pub fn has(&self, chunk: &Chunk) -> bool {
        self.packs.lock().find(&chunk.hash).is_some()
    }

    /// Waits for the writes, and ends the syncing beside them.
    pub fn settle(&self) {
        self.pending_writes.drain();
        self.files().inspect(|files| files.stop_syncing());
    }

    /// Takes each chunk with its start in the buffer, and writes those that `find` does not.
    pub fn write(
        &self,
        buffer: Buffer,
        chunks: &[(Chunk, usize)],
        worker: usize,
        find: fn(&Packs, &[u8; 32]) -> Option<ChunkId>,
    ) -> Result<Vec<ChunkId>> {
        let (mut ids, mut transfers, mut packs) = (Vec::new(), Vec::new(), self.packs.lock());
        let lane = self.files().map_or(0, |files| files.lane(worker));
        let is_ordered = self.files().is_some_and(|files| files.engine.is_ordered());
        if is_ordered {
            packs.keep_together(lane, chunks.iter().map(|(chunk, _)| chunk.size() as u64).sum());
        }
        for &(chunk, start) in chunks {
            if let Some(id) = find(&packs, &chunk.hash) {
                self.context.meter().add(Counter::Reused, chunk.len.into());
                ids.push(id);
                continue;
            }
            // After a failure the chunks placed so far are never written, so nothing may be published.
            let id = packs
                .place(chunk, lane, |last_capacity| self.create_pack(last_capacity))
                .inspect_err(|error| self.pending_writes.fail(error))?;
            let (placed, span) = (packs.get(id), start..start + chunk.size());
            if let Some(file) = placed.file {
                Transfer { file, position: placed.chunk.offset.into(), span }.append_to(&mut transfers);
            } else if let Storage::Remote(uploads) = &self.storage {
                uploads.append(placed.pack.name, &buffer[span]);
            }
            ids.push(id);
        }
        if let Some(files) = self.files().filter(|_| !transfers.is_empty()) {
            let done = self.pending_writes.begin(&transfers);
            // Under the lock, requests are queued in the order of their offsets.
            let _order = is_ordered.then_some(packs);
            files.engine.submit(Request { direction: Direction::Write, buffer, transfers, done });
        }
        Ok(ids)
    }

    fn create_pack(&self, last_capacity: Option<u64>) -> Result<NewPack> {
        match &self.storage {
            Storage::Directory(files) => files.create(last_capacity),
            Storage::Remote(uploads) => {
                Ok(NewPack { name: uploads.target.new_pack_name(), file: None, capacity: UPLOADED_PACK as u64 })
            }
        }
    }
}
