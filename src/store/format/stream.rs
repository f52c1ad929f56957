//! A stream: a run of bytes described as slices of chunks and runs of zeros.

use std::ops::Range;

/// A chunk's position in the index.
pub type ChunkId = u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    Zeros,
    Slice { chunk: ChunkId, offset: u32 },
}

impl Content {
    fn skip(self, bytes: u64) -> Self {
        match self {
            Self::Zeros => Self::Zeros,
            Self::Slice { chunk, offset } => Self::Slice { chunk, offset: offset + bytes as u32 },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub content: Content,
    pub len: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stream {
    /// Each content with the stream offset at which it ends.
    parts: Vec<(Content, u64)>,
}

impl Stream {
    pub fn len(&self) -> u64 {
        self.parts.last().map_or(0, |(_, end)| *end)
    }

    fn start_of(&self, part: usize) -> u64 {
        part.checked_sub(1).map_or(0, |before| self.parts[before].1)
    }

    pub fn push(&mut self, Extent { content, len }: Extent) {
        let last_len = self.len() - self.start_of(self.parts.len().saturating_sub(1));
        let end = self.len() + len;
        match self.parts.last_mut() {
            _ if len == 0 => {}
            Some(last) if last.0.skip(last_len) == content => last.1 = end,
            _ => self.parts.push((content, end)),
        }
    }

    pub(in crate::store) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.extents_in(0..self.len())
    }

    /// The extents that make up a range of the stream, trimmed to it.
    pub(in crate::store) fn extents_in(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        let first = self.parts.partition_point(|(_, end)| *end <= range.start);
        (first..self.parts.len()).map_while(move |part| {
            let (start, (content, end)) = (self.start_of(part), self.parts[part]);
            let from = start.max(range.start);
            (from < range.end).then(|| Extent { content: content.skip(from - start), len: end.min(range.end) - from })
        })
    }

    pub fn zero_bytes(&self) -> u64 {
        self.extents().filter(|extent| extent.content == Content::Zeros).map(|extent| extent.len).sum()
    }

    pub(in crate::store) fn chunks_mut(&mut self) -> impl Iterator<Item = &mut ChunkId> {
        self.parts.iter_mut().filter_map(|(content, _)| match content {
            Content::Slice { chunk, .. } => Some(chunk),
            Content::Zeros => None,
        })
    }
}
