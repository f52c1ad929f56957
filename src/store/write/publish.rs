//! The end of a writer: a snapshot, or nothing.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;

use super::pack_writer::Storage;
use super::packs::{Placed, Sealed};
use super::parent::UNUSABLE_PARENT;
use super::scan::BUFFER;
use super::scrub::Scrub;
use super::writer::Writer;
use crate::disk::{self, Buffer, Direction, IoMethod, Transfer};
use crate::store::Part;
use crate::store::format::chunk::Check;
use crate::store::format::manifest::{self, Ancestry, Lineage, Manifest, RawFacts, Sizes};
use crate::store::format::stream::{ChunkId, Stream};
use crate::sys::threads::try_each_in_parallel;

#[derive(Clone, Debug)]
pub struct Totals {
    pub id: String,
    pub parent_id: Option<String>,
    pub sizes: Sizes,
    /// Everything that went to the disk, unused chunks included.
    pub written_bytes: u64,
    /// The new bytes that were on disk before `mark`.
    pub early_bytes: u64,
    pub io: IoMethod,
}

/// By the reader's own code, so that the two cannot disagree on a limit.
fn check_readable(manifest: &[u8], index: &[u8]) -> Result<()> {
    let refuse = |problem| anyhow!("no runsnap could open this snapshot, since {problem}; nothing was published");
    ensure!(manifest.len() as u64 <= manifest::MAX_LEN, refuse("its manifest is above the limit of 1 MiB".into()));
    let read = Manifest::decode(manifest, "".as_ref())?.read_index(index, index.len() as u64, "".as_ref());
    read.map(drop).map_err(|damage| refuse(damage.problem))
}

impl Writer {
    /// Copies inherited chunks into packs of our own, checking them on the way.
    fn move_chunks(&self, ids: &[ChunkId]) -> Result<HashMap<ChunkId, ChunkId>> {
        let mut batches = Vec::<Vec<ChunkId>>::new();
        let mut room = 0;
        for &id in ids {
            let size = self.output.packs.lock().get(id).chunk.size();
            match batches.last_mut() {
                Some(batch) if size <= room => batch.push(id),
                _ => {
                    batches.push(vec![id]);
                    room = BUFFER;
                }
            }
            room -= size;
        }
        let moved = Mutex::new(HashMap::new());
        // The reads block, so the threads are also the disk's queue.
        try_each_in_parallel(batches.iter(), Self::threads().max(8), |batch| {
            let sources: Vec<_> = batch.iter().map(|&id| self.output.packs.lock().get(id)).collect();
            let mut buffer = self.scanner.pool.take();
            let starts = self.read_inherited(&sources, &mut buffer)?;
            let chunks: Vec<_> = sources.iter().map(|source| source.chunk).zip(starts).collect();
            for ((chunk, start), source) in chunks.iter().zip(&sources) {
                let path = self.location().join(source.pack.name.file_name());
                chunk.open(&buffer[*start..*start + chunk.size()], &path, Check::Quick, |_| ())?;
            }
            let new_ids = self.output.write(buffer, &chunks, 0, |_, _| None)?;
            moved.lock().extend(batch.iter().copied().zip(new_ids));
            Ok(())
        })?;
        Ok(moved.into_inner())
    }

    /// Into the buffer, end to end. Returns where each starts there.
    fn read_inherited(&self, sources: &[Placed], buffer: &mut Buffer) -> Result<Vec<usize>> {
        let place = |end: &mut usize, source: &Placed| Some(std::mem::replace(end, *end + source.chunk.size()));
        let starts: Vec<_> = sources.iter().scan(0, place).collect();
        if let Storage::Remote(uploads) = &self.output.storage {
            let mut parts = Part::for_chunks(sources.iter().map(|source| (source.pack, source.chunk)), buffer);
            uploads.parent_packs.get().context("there is no parent")?.read(&mut parts, false)?;
        } else {
            let mut reads = Vec::new();
            for (Placed { chunk, file, .. }, &start) in sources.iter().zip(&starts) {
                let (file, span) =
                    (file.clone().context("an inherited pack is not open")?, start..start + chunk.size());
                Transfer { file, position: chunk.offset.into(), span }.append_to(&mut reads);
            }
            disk::transfer_now(Direction::Read, buffer, &reads)?;
        }
        Ok(starts)
    }

    /// Makes the streams a durable snapshot. No pass may be running.
    pub fn publish(&self, facts: RawFacts) -> Result<Totals> {
        if let Some((known, (name, origins))) = self.known_pages.get().zip(self.memory_origins.lock().take()) {
            self.add_tags(known, name, &origins)?;
        }
        let mut streams = std::mem::take(&mut *self.streams.lock());
        let is_strict = self.keeps_no_wiped_pages.load(SeqCst);
        let worth_moving = self.output.packs.lock().worth_moving(&mut streams, self.follows_removal, is_strict);
        let moved = self.move_chunks(&worth_moving).context(UNUSABLE_PARENT)?;
        for id in streams.values_mut().flat_map(Stream::chunks_mut) {
            *id = moved.get(id).copied().unwrap_or(*id);
        }
        let remote = if let Storage::Remote(uploads) = &self.output.storage { Some(uploads) } else { None };
        remote.inspect(|uploads| uploads.send_last());
        self.output.settle();
        self.check()?;

        let (mark, packs) =
            (self.mark.get().copied().unwrap_or_default(), std::mem::take(&mut *self.output.packs.lock()));
        let Sealed { index, shared_bytes, inherited_bytes, early_bytes } =
            packs.seal(self.output.files().map(|files| &files.staging), streams, mark.chunks)?;
        let unread = self.scrub.lock().take().map(Scrub::finish).transpose().context(UNUSABLE_PARENT)?;
        let unscrubbed_chunks = unread.map_or(0, |unread| unread.chunks_in(&index));
        let lineage = Lineage {
            shared_bytes,
            unread_bytes: if self.parent_verified == Some(true) { 0 } else { inherited_bytes },
        };
        let encoded = index.encode();
        let id = format!("{:016x}", u64::from_ne_bytes(crate::sys::files::random()?));
        let root_id = self.ancestry.root_id.clone().or(Some(id.clone()));
        let ancestry = Ancestry { id: Some(id.clone()), root_id, unscrubbed_chunks, ..self.ancestry.clone() };
        let shared_packs = remote.is_some_and(|uploads| uploads.target.shares_packs());
        let manifest = Manifest { ancestry, shared_packs, ..Manifest::new(&encoded, lineage, facts) }.encode()?;
        check_readable(&manifest, &encoded)?;
        self.check()?;
        let io = match &self.output.storage {
            Storage::Directory(files) => {
                files.staging.publish(&encoded, &manifest, &index.packs).map(|()| files.engine.method())
            }
            Storage::Remote(uploads) => {
                uploads.target.publish(encoded.into(), manifest.into(), &index.packs).map(|()| IoMethod::network())
            }
        }?;
        Ok(Totals {
            id,
            parent_id: self.ancestry.parent_id.clone(),
            sizes: Sizes::of(&index, lineage),
            written_bytes: self.written_bytes(),
            early_bytes: early_bytes.saturating_sub(mark.in_flight_bytes),
            io,
        })
    }

    /// Removes everything written, unless it has been published. No pass may be running.
    pub fn discard(&self) {
        self.output.settle();
        match &self.output.storage {
            Storage::Directory(files) => files.staging.discard(),
            Storage::Remote(uploads) => uploads.target.discard(),
        }
    }
}
