//! The packs of a snapshot in the making: finding chunks, and placing new ones.

mod compaction;
mod sealing;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::disk::DiskFile;
use crate::store::format::chunk::Chunk;
use crate::store::format::index::{Pack, PackName};
use crate::store::format::stream::ChunkId;
pub use sealing::Sealed;

pub struct NewPack {
    pub name: PackName,
    /// None if it is remote.
    pub file: Option<Arc<DiskFile>>,
    pub capacity: u64,
}

pub struct Placed {
    pub chunk: Chunk,
    pub pack: Pack,
    pub file: Option<Arc<DiskFile>>,
}

struct OpenPack {
    name: PackName,
    file: Option<Arc<DiskFile>>,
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

    pub fn get(&self, id: ChunkId) -> Placed {
        let chunk = self.chunks[id as usize];
        let OpenPack { name, len, ref file, .. } = self.packs[chunk.pack as usize];
        Placed { chunk, pack: Pack { name, len }, file: file.clone() }
    }

    pub fn own_pack_with(&self, bytes: u64) -> Option<Arc<DiskFile>> {
        self.packs.iter().find(|pack| pack.inherited.is_none() && pack.len >= bytes)?.file.clone()
    }

    fn add(&mut self, chunk: Chunk) -> ChunkId {
        self.known.insert(key(&chunk.hash), self.chunks.len() as ChunkId);
        self.chunks.push(chunk);
        self.chunks.len() as ChunkId - 1
    }

    pub fn inherit(&mut self, Pack { name, len }: Pack, file: Option<Arc<DiskFile>>, chunks: &[Chunk]) {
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
    /// `create` gets the capacity of the lane's last pack.
    pub fn place(
        &mut self,
        chunk: Chunk,
        lane: usize,
        create: impl FnOnce(Option<u64>) -> Result<NewPack>,
    ) -> Result<ChunkId> {
        let current = self.lanes.get(&lane).map(|&number| (number, &self.packs[number]));
        let number = match current {
            Some((number, pack)) if !pack.is_full && pack.len + chunk.size() as u64 <= pack.capacity => number,
            _ => {
                let NewPack { name, file, capacity } = create(current.map(|(_, full)| full.capacity))?;
                self.packs.push(OpenPack { name, file, capacity, len: 0, is_full: false, inherited: None });
                self.lanes.insert(lane, self.packs.len() - 1);
                self.packs.len() - 1
            }
        };
        let offset = self.packs[number].len as u32;
        self.packs[number].len += chunk.size() as u64;
        Ok(self.add(Chunk { pack: number as u32, offset, ..chunk }))
    }
}
