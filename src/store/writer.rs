//! Writes one snapshot. Any number of passes feed it chunks; only the streams decide what stays.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::chunk::Chunk;
use super::codec::Codec;
use super::compression::{Compression, PROBE_BYTES, restore_keeps_up};
use super::courtesy::Courtesy;
use super::index::is_stream_name;
use super::manifest::{Facts, Lineage, Manifest, Sizes};
use super::outflow::Outflow;
use super::packs::{Packs, Sealed};
use super::parent::Parent;
use super::recognition::Recognition;
use super::scan::BUFFER;
use super::staging::Staging;
use super::stream::{ChunkId, Stream};
use crate::disk::{self, Buffer, Direction, Directory, Engine, IoMethod, Pool, Request, Restrictions, Transfer};
use crate::host::Seat;
use crate::meter::Counter;
use crate::sys;
use crate::workers::{Background, try_each_in_parallel};

/// Files that are written at once over a network.
const ORDERED_LANES: usize = 4;

#[derive(Default)]
pub struct Options {
    pub restrictions: Restrictions,
    pub compression: Compression,
    pub parent: Option<Parent>,
    /// What the buffers must fit in, if that may be tight. They take at least 64 MiB.
    pub memory_limit: Option<u64>,
    pub seat: Seat,
}

pub struct Writer {
    pub(super) pool: Pool,
    pub(super) courtesy: Courtesy,
    batches: AtomicUsize,
    recognition: OnceLock<Option<Recognition>>,
    engine: Engine,
    staging: Staging,
    packs: Mutex<Packs>,
    streams: Mutex<BTreeMap<String, Stream>>,
    outflow: Arc<Outflow>,
    syncer: Mutex<Option<Background<()>>>,
    compression: Compression,
    restore_keeps_up: OnceLock<bool>,
    /// Whether there is a parent, and it was read.
    parent_verified: Option<bool>,
    mark: Mutex<Mark>,
}

