//! What a pass leaves behind: for each page of its source, the place in a chunk.

use std::ops::Range;

use crate::store::format::stream::{ChunkId, Content, Extent, Stream};

/// Consecutive pages of the source that are consecutive in one chunk.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub position: u64,
    pub len: u32,
    pub chunk: ChunkId,
    pub offset: u32,
}

/// Where a pass put the source's bytes. What it does not list was zero, or was not scanned.
#[derive(Default)]
pub struct Layout(Vec<Run>);

impl Layout {
    pub(super) fn new(mut runs: Vec<Run>) -> Self {
        runs.sort_unstable_by_key(|run| run.position);
        Self(runs)
    }

    /// Appends a scanned range of the source to a stream. Returns how much of it is not zeros.
    pub fn append(&self, range: Range<u64>, stream: &mut Stream) -> u64 {
        let first = self.0.partition_point(|run| run.position + u64::from(run.len) <= range.start);
        let (mut position, mut stored) = (range.start, 0);
        for run in self.0[first..].iter().take_while(|run| run.position < range.end) {
            let start = run.position.max(position);
            stream.push(Extent { content: Content::Zeros, len: start - position });
            position = range.end.min(run.position + u64::from(run.len));
            let content = Content::Slice { chunk: run.chunk, offset: run.offset + (start - run.position) as u32 };
            stream.push(Extent { content, len: position - start });
            stored += position - start;
        }
        stream.push(Extent { content: Content::Zeros, len: range.end - position });
        stored
    }
}
