//! Writes one snapshot. Any number of passes feed it chunks; only the streams decide what stays.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::compression::Compression;
use super::packs::Packs;
use super::parent::Parent;
use super::pending_writes::PendingWrites;
use super::scan::BUFFER;
use super::staging::Staging;
use super::tag_cache::TagCache;
use super::throttle::Throttle;
use crate::disk::{Directory, Engine, Pool, Restrictions};
use crate::error::Fallback;
use crate::host::{Lease, Role};
use crate::store::format::index::is_stream_name;
use crate::store::format::stream::Stream;
use crate::sys;
use crate::sys::threads::Background;

#[derive(Default)]
pub struct Options {
    pub restrictions: Restrictions,
    pub compression: Compression,
    pub parent: Option<Parent>,
    /// What the buffers must fit in, if that may be tight. They take at least 64 MiB.
    pub memory_limit: Option<u64>,
    pub lease: Lease,
}

impl Options {
    /// With the user's settings, and a lease among the host's other checkpoints.
    pub fn on_this_host(compression: Compression, parent: Option<&Path>, verify_parent: bool) -> Result<Self> {
        let restrictions = Restrictions::from_settings()?;
        let parent = parent.map(|path| Parent::open(path, verify_parent, restrictions));
        let parent = parent.transpose().context("cannot use the parent")?;
        Ok(Self { restrictions, compression, parent, memory_limit: None, lease: Lease::take(Role::Checkpoint) })
    }
}

pub struct Writer {
    pub(super) pool: Pool,
    pub(super) throttle: Throttle,
    pub(super) batches: AtomicUsize,
    pub(super) tag_cache: OnceLock<Option<TagCache>>,
    pub(super) engine: Engine,
    pub(super) staging: Staging,
    pub(super) packs: Mutex<Packs>,
    pub(super) streams: Mutex<BTreeMap<String, Stream>>,
    pub(super) pending_writes: Arc<PendingWrites>,
    pub(super) syncer: Mutex<Option<Background<()>>>,
    pub(super) compression: Compression,
    pub(super) compressible_bytes: AtomicUsize,
    pub(super) restore_keeps_up: OnceLock<bool>,
    /// Whether there is a parent, and it was read.
    pub(super) parent_verified: Option<bool>,
    unlinked_parent: Option<Fallback>,
    pub(super) mark: Mutex<Mark>,
}

/// How far the writer was at the moment of `mark`.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub(super) chunks: usize,
    pub(super) in_flight_bytes: u64,
}

impl Writer {
    /// Fails unless a snapshot can be written to `directory`.
    pub fn create(
        directory: &Path,
        Options { restrictions, compression, parent, memory_limit, lease }: Options,
    ) -> Result<Self> {
        sys::files::raise_open_file_limit();
        let staging = Staging::claim(directory)?;
        let engine = Engine::for_directory(&staging.directory.handle, restrictions)?;
        let mut packs = Packs::default();
        let link_packs = |parent: &Parent| parent.link_packs(&mut packs, &staging, &engine);
        let unlinked_parent = parent.as_ref().map(link_packs).transpose()?.flatten();
        let pending_writes = Arc::<PendingWrites>::default();
        // On mounted object storage a sync can upload the whole file again, or end it.
        let syncer = if engine.is_inline() || engine.is_ordered() {
            pending_writes.defer_sync();
            None
        } else {
            let pending_writes = pending_writes.clone();
            Some(Background::spawn("sync", move |stop| pending_writes.keep_syncing(stop))?)
        };
        // One buffer for each worker, and 80 MiB for the disk's queue.
        let buffers =
            (Self::threads() + 20).min(memory_limit.map_or(usize::MAX, |limit| 16.max(limit as usize / BUFFER)));
        Ok(Self {
            pool: Pool::new(buffers, BUFFER)?,
            throttle: Throttle::new(lease),
            batches: AtomicUsize::new(0),
            tag_cache: OnceLock::new(),
            engine,
            staging,
            packs: Mutex::new(packs),
            streams: Mutex::default(),
            pending_writes,
            syncer: Mutex::new(syncer),
            compression,
            compressible_bytes: AtomicUsize::new(0),
            restore_keeps_up: OnceLock::new(),
            parent_verified: parent.as_ref().map(Parent::is_verified),
            unlinked_parent,
            mark: Mutex::default(),
        })
    }

    /// The most threads that a pass can use well: more would only contend for memory bandwidth.
    pub fn threads() -> usize {
        sys::cores().min(32)
    }

    pub fn directory(&self) -> &Directory {
        &self.staging.directory
    }

    pub fn has_parent(&self) -> bool {
        self.parent_verified.is_some()
    }

    /// Makes every later step fail with this reason, unless there is an earlier one.
    pub fn fail(&self, reason: String) {
        self.pending_writes.fail(reason);
    }

    pub fn check(&self) -> Result<()> {
        self.pending_writes.check()
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        [self.engine.missing_uring(), self.engine.missing_direct_io(), self.unlinked_parent.clone()]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn written_bytes(&self) -> u64 {
        self.pending_writes.started_bytes()
    }

    /// Leaves all syncing to `publish`, so that a write cache can take the bytes.
    pub fn defer_sync(&self) {
        self.pending_writes.defer_sync();
    }

    /// For when a paused workload waits for us.
    pub fn stop_yielding(&self) {
        self.throttle.stop_yielding();
    }

    /// Whether chunks that end up unused can be taken out again.
    pub fn can_remove_chunks(&self) -> bool {
        !self.staging.is_append_only
    }

    /// A child process closes its copies of our descriptors, which ends an append-only file. So this
    /// comes between a pass and the start of any program.
    pub fn end_open_packs(&self) {
        if self.staging.is_append_only {
            self.pending_writes.drain();
            self.packs.lock().end_lanes();
        }
    }

    /// Notes what is on disk by now, for `Totals::early_bytes`.
    pub fn mark(&self) {
        let packs = self.packs.lock();
        *self.mark.lock() =
            Mark { chunks: packs.chunk_count(), in_flight_bytes: self.pending_writes.in_flight_bytes() };
    }

    pub fn add_stream(&self, name: &str, stream: Stream) -> Result<()> {
        ensure!(is_stream_name(name), "{name:?} cannot name a stream");
        ensure!(self.streams.lock().insert(name.into(), stream).is_none(), "the stream {name} was written twice");
        Ok(())
    }

    pub fn has_stream(&self, name: &str) -> bool {
        self.streams.lock().contains_key(name)
    }

    /// Stores a whole file, which must not be changing.
    pub fn add_file(&self, name: &str, file: &File, stop: &CancellationToken) -> Result<()> {
        let (len, mut stream) = (file.metadata()?.len(), Stream::default());
        self.scan(file, &sys::files::data_ranges(file)?, Self::threads(), stop)?.append(0..len, &mut stream);
        ensure!(!stop.is_cancelled(), "the pass over {name} was stopped");
        self.add_stream(name, stream)
    }
}
