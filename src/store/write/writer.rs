//! Writes one snapshot. Any number of passes feed it chunks; only the streams decide what stays.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result, ensure};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::compression::{Compression, Compressor};
use super::known_pages::KnownPages;
use super::layout::Layout;
use super::pack_writer::{PackWriter, Storage};
use super::packs::Packs;
use super::parent::{Inheritance, Parent, ParentCheck};
use super::scan::Scanner;
use super::scrub::Scrub;
use crate::context::Context;
use crate::disk::{Buffer, Directory, Restrictions};
use crate::error::Fallback;
use crate::host::{Lease, Role};
use crate::store::format::chunk::Chunk;
use crate::store::format::index::is_stream_name;
use crate::store::format::manifest::{Ancestry, RawFacts};
use crate::store::format::page_tags::Origin;
use crate::store::format::stream::{ChunkId, Stream};
use crate::store::{RemoteTarget, Snapshot, Source};
use crate::sys;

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
    pub fn on_this_host(
        context: &Context,
        compression: Compression,
        parent: Option<&Path>,
        check: ParentCheck,
    ) -> Result<Self> {
        let parent = parent.map(|path| Snapshot::open(context, path)).transpose().context(Parent::UNUSABLE)?;
        Self::with_open_parent(context, compression, parent, check)
    }

    pub fn with_open_parent(
        context: &Context,
        compression: Compression,
        parent: Option<Snapshot>,
        check: ParentCheck,
    ) -> Result<Self> {
        let restrictions = Restrictions::from_settings(context)?;
        let parent = parent.map(|snapshot| Parent::new(snapshot, check, restrictions));
        let parent = parent.transpose().context(Parent::UNUSABLE)?;
        Ok(Self {
            restrictions,
            compression,
            parent,
            memory_limit: None,
            lease: Lease::take(context, Role::Checkpoint),
        })
    }
}

/// A page goes through its first four parts in turn.
pub struct Writer {
    pub(super) scanner: Scanner,
    pub(super) known_pages: OnceLock<KnownPages>,
    pub(super) keeps_no_wiped_pages: AtomicBool,
    pub(super) compressor: Compressor,
    pub(super) output: PackWriter,
    pub(super) streams: Mutex<BTreeMap<String, Stream>>,
    /// Whether there is a parent, and it was read.
    pub(super) parent_verified: Option<bool>,
    parent_facts: Option<RawFacts>,
    parent_fallbacks: Vec<Fallback>,
    pub(super) scrub: Mutex<Option<Scrub>>,
    pub(super) mark: OnceLock<Mark>,
    pub(super) ancestry: Ancestry,
    pub(super) follows_removal: bool,
    /// The stream of memory, and where it was read from.
    pub(super) memory_origins: Mutex<Option<(&'static str, Vec<Origin>)>>,
}

/// How far the writer was at the moment of `mark`.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub(super) chunks: usize,
    pub(super) in_flight_bytes: u64,
}

impl Writer {
    /// Fails unless a snapshot can be written to `directory`.
    pub fn create(context: &Context, directory: &Path, options: Options) -> Result<Self> {
        sys::files::raise_open_file_limit();
        Self::with_output(PackWriter::in_directory(context, directory, options.restrictions)?, options)
    }

    /// The parent must be the one that the target knows. `allows_unused` lets chunks be written early, and stay if unused.
    pub fn for_target(
        context: &Context,
        target: Arc<dyn RemoteTarget>,
        allows_unused: bool,
        options: Options,
    ) -> Result<Self> {
        Self::with_output(PackWriter::for_target(context, target, allows_unused)?, options)
    }

    fn with_output(
        output: PackWriter,
        Options { compression, parent, memory_limit, lease, .. }: Options,
    ) -> Result<Self> {
        let Inheritance { ancestry, known_pages, follows_removal, scrub, fallbacks } =
            parent.as_ref().map(|parent| parent.pass_on(&output)).transpose()?.unwrap_or_default();
        Ok(Self {
            scanner: Scanner::new(&output.context, Self::threads(), memory_limit, lease)?,
            known_pages: known_pages.map(OnceLock::from).unwrap_or_default(),
            keeps_no_wiped_pages: AtomicBool::new(false),
            compressor: Compressor::new(compression),
            output,
            streams: Mutex::default(),
            parent_verified: parent.as_ref().map(Parent::is_verified),
            parent_facts: parent.as_ref().map(Parent::facts),
            parent_fallbacks: fallbacks,
            scrub: scrub.into(),
            mark: OnceLock::new(),
            ancestry,
            follows_removal,
            memory_origins: Mutex::default(),
        })
    }

    /// The most threads that a pass can use well: more would only contend for memory bandwidth.
    pub fn threads() -> usize {
        sys::cores().min(32)
    }

    /// None for a remote target.
    pub fn directory(&self) -> Option<&Directory> {
        self.output.files().map(|files| &files.staging.directory)
    }

    /// Its directory or URL.
    pub fn location(&self) -> &Path {
        match &self.output.storage {
            Storage::Directory(files) => &files.staging.directory.path,
            Storage::Remote(uploads) => uploads.target.url(),
        }
    }

    pub fn context(&self) -> &Context {
        &self.output.context
    }

    pub fn has_parent(&self) -> bool {
        self.parent_verified.is_some()
    }

    pub fn parent_facts(&self) -> Option<&RawFacts> {
        self.parent_facts.as_ref()
    }

    /// Makes every later step fail with this reason, unless there is an earlier one.
    pub fn fail(&self, reason: &anyhow::Error) {
        self.output.pending_writes.fail(reason);
    }

