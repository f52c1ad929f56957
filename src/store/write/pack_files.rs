//! Packs that are files in a directory: how many are written at once, and how large they get.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;

use super::blocks::FIRST_LANE;
use super::packs::NewPack;
use super::pending_writes::PendingWrites;
use super::staging::Staging;
use crate::context::Context;
use crate::disk::{Engine, Restrictions};
use crate::store::format::index::{MAX_PACK, PackName};
use crate::sys::MIB;
use crate::sys::threads::Background;

/// Files that are written at once over a network.
const ORDERED_LANES: usize = 4;
const SMALLEST_PACK: u64 = 32 * MIB as u64;

pub struct PackFiles {
    pub engine: Engine,
    pub staging: Staging,
    syncer: Mutex<Option<Background<()>>>,
    batches: AtomicUsize,
}

impl PackFiles {
    pub fn claim(
        context: &Context,
        directory: &Path,
        restrictions: Restrictions,
        pending_writes: &Arc<PendingWrites>,
    ) -> Result<Self> {
        let staging = Staging::claim(context, directory)?;
        let engine = Engine::for_directory(context, &staging.directory.handle, restrictions)?;
        // On mounted object storage a sync can upload the whole file again, or end it.
        let syncer = if engine.is_inline() || engine.is_ordered() {
            pending_writes.defer_sync();
            None
        } else {
            let pending_writes = pending_writes.clone();
            Some(Background::spawn("sync", move |stop| pending_writes.keep_syncing(stop))?)
        };
        Ok(Self { engine, staging, syncer: Mutex::new(syncer), batches: AtomicUsize::new(0) })
    }

    pub fn stop_syncing(&self) {
        self.syncer.lock().take();
    }

    /// Which of the open packs a worker's next batch goes to.
    pub fn lane(&self, worker: usize) -> usize {
        // Buffered writes to one file exclude each other, so there each worker has its own.
        match (self.engine.is_inline(), self.engine.is_ordered()) {
            (true, _) => worker,
            (_, true) => self.batches.fetch_add(1, SeqCst) % ORDERED_LANES,
            // Blocks seldom change, so a child can keep their packs whole.
            _ => usize::from(worker >= FIRST_LANE),
        }
    }

    pub fn create(&self, last_capacity: Option<u64>) -> Result<NewPack> {
        let (directory, capacity) = (&self.staging.directory, self.next_capacity(last_capacity));
        let create = || {
            // Random names let snapshots share packs without ever clashing.
            let name = PackName(u128::from_ne_bytes(crate::sys::files::random()?));
            let file = self.engine.adopt(directory.create(&name.file_name())?, directory.path.join(name.file_name()));
            if !self.engine.is_ordered() {
                file.grow(capacity)?;
            }
            std::io::Result::Ok(NewPack { name, file: Some(file), capacity })
        };
        let shown = directory.path.display();
        create().with_context(|| format!("cannot create a pack in {shown}; check the storage and its free space"))
    }

    fn next_capacity(&self, last: Option<u64>) -> u64 {
        if self.engine.is_inline() {
            // tmpfs cannot cut a range out, so there a small pack keeps `keep_only` cheap.
            SMALLEST_PACK
        } else if self.engine.is_ordered() {
            // Nothing is allocated ahead, and each file costs requests of its own.
            MAX_PACK
        } else {
            // So that a small snapshot allocates little.
            last.map_or(SMALLEST_PACK, |last| MAX_PACK.min(2 * last))
        }
    }
}
