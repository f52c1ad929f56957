//! Storing the known pages of a stream of memory with it, and taking them over from a parent.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::known_pages::KnownPages;
use super::layout::{Layout, Run};
use super::scan::BUFFER;
use super::writer::Writer;
use crate::error::Damage;
use crate::store::format::page_tags::{self, FIXED_LEN, NO_TAG, Origin, REGION};
use crate::store::format::stream::{ChunkId, Content, Extent, Stream};
use crate::store::{INDEX_FILE, Snapshot};
use crate::sys::{PAGE, ranges};

/// How many pages of tags are read at once.
const READ_STEP: usize = 256;

/// Each region that has data, with its file's layout. The stream has a page of tags for each, in this order.
fn regions(layouts: &[Layout]) -> impl Iterator<Item = (&Layout, Range<u64>)> {
    layouts.iter().flat_map(|layout| {
        let data = ranges::cover(layout.0.iter().map(|run| run.position..run.position + u64::from(run.len)), REGION);
        data.into_iter().flat_map(|range| ranges::split(&range, REGION)).map(move |region| (layout, region))
    })
}

impl Writer {
    /// Each page of it is a chunk, so that a child stores only those of the regions that have changed.
    pub(super) fn add_tags(&self, known: &KnownPages, name: &str, origins: &[Origin]) -> Result<()> {
        let (layouts, state) = (Layout::of_origins(&self.streams.lock()[name], origins), known.state.read());
        let header = page_tags::encode_header(&known.tagger.seed, origins);
        let tags_of = |(layout, region): (&Layout, Range<u64>)| {
            let mut tags = [NO_TAG; REGION as usize / PAGE];
            for (position, place) in layout.pages_in(region.clone()) {
                tags[(position - region.start) as usize / PAGE] = state.tag_at(place);
            }
            tags.as_flattened().to_vec()
        };
        let mut pages = header.chunks(PAGE).map(Vec::from).chain(regions(&layouts).map(tags_of)).peekable();
        let mut stream = Stream::default();
        while pages.peek().is_some() {
            let (mut buffer, mut spans) = (self.scanner.pool.take(), Vec::new());
            for (start, page) in (0..BUFFER).step_by(PAGE).zip(&mut pages) {
                buffer[start..start + PAGE].copy_from_slice(&page);
                spans.push(start..start + PAGE);
            }
            for chunk in self.store(buffer, &spans, 0)? {
                stream.push(Extent { content: Content::Slice { chunk, offset: 0 }, len: PAGE as u64 });
            }
        }
        self.add_stream(&page_tags::stream_for(name), stream)
    }
}

/// With the parent's own numbers for its chunks. None if it has no tags.
pub(super) fn read(parent: &Snapshot) -> Result<Option<KnownPages>> {
    let streams = parent.streams();
    let with_tags = |(name, stream): (&String, _)| Some((streams.get_key_value(&page_tags::stream_for(name))?, stream));
    let Some(((name, tags), stream)) = streams.iter().find_map(with_tags) else { return Ok(None) };
    let malformed = || Damage::new(&parent.path.join(INDEX_FILE), 0, format!("{name} does not fit its stream"));
    let (seed, header_len) = page_tags::decode_start(&parent.read(name, 0..FIXED_LEN as u64)?).ok_or_else(malformed)?;
    // Zeros and repeats take no room in a snapshot, so they must not size what is read into memory.
    anyhow::ensure!(header_len <= tags.len().min(parent.sizes().stored_bytes), malformed());
    let entries = parent.read(name, FIXED_LEN as u64..header_len)?;
    let origins = page_tags::decode_origins(&entries, Stream::len(stream)).ok_or_else(malformed)?;
    let (layouts, mut known) = (Layout::of_origins(stream, &origins), KnownPages::new(seed));
    let is_whole_pages = |run: &Run| (run.position | u64::from(run.len | run.offset)).is_multiple_of(PAGE as u64);
    anyhow::ensure!(layouts.iter().all(|layout| layout.0.iter().all(is_whole_pages)), malformed());

    let (state, mut start) = (known.state.get_mut(), header_len.next_multiple_of(PAGE as u64));
    for regions in regions(&layouts).collect::<Vec<_>>().chunks(READ_STEP) {
        let bytes = parent.read(name, start..start + (regions.len() * PAGE) as u64)?;
        anyhow::ensure!(bytes.len() == regions.len() * PAGE, malformed());
        for ((layout, region), tags) in regions.iter().zip(bytes.chunks(PAGE)) {
            for (position, place) in layout.pages_in(region.clone()) {
                state.set_tag(place, tags.as_chunks().0[(position - region.start) as usize / PAGE]);
            }
        }
        start += bytes.len() as u64;
    }
    state.layouts = layouts;
    forget_thin_chunks(&mut state.layouts, parent);
    Ok(Some(known))
}

/// The pages of a chunk that is less than half used are stored afresh, since a restore reads all of it for them.
fn forget_thin_chunks(layouts: &mut [Layout], parent: &Snapshot) {
    let mut used = HashMap::<ChunkId, u64>::new();
    for run in layouts.iter().flat_map(|layout| &layout.0) {
        *used.entry(run.chunk).or_default() += u64::from(run.len);
    }
    let is_thick = |run: &Run| 2 * used[&run.chunk] >= parent.index.chunks[run.chunk as usize].len.into();
    layouts.iter_mut().for_each(|layout| layout.0.retain(is_thick));
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn check_tags(parent: &Snapshot) -> Result<()> {
    read(parent).map(drop)
}
