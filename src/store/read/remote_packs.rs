//! Packs that are not files here: reading them, and pacing those reads.

use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

use crate::store::format::chunk::Chunk;
use crate::store::format::index::Pack;
use crate::sys::MIB;

pub struct Part<'a> {
    pub pack: Pack,
    pub offset: u64,
    pub bytes: &'a mut [u8],
}

impl<'a> Part<'a> {
    /// For chunks that are to lie end to end in a buffer. Those that do so in their pack too share a part.
    pub fn for_chunks(chunks: impl Iterator<Item = (Pack, Chunk)>, mut buffer: &'a mut [u8]) -> Vec<Self> {
        let chunks: Vec<_> = chunks.collect();
        let runs = chunks.chunk_by(|(pack, a), (next, b)| pack == next && a.span().end == b.span().start);
        let part = |run: &[(Pack, Chunk)]| {
            let bytes = buffer.split_off_mut(..run.iter().map(|(_, chunk)| chunk.size()).sum())?;
            Some(Self { pack: run[0].0, offset: run[0].1.offset.into(), bytes })
        };
        runs.filter_map(part).collect()
    }
}

pub trait RemotePacks: Send + Sync {
    /// Fills all the parts, with bytes that are not verified yet. `afresh` goes past any cache.
    fn read(&self, parts: &mut [Part], afresh: bool) -> Result<()>;
}

const MIN_WINDOW: f64 = 8.0 * MIB as f64;
/// How long what is in flight should take to arrive, unless one request alone takes half of that.
const HORIZON: Duration = Duration::from_millis(150);
const AFTER_AWAITED: Duration = Duration::from_millis(500);

/// Keeps enough in flight to fill the link and little more, since a page that somebody waits for
/// can overtake only what has not been asked for yet.
pub(in crate::store) struct Window {
    state: Mutex<State>,
    arrived: Condvar,
}

struct State {
    size: f64,
    in_flight: usize,
    quickest: Duration,
    last_awaited: Option<Instant>,
}

impl Window {
    pub fn new() -> Self {
        Self {
            state: Mutex::new(State {
                size: 2.0 * MIN_WINDOW,
                in_flight: 0,
                quickest: Duration::MAX,
                last_awaited: None,
            }),
            arrived: Condvar::new(),
        }
    }

    pub fn await_room(&self) {
        self.arrived.wait_while(&mut self.state.lock(), |state| state.in_flight as f64 >= state.size);
    }

    /// A workload that has just waited for pages is likely to wait for more, so the link is kept clear.
    pub fn admits_background(&self) -> bool {
        let state = self.state.lock();
        (state.in_flight as f64) < state.size / 8.0
            || state.last_awaited.is_none_or(|time| time.elapsed() > AFTER_AWAITED)
    }

    pub fn enter(&self, bytes: usize, is_awaited: bool) {
        let mut state = self.state.lock();
        state.in_flight += bytes;
        state.last_awaited = if is_awaited { Some(Instant::now()) } else { state.last_awaited };
    }

    /// Grows by what arrives in time, and shrinks by half of what is late. `fetched` is the part that was requested.
    pub fn leave(&self, bytes: usize, fetched: usize, began: Instant) {
        let (mut state, time) = (self.state.lock(), began.elapsed());
        state.quickest = state.quickest.min(if fetched >= MIB { time } else { Duration::MAX });
        let is_in_time = time <= HORIZON.max(state.quickest.saturating_mul(2));
        let change = if is_in_time { bytes as f64 } else { -0.5 * bytes as f64 };
        state.size = (state.size + change)
            .min(2.0 * state.in_flight as f64)
            .max(state.size.min(state.size + change))
            .max(MIN_WINDOW);
        state.in_flight -= bytes;
        self.arrived.notify_all();
    }
}
