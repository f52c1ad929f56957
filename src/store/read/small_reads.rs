//! Reading a little of a stream on the calling thread, without a loader.

use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;

use super::remote_packs::Part;
use super::snapshot::{PackLocation, Snapshot, unreadable};
use crate::context::watchdog::Wait;
use crate::disk::Pool;
use crate::error::Damage;
use crate::store::format::chunk::{Check, Chunk};
use crate::store::format::chunker::MAX_CHUNK;
use crate::store::format::stream::{Content, Extent};
use crate::sys::PAGE;

impl Snapshot {
    /// A small part of a stream, verified, on this thread. It is cut short at the stream's end.
    pub fn read(&self, name: &str, range: Range<u64>) -> Result<Vec<u8>> {
        // Aligned, since a loader may have switched the files to O_DIRECT.
        let (stream, mut buffer) = (self.stream(name)?, Pool::new(1, MAX_CHUNK)?.take());
        let (mut extents, mut bytes) = (stream.extents_in(range).peekable(), Vec::new());
        while extents.peek().is_some() {
            // As many as fit, since each read from a bucket costs a round trip.
            let mut room = MAX_CHUNK;
            let mut fits = |extent: &Extent| {
                let rest = room.checked_sub(self.chunk_of(extent).map_or(PAGE, Chunk::size));
                rest.map(|rest| room = rest).is_some()
            };
            let batch: Vec<_> = std::iter::from_fn(|| extents.next_if(&mut fits)).collect();
            let mut attempt = |afresh| {
                self.read_spans(batch.iter().filter_map(|extent| self.chunk_of(extent)), &mut buffer, afresh)?;
                anyhow::Ok(self.contents(&batch, &buffer))
            };
            bytes.extend(attempt(false)?.or_else(|_| anyhow::Ok(attempt(true)??))?);
        }
        Ok(bytes)
    }

    fn chunk_of(&self, extent: &Extent) -> Option<&Chunk> {
        if let Content::Slice { chunk, .. } = extent.content { Some(&self.index.chunks[chunk as usize]) } else { None }
    }

    /// `spans` has the chunk of each extent, end to end.
    fn contents(&self, extents: &[Extent], mut spans: &[u8]) -> Result<Vec<u8>, Damage> {
        let mut bytes = Vec::new();
        for &Extent { content, len } in extents {
            let Content::Slice { chunk, offset } = content else {
                bytes.resize(bytes.len() + len as usize, 0);
                continue;
            };
            let chunk = &self.index.chunks[chunk as usize];
            let span;
            (span, spans) = spans.split_at(chunk.size());
            let take = |content: &[u8]| bytes.extend(&content[offset as usize..][..len as usize]);
            chunk.open(span, &self.pack_path(chunk.pack), Check::Full, take)?;
        }
        Ok(bytes)
    }

    /// The same for a part that must be there.
    pub fn read_into(&self, name: &str, position: u64, bytes: &mut [u8]) -> Result<()> {
        Ok(self.read(name, position..position + bytes.len() as u64)?.as_slice().read_exact(bytes)?)
    }

    /// Checks chunks that lie side by side in one pack, with one read.
    pub(in crate::store) fn check_run(&self, run: &[Chunk], buffer: &mut [u8]) -> Result<()> {
        let Some(first) = run.first() else { return Ok(()) };
        let (path, mut spans) = (self.pack_path(first.pack), &mut buffer[..run.iter().map(Chunk::size).sum()]);
        if let Some(file) = self.pack_files().get(first.pack as usize) {
            let _wait = Wait::for_storage(&self.context, &path);
            let unreadable = |error| Damage::new(&path, first.offset.into(), format!("it cannot be read: {error}"));
            file.read_exact_at(spans, first.offset.into()).map_err(unreadable)?;
        } else {
            self.read_spans(run.iter(), spans, true)?;
        }
        for chunk in run {
            chunk.open(spans.split_off_mut(..chunk.size()).unwrap_or_default(), &path, Check::Quick, |_| ())?;
        }
        Ok(())
    }

    fn read_spans<'a>(
        &self,
        chunks: impl Iterator<Item = &'a Chunk>,
        mut buffer: &mut [u8],
        afresh: bool,
    ) -> Result<()> {
        match &self.location {
            PackLocation::Remote(source) => {
                let chunks = chunks.map(|chunk| (self.index.packs[chunk.pack as usize], *chunk));
                source.read(&mut Part::for_chunks(chunks, buffer), afresh)
            }
            PackLocation::Directory { pack_files, .. } => {
                for chunk in chunks {
                    let (path, span) = (self.pack_path(chunk.pack), buffer.split_off_mut(..chunk.size()));
                    let (_wait, file) = (Wait::for_storage(&self.context, &path), &pack_files[chunk.pack as usize]);
                    file.read_exact_at(span.unwrap_or_default(), chunk.offset.into())
                        .map_err(|error| unreadable(&path, error))?;
                }
                Ok(())
            }
        }
    }
}
