//! The packs of a snapshot in the making: placing new chunks, and at the end shedding unused ones.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::parent::{Usage, packs_to_rewrite};
use super::staging::Staging;
use crate::disk::{DiskFile, Engine};
use crate::store::format::chunk::Chunk;
use crate::store::format::index::{Index, MAX_PACK, Pack, PackName};
use crate::store::format::stream::{ChunkId, Stream};
use crate::sys::MIB;
use crate::workers::try_each_in_parallel;

const SMALLEST_PACK: u64 = 32 * MIB as u64;
const SYNC_THREADS: usize = 16;

struct OpenPack {
    name: PackName,
    file: Arc<DiskFile>,
    capacity: u64,
    len: u64,
    is_full: bool,
    /// The chunks that an inherited pack came with. Such a pack is kept whole or not at all.
    inherited: Option<Range<usize>>,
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

pub struct Sealed {
    pub index: Index,
    /// The length of the inherited packs.
    pub shared_bytes: u64,
    /// What the streams use of those.
    pub inherited_bytes: u64,
    /// What they use of the new chunks among the first `early`.
    pub early_bytes: u64,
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

    pub fn get(&self, id: ChunkId) -> (Chunk, Arc<DiskFile>) {
        let chunk = self.chunks[id as usize];
        (chunk, self.packs[chunk.pack as usize].file.clone())
    }

    pub fn own_pack_with(&self, bytes: u64) -> Option<Arc<DiskFile>> {
        self.packs.iter().find(|pack| pack.inherited.is_none() && pack.len >= bytes).map(|pack| pack.file.clone())
    }

    fn add(&mut self, chunk: Chunk) -> ChunkId {
        self.known.insert(key(&chunk.hash), self.chunks.len() as ChunkId);
        self.chunks.push(chunk);
        self.chunks.len() as ChunkId - 1
    }

    pub fn inherit(&mut self, Pack { name, len }: Pack, file: Arc<DiskFile>, chunks: &[Chunk]) {
        let (first, pack) = (self.chunks.len(), self.packs.len() as u32);
        for chunk in chunks {
            self.add(Chunk { pack, ..*chunk });
        }
        self.packs.push(OpenPack {
            name,
            file,
            capacity: len,
            len,
            is_full: true,
            inherited: Some(first..self.chunks.len()),
        });
    }

    /// Makes sure that the lane's next `bytes` go into one pack.
    pub fn keep_together(&mut self, lane: usize, bytes: u64) {
        if let Some(pack) = self.lanes.get(&lane).map(|&number| &mut self.packs[number]) {
            pack.is_full |= pack.len + bytes > pack.capacity;
        }
    }

    /// Later chunks go into new packs.
    pub fn end_lanes(&mut self) {
        self.lanes.clear();
    }

    /// Gives a chunk a place in a pack of our own. The caller must write it there or fail the snapshot.
    pub fn place(&mut self, chunk: Chunk, lane: usize, staging: &Staging, engine: &Engine) -> Result<ChunkId> {
        let current = self.lanes.get(&lane).map(|&number| (number, &self.packs[number]));
        let number = match current {
            Some((number, pack)) if !pack.is_full && pack.len + chunk.size() as u64 <= pack.capacity => number,
            _ => {
                let capacity = next_capacity(current.map(|(_, full)| full.capacity), engine);
                let pack = create_pack(capacity, staging, engine).with_context(|| {
                    format!(
                        "cannot create a pack in {}; check the storage and its free space",
                        staging.directory.path.display()
                    )
                })?;
                self.packs.push(pack);
                self.lanes.insert(lane, self.packs.len() - 1);
                self.packs.len() - 1
            }
        };
        let offset = self.packs[number].len as u32;
        self.packs[number].len += chunk.size() as u64;
        Ok(self.add(Chunk { pack: number as u32, offset, ..chunk }))
    }

    /// The chunks that the streams use, by pack, each list in the order of its offsets.
    fn used_by(&self, streams: &mut BTreeMap<String, Stream>) -> Vec<Vec<usize>> {
        let mut is_used = vec![false; self.chunks.len()];
        streams.values_mut().flat_map(Stream::chunks_mut).for_each(|id| is_used[*id as usize] = true);
        let mut used = vec![Vec::new(); self.packs.len()];
        (0..self.chunks.len()).filter(|&id| is_used[id]).for_each(|id| used[self.chunks[id].pack as usize].push(id));
        used
    }

    fn size_of(&self, ids: impl IntoIterator<Item = usize>) -> u64 {
        ids.into_iter().map(|id| self.chunks[id].size() as u64).sum()
    }

