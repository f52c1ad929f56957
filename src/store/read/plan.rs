//! Cutting a range of a stream into jobs that each fit one buffer.

use std::ops::Range;

use crate::store::format::chunk::Chunk;
use crate::store::format::stream::{ChunkId, Content, Extent};

#[derive(Default)]
pub struct Plan {
    /// Each chunk with its offset in the buffer.
    pub chunks: Vec<(ChunkId, usize)>,
    pub buffer_used: usize,
    /// Spans of chunks, each with its position in the sink.
    pub copies: Vec<(ChunkId, Range<usize>, u64)>,
    pub copied: usize,
    pub zeros: Vec<Range<u64>>,
}

/// Bytes that lie together both in a pack and in the buffer.
pub struct Read {
    pub pack: usize,
    pub offset: u64,
    pub span: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub buffer: usize,
    pub one_pack: bool,
}

pub fn cut(extents: impl Iterator<Item = Extent>, chunks: &[Chunk], Shape { buffer, one_pack }: Shape) -> Vec<Plan> {
    let (mut plans, mut plan, mut position) = (Vec::new(), Plan::default(), 0);
    for Extent { content, len } in extents {
        match content {
            Content::Zeros => plan.zeros.push(position..position + len),
            Content::Slice { chunk, offset } => {
                let (size, pack) = (chunks[chunk as usize].size(), chunks[chunk as usize].pack);
                let is_new = |plan: &Plan| plan.chunks.iter().all(|(id, _)| *id != chunk);
                let leaves_pack =
                    one_pack && plan.chunks.first().is_some_and(|(id, _)| chunks[*id as usize].pack != pack);
                // Repeats and compressed chunks take little room, but are work to share out.
                if leaves_pack || plan.copied >= 2 * buffer || (is_new(&plan) && plan.buffer_used + size > buffer) {
                    plans.push(std::mem::take(&mut plan));
                }
                if is_new(&plan) {
                    plan.chunks.push((chunk, plan.buffer_used));
                    plan.buffer_used += size;
                }
                plan.copies.push((chunk, offset as usize..offset as usize + len as usize, position));
                plan.copied += len as usize;
            }
        }
        position += len;
    }
    plans.push(plan);
    plans
}

impl Plan {
    /// The chunks of which it needs only the end, first, or only the start, last. Each with its span in the buffer.
    pub fn edges(&self, chunks: &[Chunk]) -> Vec<(ChunkId, Range<usize>)> {
        let first = self.copies.first().filter(|(_, span, _)| span.start > 0);
        let last = self.copies.last().filter(|(id, span, _)| span.end < chunks[*id as usize].len as usize);
        let is_edge = |id: ChunkId| first.into_iter().chain(last).any(|(edge, ..)| *edge == id);
        let span = |&(id, at): &(ChunkId, usize)| (id, at..at + chunks[id as usize].size());
        self.chunks.iter().filter(|(id, _)| is_edge(*id)).map(span).collect()
    }

    /// Where no chunk is compressed: the copies as spans of the buffer, joined where they can be.
    pub fn runs(&self) -> Vec<(Range<usize>, u64)> {
        let mut runs = Vec::<(Range<usize>, u64)>::new();
        for (id, span, position) in &self.copies {
            let at = self.chunks.iter().find(|(other, _)| other == id).map_or(0, |(_, at)| *at);
            match runs.last_mut() {
                Some((last, start)) if last.end == at + span.start && *start + last.len() as u64 == *position => {
                    last.end += span.len()
                }
                _ => runs.push((at + span.start..at + span.end, *position)),
            }
        }
        runs
    }

    /// For the wanted chunks, in the order of the buffer.
    pub fn reads(&self, chunks: &[Chunk], wanted: impl Fn(ChunkId) -> bool) -> Vec<Read> {
        let mut reads = Vec::<Read>::new();
        for &(id, at) in self.chunks.iter().filter(|(id, _)| wanted(*id)) {
            let chunk = &chunks[id as usize];
            let (pack, offset) = (chunk.pack as usize, u64::from(chunk.offset));
            match reads.last_mut() {
                Some(last)
                    if last.pack == pack && last.span.end == at && last.offset + last.span.len() as u64 == offset =>
                {
                    last.span.end += chunk.size()
                }
                _ => reads.push(Read { pack, offset, span: at..at + chunk.size() }),
            }
        }
        reads
    }
}
