//! What becomes of the chunks in one buffer: recognised or hashed, perhaps compressed, and written.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;

use super::compression::{Compression, PROBE_BYTES, restore_keeps_up};
use super::packs::Packs;
use super::tag_cache::TagCache;
use super::writer::Writer;
use crate::context::meter::Counter;
use crate::disk::{Buffer, Direction, Request, Transfer};
use crate::store::format::chunk::Chunk;
use crate::store::format::codec::Codec;
use crate::store::format::stream::ChunkId;
use crate::sys::MIB;

/// Files that are written at once over a network.
const ORDERED_LANES: usize = 4;
/// The probe stops the writes, and every sandbox has a little memory that compresses.
const WORTH_A_PROBE: usize = 32 * MIB;

impl Writer {
    /// From now on a pass costs more the first time, and less when it meets the same bytes again.
    pub fn expect_repeats(&self) {
        self.tag_cache.get_or_init(TagCache::new);
    }

    /// Starts writing those chunks of a buffer that are new.
    pub(super) fn store(&self, buffer: Buffer, spans: &[Range<usize>], worker: usize) -> Result<Vec<ChunkId>> {
        let Some(Some(tag_cache)) = self.tag_cache.get() else { return self.hash_and_store(buffer, spans, worker) };
        let (mut ids, mut strangers, mut their_spans) = (vec![0; spans.len()], Vec::new(), Vec::new());
        for (number, span) in spans.iter().enumerate() {
            let tag = tag_cache.tag(&buffer[span.clone()]);
            if let Some(id) = tag.and_then(|tag| tag_cache.find(&tag)) {
                Counter::Reused.add(span.len() as u64);
                ids[number] = id;
            } else {
                strangers.push((number, tag));
                their_spans.push(span.clone());
            }
        }
        for ((number, tag), id) in strangers.into_iter().zip(self.hash_and_store(buffer, &their_spans, worker)?) {
            if let Some(tag) = tag {
                tag_cache.learn(tag, id);
            }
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
        !self.engine.is_inline() && self.restore_keeps_up.get() != Some(&false) && self.pending_writes.is_backed_up()
    }

    /// Compresses the new chunks, and closes the gaps so that they go out in one write.
    fn compress(&self, buffer: &mut [u8], chunks: &mut [(Chunk, usize)]) {
        let mut end = None;
        for (chunk, start) in chunks.iter_mut().filter(|(chunk, _)| self.packs.lock().find(&chunk.hash).is_none()) {
            let content = &mut buffer[*start..*start + chunk.len as usize];
            let codec = Codec::suited_to(content);
            if codec != Codec::None && (self.compression == Compression::Zstd || self.pays_to_compress(content.len())) {
                chunk.compress(codec, content);
            }
            let target = end.unwrap_or(*start);
            if target != *start {
                buffer.copy_within(*start..*start + chunk.size(), target);
            }
            (*start, end) = (target, Some(target + chunk.size()));
        }
    }

    /// Asked for each compressible chunk.
    fn pays_to_compress(&self, len: usize) -> bool {
        self.engine.is_ordered()
            || (self.compressible_bytes.fetch_add(len, SeqCst) >= WORTH_A_PROBE && self.probe_storage())
    }

    fn probe_storage(&self) -> bool {
        *self.restore_keeps_up.get_or_init(|| {
            // Holding the lock keeps new writes back, so that the reads have the disk alone.
            let packs = self.packs.lock();
            self.pending_writes.drain();
            let verdict =
                packs.own_pack_with(PROBE_BYTES).map_or(Ok(false), |pack| restore_keeps_up(&self.engine, &pack));
            // A failed sync is reported only once, so it must not be lost here.
            verdict
                .inspect_err(|error| self.fail(format!("cannot sync a pack: {error}; check the storage")))
                .unwrap_or(false)
        })
    }

    /// Takes each chunk with its start in the buffer, and writes those that `find` does not.
    pub(super) fn write(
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
            let done = self.pending_writes.begin(&transfers);
            // Under the lock, requests are queued in the order of their offsets.
            let _order = self.engine.is_ordered().then_some(packs);
            self.engine.submit(Request { direction: Direction::Write, buffer, transfers, done });
        }
        Ok(ids)
    }
}
