//! Writes one snapshot. Any number of passes feed it chunks; only the streams decide what stays.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow, ensure};
use parking_lot::{Condvar, Mutex};

use super::index::is_stream_name;
use super::manifest::{Facts, Manifest, Sizes};
use super::packs::Packs;
use super::scan::BUFFER;
use super::staging::Staging;
use super::stream::{ChunkId, Stream};
use crate::disk::{Buffer, Direction, Engine, IoMethod, Pool, Request, Restrictions, Transfer, TransferError};
use crate::sys;

pub struct Writer {
    pub(super) pool: Pool,
    engine: Engine,
    staging: Staging,
    packs: Mutex<Packs>,
    streams: Mutex<BTreeMap<String, Stream>>,
    writes: Arc<Writes>,
    mark: Mutex<Mark>,
}

#[derive(Default)]
struct Writes {
    state: Mutex<WriteState>,
    ended: Condvar,
}

#[derive(Default)]
struct WriteState {
    started_bytes: u64,
    flying_bytes: u64,
    failure: Option<String>,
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
    /// The stored bytes that were on disk before `mark`.
    pub early_bytes: u64,
    pub io: IoMethod,
}

impl Writer {
    /// Fails unless a snapshot can be written to `directory`.
    pub fn create(directory: &Path, restrictions: Restrictions) -> Result<Self> {
        sys::files::raise_open_file_limit();
        let staging = Staging::claim(directory)?;
        Ok(Self {
            // One buffer for each worker, and 80 MiB for the disk's queue.
            pool: Pool::new(Self::threads() + 20, BUFFER)?,
            engine: Engine::for_directory(&staging.directory, restrictions)?,
            staging,
            packs: Mutex::default(),
            streams: Mutex::default(),
            writes: Arc::default(),
            mark: Mutex::default(),
        })
    }

    /// The most threads that a pass can use well: more would only contend for memory bandwidth.
    pub fn threads() -> usize {
        sys::cores().min(32)
    }

    /// Hashes the chunks in a buffer and starts writing those that are new.
    pub(super) fn store(&self, buffer: Buffer, spans: &[Range<usize>], worker: usize) -> Result<Vec<ChunkId>> {
        let hashes: Vec<[u8; 32]> = spans.iter().map(|span| blake3::hash(&buffer[span.clone()]).into()).collect();
        // Buffered writes to one file exclude each other, so there each worker has its own.
        let lane = if self.engine.is_inline() { worker } else { 0 };
        let (mut ids, mut transfers) = (Vec::new(), Vec::<Transfer>::new());
        let mut packs = self.packs.lock();
        for (span, hash) in spans.iter().zip(hashes) {
            if let Some(id) = packs.find(&hash) {
                ids.push(id);
                continue;
            }
            let placed = packs.place(hash, span.len(), lane, &self.staging, &self.engine);
            // Chunks placed so far will never be written, so nothing may be published.
            let (id, file, position) = placed.inspect_err(|error| self.fail(format!("{error:#}")))?;
            ids.push(id);
            match transfers.last_mut() {
                Some(last) if last.span.end == span.start && Arc::ptr_eq(&last.file, &file) => last.span.end = span.end,
                _ => transfers.push(Transfer { file, position, span: span.clone() }),
            }
        }
        if !transfers.is_empty() {
            let done = self.writes.begin(transfers.iter().map(|transfer| transfer.span.len() as u64).sum());
            drop(packs);
            self.engine.submit(Request { direction: Direction::Write, buffer, transfers, done });
        }
        Ok(ids)
    }

    /// Makes every later step fail with this reason, unless there is an earlier one.
    pub fn fail(&self, reason: String) {
        self.writes.state.lock().failure.get_or_insert(reason);
    }

    pub fn check(&self) -> Result<()> {
        self.writes.state.lock().failure.as_ref().map_or(Ok(()), |reason| Err(anyhow!("{reason}")))
    }

    pub fn written_bytes(&self) -> u64 {
        self.writes.state.lock().started_bytes
    }

    /// Notes what is on disk by now, for `Totals::early_bytes`.
    pub fn mark(&self) {
        let packs = self.packs.lock();
        *self.mark.lock() = Mark { chunks: packs.chunk_count(), flying_bytes: self.writes.state.lock().flying_bytes };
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
    pub fn add_file(&self, name: &str, file: &File) -> Result<()> {
        let len = file.metadata()?.len();
        let layout = self.scan(file, &sys::files::data_ranges(file)?, Self::threads(), &AtomicBool::new(false))?;
        let mut stream = Stream::default();
        layout.append(0..len, &mut stream);
        self.add_stream(name, stream)
    }

    /// Makes the streams a durable snapshot. No pass may be running.
    pub fn publish(&self, facts: Facts) -> Result<Totals> {
        self.writes.drain();
        self.check()?;
        let mark = *self.mark.lock();
        let (packs, streams) = (std::mem::take(&mut *self.packs.lock()), std::mem::take(&mut *self.streams.lock()));
        let (index, early_bytes) = packs.seal(streams, mark.chunks)?;
        let encoded = index.encode();
        self.check()?;
        self.staging.publish(&encoded, &Manifest::new(&encoded, facts).encode()?)?;
        Ok(Totals {
            sizes: Sizes::of(&index),
            written_bytes: self.written_bytes(),
            early_bytes: early_bytes.saturating_sub(mark.flying_bytes),
            io: self.engine.method(),
        })
    }

    /// Removes everything written, unless it has been published. No pass may be running.
    pub fn discard(&self) {
        self.writes.drain();
        self.staging.discard();
    }
}

impl Writes {
    fn begin(self: &Arc<Self>, bytes: u64) -> crate::disk::Done {
        let mut state = self.state.lock();
        state.started_bytes += bytes;
        state.flying_bytes += bytes;
        let writes = self.clone();
        Box::new(move |_buffer, outcome| {
            let mut state = writes.state.lock();
            state.flying_bytes -= bytes;
            if let Err(error) = outcome {
                state.failure.get_or_insert_with(|| explain(&error));
            }
            writes.ended.notify_all();
        })
    }

    fn drain(&self) {
        self.ended.wait_while(&mut self.state.lock(), |state| state.flying_bytes > 0);
    }
}

fn explain(error: &TransferError) -> String {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    match error.cause.kind() {
        StorageFull | QuotaExceeded => format!("{error}; free some space or choose another directory"),
        _ => format!("{error}; check the storage or choose another directory"),
    }
}
