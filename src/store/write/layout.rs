//! What a pass leaves behind: for each page of its source, the place in a chunk.

use std::ops::Range;

use crate::store::format::page_tags::Origin;
use crate::store::format::stream::{ChunkId, Content, Extent, Stream};
use crate::sys::{PAGE, ranges};

/// Consecutive pages of the source that are consecutive in one chunk.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub position: u64,
    pub len: u32,
    pub chunk: ChunkId,
    pub offset: u32,
}

/// Where a pass put the source's bytes. What it does not list was zero, or was not scanned.
#[derive(Clone, Default)]
pub struct Layout(pub(super) Vec<Run>);

/// A page of a chunk.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub chunk: ChunkId,
    pub offset: u32,
}

impl Run {
    /// Appends a page, to the last run if it continues that.
    pub fn push_page(runs: &mut Vec<Self>, position: u64, Place { chunk, offset }: Place) {
        match runs.last_mut() {
            Some(last)
                if (last.position + u64::from(last.len), last.chunk, last.offset + last.len)
                    == (position, chunk, offset) =>
            {
                last.len += PAGE as u32
            }
            _ => runs.push(Self { position, len: PAGE as u32, chunk, offset }),
        }
    }
}

impl Layout {
    pub(super) fn new(mut runs: Vec<Run>) -> Self {
        runs.sort_unstable_by_key(|run| run.position);
        Self(runs)
    }

    /// The layout of each file that a stream was read from, in the order of their numbers.
    pub(super) fn of_origins(stream: &Stream, origins: &[Origin]) -> Vec<Self> {
        let (mut files, mut start) = (std::collections::BTreeMap::<_, Vec<Run>>::new(), 0);
        for (file, range) in origins {
            let (runs, mut position) = (files.entry(file).or_default(), range.start);
            for Extent { content, len } in stream.extents_in(start..start + ranges::len(range)) {
                if let Content::Slice { chunk, offset } = content {
                    runs.push(Run { position, len: len as u32, chunk, offset });
                }
                position += len;
            }
            start += ranges::len(range);
        }
        files.into_values().map(Self::new).collect()
    }

    /// Each page that it lists in a range of whole pages, with its position.
    pub(super) fn pages_in(&self, Range { start, end }: Range<u64>) -> impl Iterator<Item = (u64, Place)> {
        let first = self.0.partition_point(|run| run.position + u64::from(run.len) <= start);
        self.0[first..].iter().take_while(move |run| run.position < end).flat_map(move |run| {
            let place = |position| Place { chunk: run.chunk, offset: run.offset + (position - run.position) as u32 };
            let positions = run.position.max(start)..end.min(run.position + u64::from(run.len));
            positions.step_by(PAGE).map(move |position| (position, place(position)))
        })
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
