//! Reading a batch, and sorting its pages into zeros, known ones and new ones.

use std::ops::Range;

use super::known_pages::KnownPages;
use super::layout::Run;
use crate::context::Context;
use crate::context::meter::Counter;
use crate::store::Source;
use crate::store::format::chunker::fingerprint;
use crate::store::format::page_tags::{NO_TAG, Tag};
use crate::sys::{KIB, PAGE, ranges};

/// Small enough to be still in the core's own cache when its pages are looked at.
const WINDOW: u64 = 256 * KIB as u64;

/// One that is to be stored.
pub(super) struct Page {
    pub position: u64,
    pub fingerprint: u64,
    pub tag: Tag,
    pub follows_reused: bool,
}

#[derive(Default)]
pub(super) struct Pages {
    pub new: Vec<Page>,
    pub reused: Vec<Run>,
    /// Whether a reused page comes after the last new one.
    pub ends_reused: bool,
}

impl Pages {
    /// Packs the new ones at the start of `buffer`.
    pub fn read(
        context: &Context,
        known: Option<&KnownPages>,
        source: &dyn Source,
        ranges: &[Range<u64>],
        buffer: &mut [u8],
    ) -> std::io::Result<Self> {
        let (mut pages, mut zeros) = (Self::default(), 0);
        for window in ranges.iter().flat_map(|range| ranges::split(range, WINDOW)) {
            let (start, len) = (pages.new.len() * PAGE, ranges::len(&window) as usize);
            let bytes = &mut buffer[start..start + len.next_multiple_of(PAGE)];
            source.fill(&mut bytes[..len], window.start)?;
            bytes[len..].fill(0);
            let digest = |page| match fingerprint(<[u8; PAGE]>::as_slice(page)) {
                0 => (0, NO_TAG),
                fingerprint => (fingerprint, known.map_or(NO_TAG, |known| known.tagger.tag(page))),
            };
            let (fingerprints, tags): (Vec<_>, Vec<_>) = bytes.as_chunks().0.iter().map(digest).unzip();
            let places = known.map(|known| known.find(window.start, &tags)).unwrap_or_default();
            for (number, (fingerprint, tag)) in fingerprints.into_iter().zip(tags).enumerate() {
                let (offset, position) = (number * PAGE, window.start + (number * PAGE) as u64);
                if fingerprint == 0 {
                    zeros += PAGE.min(len - offset) as u64;
                } else if let Some(&Some(place)) = places.get(number) {
                    Run::push_page(&mut pages.reused, position, place);
                    pages.ends_reused = true;
                } else {
                    if start + offset != pages.new.len() * PAGE {
                        buffer.copy_within(start + offset..start + offset + PAGE, pages.new.len() * PAGE);
                    }
                    let follows_reused = std::mem::take(&mut pages.ends_reused);
                    pages.new.push(Page { position, fingerprint, tag, follows_reused });
                }
            }
        }
        context.meter().add(Counter::Zero, zeros);
        context.meter().add(Counter::Reused, pages.reused.iter().map(|run| u64::from(run.len)).sum());
        Ok(pages)
    }
}