    /// The inherited chunks that should be written anew.
    pub fn worth_moving(&self, streams: &mut BTreeMap<String, Stream>) -> Vec<ChunkId> {
        let used = self.used_by(streams);
        let usage =
            |pack: usize| Usage { pack, len: self.packs[pack].len, used: self.size_of(used[pack].iter().copied()) };
        let inherited = (0..self.packs.len()).filter(|&pack| self.packs[pack].inherited.is_some()).map(usage).collect();
        let rewritten = packs_to_rewrite(inherited, self.size_of(used.iter().flatten().copied()));
        rewritten.into_iter().flat_map(|pack| &used[pack]).map(|&id| id as ChunkId).collect()
    }

    /// Cuts the unused chunks out of our own packs, and syncs what remains. No write may be in flight.
    pub fn seal(self, staging: &Staging, mut streams: BTreeMap<String, Stream>, early: usize) -> Result<Sealed> {
        let mut sealed = Sealed { index: Index::default(), shared_bytes: 0, inherited_bytes: 0, early_bytes: 0 };
        let mut new_ids = vec![0; self.chunks.len()];
        let mut kept: Vec<Vec<Range<u64>>> = vec![Vec::new(); self.packs.len()];
        let mut all_by_pack = vec![Vec::new(); self.packs.len()];
        for (id, chunk) in self.chunks.iter().enumerate().filter(|_| staging.is_append_only) {
            all_by_pack[chunk.pack as usize].push(id);
        }
        for ((pack, mut ids), kept) in self.packs.iter().zip(self.used_by(&mut streams)).zip(&mut kept) {
            if ids.is_empty() {
                continue;
            } else if let Some(all) = pack.inherited.clone() {
                sealed.shared_bytes += pack.len;
                sealed.inherited_bytes += self.size_of(std::mem::replace(&mut ids, all.collect()));
            } else {
                sealed.early_bytes += self.size_of(ids.iter().copied().filter(|&id| id < early));
                if staging.is_append_only {
                    ids = std::mem::take(&mut all_by_pack[self.chunks[ids[0]].pack as usize]);
                }
            }
            let (index, mut len) = (&mut sealed.index, 0);
            for id in ids {
                let chunk = Chunk { pack: index.packs.len() as u32, offset: len as u32, ..self.chunks[id] };
                crate::ranges::push_merged(kept, self.chunks[id].span());
                len = chunk.span().end;
                new_ids[id] = index.chunks.len() as ChunkId;
                index.chunks.push(chunk);
            }
            index.packs.push(Pack { name: pack.name, len });
        }
        streams.values_mut().flat_map(Stream::chunks_mut).for_each(|id| *id = new_ids[*id as usize]);
        sealed.index.streams = streams;

        try_each_in_parallel(
            self.packs.iter().zip(&kept),
            SYNC_THREADS,
            |(OpenPack { name, file, inherited, .. }, kept)| {
                let outcome = match kept.as_slice() {
                    [] => staging.directory.remove(&name.file_name()),
                    // The parent may be a copy that nobody has synced.
                    _ if inherited.is_some() || staging.is_append_only => file.sync(),
                    kept => file.keep_only(kept).and_then(|()| file.sync()),
                };
                outcome.with_context(|| {
                    format!("cannot finish {}; check the storage and its free space", file.path.display())
                })
            },
        )?;
        Ok(sealed)
    }
}

fn next_capacity(last: Option<u64>, engine: &Engine) -> u64 {
    if engine.is_inline() {
        // tmpfs cannot cut a range out, so there a small pack keeps `keep_only` cheap.
        SMALLEST_PACK
    } else if engine.is_ordered() {
        // Nothing is allocated ahead, and each file costs requests of its own.
        MAX_PACK
    } else {
        // So that a small snapshot allocates little.
        last.map_or(SMALLEST_PACK, |last| MAX_PACK.min(2 * last))
    }
}

fn create_pack(capacity: u64, staging: &Staging, engine: &Engine) -> std::io::Result<OpenPack> {
    // Random names let snapshots share packs without ever clashing.
    let name = PackName(u128::from_ne_bytes(crate::sys::files::random()?));
    let file =
        engine.adopt(staging.directory.create(&name.file_name())?, staging.directory.path.join(name.file_name()));
    if !engine.is_ordered() {
        file.grow(capacity)?;
    }
    Ok(OpenPack { name, file, capacity, len: 0, is_full: false, inherited: None })
}
