//! The chunks that lie across two loads. Over a network they are worth fetching only once.

use std::collections::VecDeque;

use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::Mutex;

use crate::store::format::chunker::MAX_CHUNK;
use crate::store::format::stream::ChunkId;

/// How many may wait for their second load, which for some never comes.
const KEPT: usize = 16;
pub const MAX_BYTES: usize = KEPT * MAX_CHUNK;

/// Stored bytes, not verified yet.
type Bytes = Vec<u8>;

#[derive(Default)]
pub struct Edges(Mutex<VecDeque<(ChunkId, Receiver<Bytes>)>>);

pub enum Share {
    /// The first to ask fetches the chunk. Dropping this tells the other that it has failed.
    Give(Sender<Bytes>),
    /// Whoever waits here must have given its own first, or two could wait for each other.
    Take(Receiver<Bytes>),
}

impl Edges {
    pub fn share(&self, chunk: ChunkId) -> Share {
        let mut offers = self.0.lock();
        if let Some((_, offer)) = offers.iter().position(|(id, _)| *id == chunk).and_then(|at| offers.remove(at)) {
            return Share::Take(offer);
        }
        if offers.len() == KEPT {
            offers.pop_front();
        }
        let (give, offer) = bounded(1);
        offers.push_back((chunk, offer));
        Share::Give(give)
    }
}