/// How far the writer was at the moment of `mark`.
#[derive(Clone, Copy, Default)]
struct Mark {
    chunks: usize,
    flying_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Totals {
    pub sizes: Sizes,
    /// Everything that went to the disk, unused chunks included.
    pub written_bytes: u64,
    /// The new bytes that were on disk before `mark`.
    pub early_bytes: u64,
    pub io: IoMethod,
}

impl Writer {
    /// Fails unless a snapshot can be written to `directory`.
    pub fn create(
        directory: &Path,
        Options { restrictions, compression, parent, memory_limit, seat }: Options,
    ) -> Result<Self> {
        sys::files::raise_open_file_limit();
        let staging = Staging::claim(directory)?;
        let (engine, mut packs) = (Engine::for_directory(&staging.directory.handle, restrictions)?, Packs::default());
        parent.iter().try_for_each(|parent| parent.bequeath(&mut packs, &staging, &engine))?;
        let outflow = Arc::<Outflow>::default();
        // On mounted object storage a sync can upload the whole file again, or end it.
        let syncing = (!engine.is_inline() && !engine.is_ordered()).then(|| outflow.clone());
        if syncing.is_none() {
            outflow.hurry();
        }
        let syncer =
            syncing.map(|outflow| Background::spawn("sync", move |stop| outflow.keep_syncing(stop))).transpose()?;
        // One buffer for each worker, and 80 MiB for the disk's queue.
        let buffers =
            (Self::threads() + 20).min(memory_limit.map_or(usize::MAX, |limit| 16.max(limit as usize / BUFFER)));
        Ok(Self {
            pool: Pool::new(buffers, BUFFER)?,
            courtesy: Courtesy::new(seat),
            batches: AtomicUsize::new(0),
            recognition: OnceLock::new(),
            engine,
            staging,
            packs: Mutex::new(packs),
            streams: Mutex::default(),
            outflow,
            syncer: Mutex::new(syncer),
            compression,
            restore_keeps_up: OnceLock::new(),
            parent_verified: parent.as_ref().map(Parent::is_verified),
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

    /// Whether storing the file would take more than `room`. It finds out by a pass that writes nothing.
    pub fn needs_more_than(&self, room: u64, file: &File) -> Result<bool> {
        let (seen, needed, exceeded) = (Mutex::new(HashSet::new()), AtomicU64::new(0), AtomicBool::new(false));
        let may_compress = self.compression == Compression::Zstd
            || (self.compression == Compression::Auto && !self.engine.is_inline());
        let count = |mut buffer: Buffer, spans: &[Range<usize>], _| {
            for span in spans {
                let content = &mut buffer[span.clone()];
                let mut chunk = Chunk::of(content);
                if self.packs.lock().find(&chunk.hash).is_none() && seen.lock().insert(chunk.hash) {
                    if may_compress {
                        chunk.compress(Codec::suited_to(content), content);
                    }
                    needed.fetch_add(chunk.size() as u64, SeqCst);
                }
            }
            exceeded.fetch_or(needed.load(SeqCst) > room, SeqCst);
            Ok(Vec::new())
        };
        self.scan_into(count, file, &sys::files::data_ranges(file)?, Self::threads(), &exceeded)?;
        Ok(exceeded.into_inner())
    }

    pub fn has_parent(&self) -> bool {
        self.parent_verified.is_some()
    }

    /// From now on a pass costs more the first time, and less when it meets the same bytes again.
    pub fn expect_repeats(&self) {
        self.recognition.get_or_init(Recognition::new);
    }

    /// Starts writing those chunks of a buffer that are new.
    pub(super) fn store(&self, buffer: Buffer, spans: &[Range<usize>], worker: usize) -> Result<Vec<ChunkId>> {
        let Some(Some(recognition)) = self.recognition.get() else { return self.hash_and_store(buffer, spans, worker) };
        let (mut ids, mut strangers, mut their_spans) = (vec![0; spans.len()], Vec::new(), Vec::new());
        for (number, span) in spans.iter().enumerate() {
            let tag = recognition.tag(&buffer[span.clone()]);
            if let Some(id) = tag.and_then(|tag| recognition.find(&tag)) {
                Counter::Reused.add(span.len() as u64);
                ids[number] = id;
            } else {
                strangers.push((number, tag));
                their_spans.push(span.clone());
            }
        }
        for ((number, tag), id) in strangers.into_iter().zip(self.hash_and_store(buffer, &their_spans, worker)?) {
            tag.into_iter().for_each(|tag| recognition.learn(tag, id));
            ids[number] = id;
        }
        Ok(ids)
    }

    fn hash_and_store(&self, mut buffer: Buffer, spans: &[Range<usize>], worker: usize) -> Result<Vec<ChunkId>> {
        let mut chunks: Vec<_> = spans.iter().map(|span| (Chunk::of(&buffer[span.clone()]), span.start)).collect();
        if self.compression == Compression::Zstd
            || (self.compression == Compression::Auto && self.has_time_to_compress())
        {
            self.compress(&mut buffer, &mut chunks);
        }
        self.write(buffer, &chunks, worker, Packs::find)
    }

    fn has_time_to_compress(&self) -> bool {
        !self.engine.is_inline() && self.restore_keeps_up.get() != Some(&false) && self.outflow.is_backed_up()
    }

    /// Compresses the new chunks, and closes the gaps so that they go out in one write.
    fn compress(&self, buffer: &mut [u8], chunks: &mut [(Chunk, usize)]) {
        let mut end = None;
        for (chunk, start) in chunks.iter_mut().filter(|(chunk, _)| self.packs.lock().find(&chunk.hash).is_none()) {
            let content = &mut buffer[*start..*start + chunk.len as usize];
            let codec = Codec::suited_to(content);
            if codec != Codec::None && (self.compression == Compression::Zstd || self.probe_storage()) {
                chunk.compress(codec, content);
            }
            let target = end.unwrap_or(*start);
            if target != *start {
                buffer.copy_within(*start..*start + chunk.size(), target);
            }
            (*start, end) = (target, Some(target + chunk.size()));
        }
    }

    fn probe_storage(&self) -> bool {
        *self.restore_keeps_up.get_or_init(|| {
            if self.engine.is_ordered() {
                return true;
            }
            // Holding the lock keeps new writes back, so that the reads have the disk alone.
            let packs = self.packs.lock();
            self.outflow.drain();
            let verdict =
                packs.own_pack_with(PROBE_BYTES).map_or(Ok(false), |pack| restore_keeps_up(&self.engine, &pack));
            // A failed sync is reported only once, so it must not be lost here.
            verdict
                .inspect_err(|error| self.fail(format!("cannot sync a pack: {error}; check the storage")))
                .unwrap_or(false)
        })
    }

    /// Takes each chunk with its start in the buffer, and writes those that `find` does not.
    fn write(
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
                Counter::Reused.add(chunk.len.into());
                ids.push(id);
                continue;
            }
            // After a failure the chunks placed so far are never written, so nothing may be published.
            let id = packs
                .place(chunk, lane, &self.staging, &self.engine)
                .inspect_err(|error| self.fail(format!("{error:#}")))?;
            let (placed, file) = packs.get(id);
            Transfer { file, position: placed.offset.into(), span: start..start + chunk.size() }
                .append_to(&mut transfers);
            ids.push(id);
        }
        if !transfers.is_empty() {
            let done = self.outflow.begin(&transfers);
            // Under the lock, requests are queued in the order of their offsets.
            let _order = self.engine.is_ordered().then_some(packs);
            self.engine.submit(Request { direction: Direction::Write, buffer, transfers, done });
        }
        Ok(ids)
    }

    /// Makes every later step fail with this reason, unless there is an earlier one.
    pub fn fail(&self, reason: String) {
        self.outflow.fail(reason);
    }

    pub fn check(&self) -> Result<()> {
        self.outflow.check()
    }

    pub fn written_bytes(&self) -> u64 {
        self.outflow.started_bytes()
    }

    /// Leaves all syncing to `publish`, so that a write cache can shorten a pause.
    pub fn hurry(&self) {
        self.outflow.hurry();
        self.courtesy.stop_yielding();
    }

    /// Whether chunks that end up unused can be taken out again.
    pub fn can_shed(&self) -> bool {
        !self.staging.is_append_only
    }

    /// A child process closes its copies of our descriptors, which ends an append-only file. So this
    /// comes between a pass and the start of any program.
    pub fn end_open_packs(&self) {
        if self.staging.is_append_only {
            self.outflow.drain();
            self.packs.lock().end_lanes();
        }
    }

    /// Notes what is on disk by now, for `Totals::early_bytes`.
    pub fn mark(&self) {
        let packs = self.packs.lock();
        *self.mark.lock() = Mark { chunks: packs.chunk_count(), flying_bytes: self.outflow.flying_bytes() };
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
    pub fn add_file(&self, name: &str, file: &File, stop: &AtomicBool) -> Result<()> {
        let (len, mut stream) = (file.metadata()?.len(), Stream::default());
        self.scan(file, &sys::files::data_ranges(file)?, Self::threads(), stop)?.append(0..len, &mut stream);
        ensure!(!stop.load(SeqCst), "the pass over {name} was stopped");
        self.add_stream(name, stream)
    }

    /// Copies inherited chunks into packs of our own, checking them on the way.
    fn move_chunks(&self, ids: &[ChunkId]) -> Result<HashMap<ChunkId, ChunkId>> {
        let mut batches = Vec::<Vec<ChunkId>>::new();
        let mut room = 0;
        for &id in ids {
            let size = self.packs.lock().get(id).0.size();
            if size > room {
                batches.push(Vec::new());
                room = BUFFER;
            }
            room -= size;
            batches.last_mut().into_iter().for_each(|batch| batch.push(id));
        }
        let moved = Mutex::new(HashMap::new());
        // The reads block, so the threads are also the disk's queue.
        try_each_in_parallel(batches.iter(), Self::threads().max(8), |batch| {
            let (mut buffer, mut chunks, mut reads, mut end) = (self.pool.take(), Vec::new(), Vec::new(), 0);
            let sources: Vec<_> = batch.iter().map(|&id| self.packs.lock().get(id)).collect();
            for (chunk, file) in &sources {
                Transfer { file: file.clone(), position: chunk.offset.into(), span: end..end + chunk.size() }
                    .append_to(&mut reads);
                chunks.push((*chunk, end));
                end += chunk.size();
            }
            disk::transfer_now(Direction::Read, &mut buffer, &reads)?;
            for ((chunk, start), (_, file)) in chunks.iter().zip(&sources) {
                chunk.open(&buffer[*start..*start + chunk.size()], &file.path, |_| ())?;
            }
            let new_ids = self.write(buffer, &chunks, 0, |_, _| None)?;
            moved.lock().extend(batch.iter().copied().zip(new_ids));
            Ok(())
        })?;
        Ok(moved.into_inner())
    }

    /// Makes the streams a durable snapshot. No pass may be running.
    pub fn publish(&self, facts: Facts) -> Result<Totals> {
        let mut streams = std::mem::take(&mut *self.streams.lock());
        let worth_moving = self.packs.lock().worth_moving(&mut streams);
        let moved = self
            .move_chunks(&worth_moving)
            .context("cannot take over the parent's data; try again with --verify-parent")?;
        streams.values_mut().flat_map(Stream::chunks_mut).for_each(|id| *id = moved.get(id).copied().unwrap_or(*id));
        self.settle();
        self.check()?;

        let (mark, packs) = (*self.mark.lock(), std::mem::take(&mut *self.packs.lock()));
        let Sealed { index, shared_bytes, inherited_bytes, early_bytes } =
            packs.seal(&self.staging, streams, mark.chunks)?;
        let lineage = Lineage {
            shared_bytes,
            unread_bytes: if self.parent_verified == Some(true) { 0 } else { inherited_bytes },
        };
        let encoded = index.encode();
        self.check()?;
        self.staging.publish(&encoded, &Manifest::new(&encoded, lineage, facts).encode()?)?;
        Ok(Totals {
            sizes: Sizes::of(&index, lineage),
            written_bytes: self.written_bytes(),
            early_bytes: early_bytes.saturating_sub(mark.flying_bytes),
            io: self.engine.method(),
        })
    }

    fn settle(&self) {
        self.outflow.drain();
        self.syncer.lock().take();
    }

    /// Removes everything written, unless it has been published. No pass may be running.
    pub fn discard(&self) {
        self.settle();
        self.staging.discard();
    }
}
