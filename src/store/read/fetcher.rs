//! Filling a job's buffer from remote packs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::edges::{Edges, Share};
use super::plan::{Plan, Read};
use super::remote_packs::{Part, RemotePacks, Window};
use crate::store::format::index::Index;
use crate::store::format::stream::ChunkId;

/// After this, a shared chunk is fetched again: the other job may be in its retries.
const NEIGHBOUR_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Fetcher {
    source: Arc<dyn RemotePacks>,
    pub window: Window,
    edges: Edges,
}

impl Fetcher {
    pub fn new(source: Arc<dyn RemotePacks>) -> Self {
        Self { source, window: Window::new(), edges: Edges::default() }
    }

    /// The plan must have entered the window, and leaves it here.
    pub fn fetch(&self, index: &Index, plan: &Plan, buffer: &mut [u8]) -> Result<()> {
        let (mut to_give, mut to_take) = (Vec::new(), Vec::new());
        for (id, span) in plan.edges(&index.chunks) {
            match self.edges.share(id) {
                Share::Give(give) => to_give.push((span, give)),
                Share::Take(offer) => to_take.push((id, span, offer)),
            }
        }
        let is_own = |id| to_take.iter().all(|(taken, ..)| *taken != id);
        let own_bytes = plan.buffer_used - to_take.iter().map(|(_, span, _)| span.len()).sum::<usize>();
        let began = Instant::now();
        let outcome = self.read(index, plan, buffer, is_own, false);
        self.window.leave(plan.buffer_used, own_bytes, began);
        outcome?;
        for (span, give) in to_give {
            let _ = give.send(buffer[span].into());
        }
        for (id, span, offer) in to_take {
            match offer.recv_timeout(NEIGHBOUR_TIMEOUT) {
                Ok(bytes) => buffer[span].copy_from_slice(&bytes),
                Err(_) => self.read(index, plan, buffer, |other| other == id, false)?,
            }
        }
        Ok(())
    }

    /// Past any cache.
    pub fn fetch_afresh(&self, index: &Index, plan: &Plan, buffer: &mut [u8]) -> Result<()> {
        self.read(index, plan, buffer, |_| true, true)
    }

    fn read(
        &self,
        index: &Index,
        plan: &Plan,
        mut buffer: &mut [u8],
        wanted: impl Fn(ChunkId) -> bool,
        afresh: bool,
    ) -> Result<()> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for Read { pack, offset, span } in plan.reads(&index.chunks, wanted) {
            let bytes;
            (bytes, buffer) = buffer[span.start - end..].split_at_mut(span.len());
            parts.push(Part { pack: index.packs[pack], offset, bytes });
            end = span.end;
        }
        self.source.read(&mut parts, afresh)
    }
}