    pub fn check(&self) -> Result<()> {
        self.output.pending_writes.check()
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        let engine = self.output.files().map(|files| [files.engine.missing_uring(), files.engine.missing_direct_io()]);
        engine.into_iter().flatten().flatten().chain(self.parent_fallbacks.clone()).collect()
    }

    pub fn written_bytes(&self) -> u64 {
        self.output.pending_writes.started_bytes()
    }

    /// Leaves all syncing to `publish`, so that a write cache can take the bytes.
    pub fn defer_sync(&self) {
        self.output.pending_writes.defer_sync();
    }

    /// For when a paused workload waits for us.
    pub fn stop_yielding(&self) {
        self.scanner.throttle.stop_yielding();
    }

    /// Whether chunks may be written that perhaps end up unused.
    pub fn may_write_early(&self) -> bool {
        match &self.output.storage {
            Storage::Directory(files) => !files.staging.is_append_only,
            Storage::Remote(uploads) => uploads.allows_unused,
        }
    }

    /// A child process closes its copies of our descriptors, which ends an append-only file. So this
    /// comes between a pass and the start of any program.
    pub fn end_open_packs(&self) {
        if self.output.files().is_some_and(|files| files.staging.is_append_only) {
            self.output.pending_writes.drain();
            self.output.packs.lock().end_lanes();
        }
    }

    #[cfg(test)]
    pub fn await_writes(&self) {
        self.output.pending_writes.drain();
    }

    /// Notes what is on disk by now, for `Totals::early_bytes`. Only the first call counts.
    pub fn mark(&self) {
        self.mark.get_or_init(|| {
            let packs = self.output.packs.lock();
            Mark { chunks: packs.chunk_count(), in_flight_bytes: self.output.pending_writes.in_flight_bytes() }
        });
    }

    pub fn add_stream(&self, name: &str, stream: Stream) -> Result<()> {
        ensure!(is_stream_name(name), "{name:?} cannot name a stream");
        ensure!(self.streams.lock().insert(name.into(), stream).is_none(), "the stream {name} was written twice");
        Ok(())
    }

    pub fn has_stream(&self, name: &str) -> bool {
        self.streams.lock().contains_key(name)
    }

    /// Stores a whole source as a stream.
    pub fn add_source(&self, name: &str, source: &dyn Source, stop: &CancellationToken) -> Result<()> {
        let (len, mut stream) = (source.size()?, Stream::default());
        self.scan(source, &source.data_ranges()?, Self::threads(), stop)?.append(0..len, &mut stream);
        ensure!(!stop.is_cancelled(), "the pass over {name} was stopped");
        self.add_stream(name, stream)
    }

    /// From now on a pass over memory costs more the first time, and less when it or a child meets the same pages again.
    pub fn tag_pages(&self) -> Result<()> {
        let seed = sys::files::random()?;
        self.known_pages.get_or_init(|| KnownPages::new(seed));
        Ok(())
    }

    /// For a save hook, which may be there to wipe secrets. A chunk of the parent or of an earlier pass then stays
    /// only if all of it is still in memory, and an inherited pack only if all of its chunks stay.
    pub fn keep_no_wiped_pages(&self) {
        self.keeps_no_wiped_pages.store(true, SeqCst);
        self.known_pages.get().inspect(|known| known.state.write().layouts.clear());
    }

    /// Whether any pages are known by their tags.
    pub fn knows_pages(&self) -> bool {
        self.known_pages.get().is_some_and(|known| !known.state.read().layouts.is_empty())
    }

    /// Like `scan`, for a source whose pages stay where they are from one pass or snapshot to the next.
    pub fn scan_memory(
        &self,
        source: &dyn Source,
        ranges: &[Range<u64>],
        threads: usize,
        stop: &CancellationToken,
    ) -> Result<Layout> {
        let (store, known) =
            (|buffer, spans: &[Range<usize>], worker| self.store(buffer, spans, worker), self.known_pages.get());
        let is_remembered = !self.keeps_no_wiped_pages.load(SeqCst);
        let layout = self.scanner.scan(store, known, source, ranges, threads, stop)?;
        known.filter(|_| is_remembered).inspect(|known| known.state.write().layouts.push(layout.clone()));
        Ok(layout)
    }

    /// For the one stream that is made of such passes.
    pub fn add_memory(&self, name: &'static str, stream: Stream, origins: Vec<Origin>) -> Result<()> {
        self.add_stream(name, stream).map(|()| *self.memory_origins.lock() = Some((name, origins)))
    }

    /// Stores the given ascending ranges of a source; only the last may end inside a page. Returns
    /// when all are read, while writes may still be in flight. After `stop` it returns early, with
    /// a layout that is incomplete.
    pub fn scan(
        &self,
        source: &dyn Source,
        ranges: &[Range<u64>],
        threads: usize,
        stop: &CancellationToken,
    ) -> Result<Layout> {
        self.scanner.scan(
            |buffer, spans, worker| self.store(buffer, spans, worker),
            None,
            source,
            ranges,
            threads,
            stop,
        )
    }

    /// Hashes the chunks of a buffer, and starts writing those that are new.
    pub(super) fn store(&self, mut buffer: Buffer, spans: &[Range<usize>], worker: usize) -> Result<Vec<ChunkId>> {
        self.check()?;
        let mut chunks: Vec<_> = spans.iter().map(|span| (Chunk::of(&buffer[span.clone()]), span.start)).collect();
        self.compressor.compress(&self.output, &mut buffer, &mut chunks);
        self.output.write(buffer, &chunks, worker, Packs::find)
    }
}
