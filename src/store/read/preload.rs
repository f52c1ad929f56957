//! Chunks that are read before they are asked for, and kept in memory, because an earlier restore had to wait for them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use super::job::{Job, Priority};
use super::loader::Loader;
use super::pipeline::Pipeline;
use crate::context::meter::Counter;
use crate::store::Sink;
use crate::store::format::stream::{ChunkId, Content, Extent, Stream};
use crate::sys::MIB;

pub const MAX_BYTES: usize = 32 * MIB;

/// The start of a chunk's hash, which is the same in every snapshot that has the chunk.
pub type ChunkKey = [u8; 8];

/// Verified contents.
#[derive(Clone, Default)]
pub(super) struct Preloaded(Arc<Mutex<HashMap<ChunkId, Arc<[u8]>>>>);

/// For a stream of whole chunks, each of which a load writes in one piece.
struct Collector {
    by_position: HashMap<u64, ChunkId>,
    preloaded: Preloaded,
}

impl Sink for Collector {
    fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        let entry = self.by_position.get(&position).map(|id| (*id, bytes.into()));
        self.preloaded.0.lock().extend(entry);
        Ok(())
    }

    fn write_zeros(&self, _: Range<u64>) -> Result<()> {
        Ok(())
    }
}

impl Preloaded {
    /// Gives the job back unless all of its chunks are here.
    pub fn serve(&self, job: Job, pipeline: &Pipeline) -> Option<Job> {
        let contents: Option<Vec<_>> = {
            let chunks = self.0.lock();
            job.plan.copies.iter().map(|(id, ..)| chunks.get(id).cloned()).collect()
        };
        let Some(contents) = contents.filter(|contents| !contents.is_empty()) else { return Some(job) };
        let mut copies = job.plan.copies.iter().zip(contents);
        let outcome = copies
            .try_for_each(|((_, span, position), content)| job.load.sink.write(*position, &content[span.clone()]))
            .and_then(|()| pipeline.complete_delivery(&job));
        pipeline.snapshot.context.meter().add(Counter::Preloaded, job.plan.copied as u64);
        job.finish(outcome);
        None
    }
}

impl Loader {
    pub fn chunks_in(&self, stream: &Stream, range: Range<u64>) -> impl Iterator<Item = ChunkKey> {
        stream.extents_in(range).filter_map(|extent| match extent.content {
            Content::Slice { chunk, .. } => Some(self.snapshot().index.chunks[chunk as usize].hash.as_chunks().0[0]),
            Content::Zeros => None,
        })
    }

    /// Starts on those that this snapshot has, in their order, as far as memory has room.
    /// A failure here is met again by the load that needs the chunk.
    pub fn preload(&self, keys: &[ChunkKey]) {
        let (chunks, mut ids) =
            (&self.snapshot().index.chunks, HashMap::<_, _>::from_iter(keys.iter().map(|key| (*key, None))));
        for (id, chunk) in (0..).zip(chunks).take_while(|_| !keys.is_empty() && self.has_room_to_preload) {
            ids.entry(chunk.hash.as_chunks().0[0]).and_modify(|found| *found = Some(id));
        }
        let (mut stream, mut by_position) = (Stream::default(), HashMap::new());
        for chunk in keys.iter().filter_map(|key| ids.remove(key)?) {
            let len = u64::from(chunks[chunk as usize].len);
            if stream.len() + len <= MAX_BYTES as u64 {
                by_position.insert(stream.len(), chunk);
                stream.push(Extent { content: Content::Slice { chunk, offset: 0 }, len });
            }
        }
        let (context, bytes) = (self.snapshot().context.clone(), stream.len());
        // They count as loaded when they reach the sandbox.
        let done = move |outcome: Result<()>| context.meter().subtract(Counter::Loaded, outcome.map_or(0, |()| bytes));
        self.load(
            &stream,
            0..bytes,
            Priority::Background,
            Collector { by_position, preloaded: self.preloaded.clone() },
            done,
        );
    }
}
