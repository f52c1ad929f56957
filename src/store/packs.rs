//! The packs being written: placing new chunks, and at the end cutting out the unused ones.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::index::{Chunk, Index, MAX_PACK, Pack, PackName};
use super::staging::Staging;
use super::stream::{ChunkId, Stream};
use crate::disk::{DiskFile, Engine};
use crate::sys::MIB;
use crate::workers::try_each_in_parallel;

/// Packs start small, so that a small snapshot allocates little, and double up to the limit.
const FIRST_PACK: u64 = 32 * MIB as u64;
const SYNC_THREADS: usize = 16;

struct OpenPack {
    name: PackName,
    file: Arc<DiskFile>,
    capacity: u64,
    used: u64,
}

#[derive(Default)]
pub struct Packs {
    packs: Vec<OpenPack>,
    /// The pack that each lane appends to.
    lanes: HashMap<usize, usize>,
    chunks: Vec<Chunk>,
    /// By the hash's first bytes, to save memory. A match is confirmed against the whole hash.
    known: HashMap<u64, ChunkId>,
}

fn key(hash: &[u8; 32]) -> u64 {
    u64::from_le_bytes(hash.as_chunks().0[0])
}

impl Packs {
    pub fn find(&self, hash: &[u8; 32]) -> Option<ChunkId> {
        self.known.get(&key(hash)).copied().filter(|&id| self.chunks[id as usize].hash == *hash)
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    /// Gives a new chunk its place. The caller must write it there or fail the snapshot.
    pub fn place(
        &mut self,
        hash: [u8; 32],
        len: usize,
        lane: usize,
        staging: &Staging,
        engine: &Engine,
    ) -> Result<(ChunkId, Arc<DiskFile>, u64)> {
        let current = self.lanes.get(&lane).map(|&number| (number, &self.packs[number]));
        let number = match current {
            Some((number, pack)) if pack.used + len as u64 <= pack.capacity => number,
            _ => {
                // tmpfs cannot cut a range out, so there a small pack keeps `keep_only` cheap.
                let limit = if engine.is_inline() { FIRST_PACK } else { MAX_PACK };
                let capacity = current.map_or(FIRST_PACK, |(_, full)| limit.min(2 * full.capacity));
                let pack = create_pack(capacity, staging, engine)
                    .with_context(|| format!("cannot create a pack in {}", staging.path.display()))?;
                self.packs.push(pack);
                self.lanes.insert(lane, self.packs.len() - 1);
                self.packs.len() - 1
            }
        };
        let (id, pack) = (self.chunks.len() as ChunkId, &mut self.packs[number]);
        let offset = pack.used;
        pack.used += len as u64;
        self.chunks.push(Chunk { hash, pack: number as u32, offset: offset as u32, len: len as u32 });
        self.known.insert(key(&hash), id);
        Ok((id, pack.file.clone(), offset))
    }

    /// Cuts out every chunk that no stream uses, and syncs what remains. No write may be in
    /// flight. Also returns the bytes kept of the first `early` chunks.
    pub fn seal(self, mut streams: BTreeMap<String, Stream>, early: usize) -> Result<(Index, u64)> {
        let mut used = vec![false; self.chunks.len()];
        streams.values_mut().flat_map(Stream::chunks_mut).for_each(|id| used[*id as usize] = true);
        let mut live: Vec<usize> = (0..self.chunks.len()).filter(|&id| used[id]).collect();
        let early_bytes = live.iter().filter(|&&id| id < early).map(|&id| u64::from(self.chunks[id].len)).sum();
        // Stable, so each pack's chunks stay in the order of their offsets.
        live.sort_by_key(|&id| self.chunks[id].pack);

        let mut index = Index::default();
        let mut new_ids = vec![0; self.chunks.len()];
        let mut kept: Vec<Vec<Range<u64>>> = vec![Vec::new(); self.packs.len()];
        for ids in live.chunk_by(|&a, &b| self.chunks[a].pack == self.chunks[b].pack) {
            let number = self.chunks[ids[0]].pack as usize;
            let mut len = 0;
            for &id in ids {
                let chunk = Chunk { pack: index.packs.len() as u32, offset: len as u32, ..self.chunks[id] };
                crate::ranges::push_merged(&mut kept[number], self.chunks[id].span());
                len = chunk.span().end;
                new_ids[id] = index.chunks.len() as ChunkId;
                index.chunks.push(chunk);
            }
            index.packs.push(Pack { name: self.packs[number].name, len });
        }
        streams.values_mut().flat_map(Stream::chunks_mut).for_each(|id| *id = new_ids[*id as usize]);
        index.streams = streams;

        try_each_in_parallel(self.packs.iter().zip(&kept), SYNC_THREADS, |(OpenPack { file, .. }, kept)| {
            let outcome = match kept.as_slice() {
                [] => fs::remove_file(&file.path),
                kept => file.keep_only(kept).and_then(|()| file.file.sync_all()),
            };
            outcome.with_context(|| format!("cannot finish {}", file.path.display()))
        })?;
        Ok((index, early_bytes))
    }
}

fn create_pack(capacity: u64, staging: &Staging, engine: &Engine) -> std::io::Result<OpenPack> {
    // Random names let snapshots share packs without ever clashing.
    let name = PackName(u128::from_ne_bytes(crate::sys::files::random()?));
    let file = engine.adopt(staging.create(&name.file_name())?, staging.path.join(name.file_name()));
    file.grow(capacity)?;
    Ok(OpenPack { name, file, capacity, used: 0 })
}
