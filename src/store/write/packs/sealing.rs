//! The end of the packs: removing unused chunks, syncing the rest, and making the index.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};

use super::compaction::{Usage, packs_to_rewrite};
use super::{OpenPack, Packs};
use crate::store::format::chunk::Chunk;
use crate::store::format::index::{Index, Pack};
use crate::store::format::stream::{ChunkId, Stream};
use crate::store::write::staging::Staging;
use crate::sys::threads::try_each_in_parallel;

const SYNC_THREADS: usize = 16;

pub struct Sealed {
    pub index: Index,
    /// The length of the inherited packs.
    pub shared_bytes: u64,
    /// What the streams use of those.
    pub inherited_bytes: u64,
    /// What they use of the new chunks among the first `early`.
    pub early_bytes: u64,
}

impl Packs {
    /// The chunks that the streams use, by pack, each list in the order of its offsets.
    fn used_by(&self, streams: &mut BTreeMap<String, Stream>) -> Vec<Vec<usize>> {
        let mut is_used = vec![false; self.chunks.len()];
        for id in streams.values_mut().flat_map(Stream::chunks_mut) {
            is_used[*id as usize] = true;
        }
        let mut used = vec![Vec::new(); self.packs.len()];
        for (id, chunk) in self.chunks.iter().enumerate().filter(|(id, _)| is_used[*id]) {
            used[chunk.pack as usize].push(id);
        }
        used
    }

    fn size_of(&self, ids: impl IntoIterator<Item = usize>) -> u64 {
        ids.into_iter().map(|id| self.chunks[id].size() as u64).sum()
    }

    /// The inherited chunks that should be written anew. With `is_strict`, no unused one is to stay.
    pub fn worth_moving(
        &self,
        streams: &mut BTreeMap<String, Stream>,
        follows_removal: bool,
        is_strict: bool,
    ) -> Vec<ChunkId> {
        let used = self.used_by(streams);
        let usage =
            |pack: usize| Usage { pack, len: self.packs[pack].len, used: self.size_of(used[pack].iter().copied()) };
        let inherited = (0..self.packs.len()).filter(|&pack| self.packs[pack].inherited.is_some()).map(usage);
        let (barred, others): (Vec<_>, _) = inherited.partition(|usage| is_strict && usage.used < usage.len);
        let mut rewritten = packs_to_rewrite(others, self.size_of(used.iter().flatten().copied()), follows_removal);
        rewritten.extend(barred.iter().map(|usage| usage.pack));
        rewritten.into_iter().flat_map(|pack| &used[pack]).map(|&id| id as ChunkId).collect()
    }

    /// In a directory, cuts the unused chunks out of our own packs, and syncs what remains. No write may be in flight.
    pub fn seal(
        self,
        staging: Option<&Staging>,
        mut streams: BTreeMap<String, Stream>,
        early: usize,
    ) -> Result<Sealed> {
        let mut sealed = Sealed { index: Index::default(), shared_bytes: 0, inherited_bytes: 0, early_bytes: 0 };
        let mut new_ids = vec![0; self.chunks.len()];
        let mut kept: Vec<Vec<Range<u64>>> = vec![Vec::new(); self.packs.len()];
        let keeps_unused = staging.is_none_or(|staging| staging.is_append_only);
        let mut all_by_pack = vec![Vec::new(); self.packs.len()];
        for (id, chunk) in self.chunks.iter().enumerate().filter(|_| keeps_unused) {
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
                if keeps_unused {
                    ids = std::mem::take(&mut all_by_pack[self.chunks[ids[0]].pack as usize]);
                }
            }
            let (index, mut len) = (&mut sealed.index, 0);
            for id in ids {
                let chunk = Chunk { pack: index.packs.len() as u32, offset: len as u32, ..self.chunks[id] };
                crate::sys::ranges::push_merged(kept, self.chunks[id].span());
                len = chunk.span().end;
                new_ids[id] = index.chunks.len() as ChunkId;
                index.chunks.push(chunk);
            }
            index.packs.push(Pack { name: pack.name, len });
        }
        for id in streams.values_mut().flat_map(Stream::chunks_mut) {
            *id = new_ids[*id as usize];
        }
        sealed.index.streams = streams;
        if let Some(staging) = staging {
            let finish = |(pack, kept): (&OpenPack, &Vec<_>)| pack.finish(kept, staging);
            try_each_in_parallel(self.packs.iter().zip(&kept), SYNC_THREADS, finish)?;
        }
        Ok(sealed)
    }
}

impl OpenPack {
    fn finish(&self, kept: &[Range<u64>], staging: &Staging) -> Result<()> {
        let Self { name, file: Some(file), inherited, .. } = self else { return Ok(()) };
        let outcome = match kept {
            [] => staging.directory.remove(&name.file_name()),
            // The parent may be a copy that nobody has synced.
            _ if inherited.is_some() || staging.is_append_only => file.sync(),
            kept => file.keep_only(kept).and_then(|()| file.sync()),
        };
        outcome.with_context(|| format!("cannot finish {}; check the storage and its free space", file.path.display()))
    }
}
