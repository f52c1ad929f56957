//! Recognising single pages that are stored already, by their position and their tag.
//!
//! That costs less than BLAKE3, which shortens the pause, and lets a child store a page instead of its chunk.

use std::collections::HashMap;

use parking_lot::RwLock;

use super::layout::{Layout, Place};
use crate::store::format::page_tags::{NO_TAG, Tag, Tagger};
use crate::store::format::stream::ChunkId;
use crate::sys::PAGE;

/// Each is a read of its own in a restore, so a window that would have more is stored afresh.
const MAX_PIECES: usize = 16;

pub(super) struct KnownPages {
    pub tagger: Tagger,
    pub state: RwLock<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// Those of the parent's files, and then one for each pass. Files need no names, since the tags decide.
    pub layouts: Vec<Layout>,
    tags: HashMap<ChunkId, Vec<Tag>>,
}

impl State {
    pub fn tag_at(&self, Place { chunk, offset }: Place) -> Tag {
        self.tags.get(&chunk).and_then(|tags| tags.get(offset as usize / PAGE)).copied().unwrap_or(NO_TAG)
    }

    pub fn set_tag(&mut self, Place { chunk, offset }: Place, tag: Tag) {
        let (tags, page) = (self.tags.entry(chunk).or_default(), offset as usize / PAGE);
        tags.resize(tags.len().max(page + 1), NO_TAG);
        tags[page] = tag;
    }

    /// Gives the parent's chunks their numbers in the child, and forgets those that it has not inherited.
    pub fn renumber(&mut self, new_id: impl Fn(ChunkId) -> Option<ChunkId>) {
        self.tags = self.tags.drain().filter_map(|(chunk, tags)| Some((new_id(chunk)?, tags))).collect();
        for layout in &mut self.layouts {
            layout.0.retain_mut(|run| new_id(run.chunk).map(|id| run.chunk = id).is_some());
        }
    }

    pub fn set_tags(&mut self, chunk: ChunkId, tags: Vec<Tag>) {
        self.tags.insert(chunk, tags);
    }
}

impl KnownPages {
    pub fn new(seed: [u8; 32]) -> Self {
        Self { tagger: Tagger::new(seed), state: RwLock::default() }
    }

    /// For the pages of a window, where each is stored. None for one that is to be stored now, or has no tag.
    pub fn find(&self, start: u64, tags: &[Tag]) -> Vec<Option<Place>> {
        let (state, mut places) = (self.state.read(), vec![None; tags.len()]);
        let wanted = tags.iter().filter(|tag| **tag != NO_TAG).count();
        let mut missing = wanted;
        for layout in state.layouts.iter().rev() {
            if missing == 0 {
                break;
            }
            for (position, place) in layout.pages_in(start..start + (tags.len() * PAGE) as u64) {
                let page = (position - start) as usize / PAGE;
                if places[page].is_none() && tags[page] != NO_TAG && tags[page] == state.tag_at(place) {
                    (places[page], missing) = (Some(place), missing - 1);
                }
            }
        }
        if 2 * missing > wanted || pieces(&places, tags) > MAX_PIECES {
            places.fill(None);
        }
        places
    }
}

/// The chunks that a window would consist of: those that it uses, and one for each run of new pages.
fn pieces(places: &[Option<Place>], tags: &[Tag]) -> usize {
    let pages = places.iter().zip(tags).filter(|(_, tag)| **tag != NO_TAG);
    let mut chunks: Vec<_> = pages.map(|(place, _)| place.map(|place| place.chunk)).collect();
    chunks.dedup();
    chunks.sort_unstable();
    chunks.dedup_by(|a, b| a.is_some() && a == b);
    chunks.len()
}
