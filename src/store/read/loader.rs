//! Reads streams back, verified, in the background.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use crossbeam_channel::{Sender, bounded};

use super::edges;
use super::fetcher::Fetcher;
use super::job::{Job, Load, Priority};
use super::pack_files::Files;
use super::pipeline::{Pipeline, Storage};
use super::plan::{self, Shape};
use super::preload::{self, Preloaded};
use super::snapshot::{PackLocation, Snapshot};
use crate::disk::{IoMethod, Pool, Restrictions};
use crate::error::Fallback;
use crate::host::{Lease, own_headroom};
use crate::store::format::stream::Stream;
use crate::store::sink::{NewFile, Sink};
use crate::sys::{self, MIB};

const BUFFER: usize = 2 * MIB;
/// During a restore the buffers count against the sandbox's memory limit, so it gets more only where there is room.
const LEAST_BUDGET: usize = 64 * MIB;
/// A buffer that is being verified is not in the disk's queue, so more cores need more of them.
const BUDGET_PER_CORE: usize = 12 * MIB;
const MAX_THREADS: usize = 16;
/// Over a network a request costs more. One of these takes 4 MiB and a whole chunk at either end.
const REMOTE_BUFFER: usize = 6 * MIB;
const REMOTE_BUDGET: usize = 160 * MIB;

pub struct Loader {
    pipeline: Arc<Pipeline>,
    shape: Shape,
    /// By priority.
    queues: [Sender<Job>; 3],
    pub(super) preloaded: Preloaded,
    pub(super) has_room_to_preload: bool,
}

impl Loader {
    pub fn start(snapshot: Arc<Snapshot>, restrictions: Restrictions) -> Result<Self> {
        Self::start_in_group(snapshot, restrictions, 0, 0)
    }

    /// Loaders of one group read the same streams, and so share the page cache when they run at once.
    /// `bytes_elsewhere` of the snapshot will take none of the host's memory.
    pub fn start_in_group(
        snapshot: Arc<Snapshot>,
        restrictions: Restrictions,
        group: u64,
        bytes_elsewhere: u64,
    ) -> Result<Self> {
        let needed = || snapshot.sizes().nonzero_bytes().saturating_sub(bytes_elsewhere);
        let room = own_headroom().unwrap_or(u64::MAX).saturating_sub(needed());
        let (storage, shape, buffers, workers) = match &snapshot.location {
            PackLocation::Directory { index_file, .. } => {
                let files = Files::open(&snapshot, index_file, restrictions, group)?;
                let shape = Shape { buffer: BUFFER, one_pack: files.engine.is_ordered() };
                let storage = if files.in_memory { Storage::Memory(files.into()) } else { Storage::Disk(files.into()) };
                let buffers = budget(Self::threads() * BUDGET_PER_CORE, room) / BUFFER;
                // More workers than cores, since making a huge page sleeps in the kernel.
                (storage, shape, buffers, (2 * Self::threads()).clamp(6, MAX_THREADS))
            }
            PackLocation::Remote(source) => {
                let buffers = (budget(REMOTE_BUDGET, room) - edges::MAX_BYTES) / REMOTE_BUFFER;
                let shape = Shape { buffer: REMOTE_BUFFER, one_pack: false };
                (Storage::Remote(Fetcher::new(source.clone()).into()), shape, buffers, buffers)
            }
        };
        let pool = Pool::new(buffers, shape.buffer)?;
        let pipeline = Arc::new(Pipeline { snapshot, storage, pool, lease: OnceLock::new() });
        let has_room_to_preload = room >= 4 * (LEAST_BUDGET + preload::MAX_BYTES) as u64;
        Ok(Self {
            queues: pipeline.start(workers)?,
            pipeline,
            shape,
            preloaded: Preloaded::default(),
            has_room_to_preload,
        })
    }

    pub(in crate::store) fn threads() -> usize {
        sys::cores().min(MAX_THREADS)
    }

    /// From now on it shares the host with the other restores.
    pub fn set_lease(&self, lease: Lease) {
        self.pipeline.lease.get_or_init(|| lease);
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.pipeline.snapshot
    }

    /// What sinks are written from.
    pub fn pool(&self) -> &Pool {
        &self.pipeline.pool
    }

    pub fn io_method(&self) -> IoMethod {
        match &self.pipeline.storage {
            Storage::Memory(_) => IoMethod { engine: "memory".into(), direct: false },
            Storage::Disk(files) => files.engine.method(),
            Storage::Remote(..) => IoMethod::network(),
        }
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        if let Storage::Disk(files) = &self.pipeline.storage { files.fallbacks() } else { Vec::new() }
    }

    /// Starts loading a range inside `stream`. `done` runs once, when the sink will not be touched again.
    pub fn load(
        &self,
        stream: &Stream,
        range: Range<u64>,
        priority: Priority,
        sink: impl Sink + 'static,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let plans = plan::cut(stream.extents_in(range), &self.snapshot().index.chunks, self.shape);
        let load = Arc::new(Load::new(plans.len(), sink, done));
        for job in plans
            .into_iter()
            .filter_map(|plan| self.preloaded.serve(Job { plan, priority, load: load.clone() }, &self.pipeline))
        {
            // If the threads are gone, the dropped job fails the load.
            let _ = self.queues[priority as usize].send(job);
        }
    }

    pub fn load_and_wait(&self, stream: &Stream, range: Range<u64>, sink: impl Sink + 'static) -> Result<()> {
        let (sender, outcome) = bounded(1);
        self.load(stream, range, Priority::Background, sink, move |outcome| drop(sender.send(outcome)));
        outcome.recv()?
    }

    /// Writes a whole stream into an empty file.
    pub fn extract(&self, name: &str, file: File) -> Result<()> {
        let stream = self.snapshot().stream(name)?;
        file.set_len(stream.len())?;
        self.load_and_wait(stream, 0..stream.len(), NewFile(file)).with_context(|| format!("cannot load {name}"))
    }
}

/// `room` is what would be left with the snapshot in memory.
fn budget(wish: usize, room: u64) -> usize {
    if wish > LEAST_BUDGET && room >= 4 * wish as u64 { wish } else { LEAST_BUDGET }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_beyond_the_least_need_room() {
        assert_eq!(budget(192 * MIB, 768 << 20), 192 * MIB);
        assert_eq!(budget(192 * MIB, 767 << 20), 64 * MIB);
        assert_eq!(budget(24 * MIB, u64::MAX), 64 * MIB);
    }
}
