//! One pass over a source: read, drop zero pages and known ones, and cut into chunks, on many cores.
//!
//! Workers take batches in order. Each hands the pages after its last cut to the next, so the
//! chunks are those that a single thread would cut. Only that hand-over is serial.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Context as _, Result};
use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::known_pages::KnownPages;
use super::layout::{Layout, Place, Run};
use super::pages::{Page, Pages};
use super::throttle::Throttle;
use crate::context::Context;
use crate::context::meter::Counter;
use crate::disk::{Buffer, Pool};
use crate::host::Lease;
use crate::store::Source;
use crate::store::format::chunker::{MAX_CHUNK, ends_chunk};
use crate::store::format::stream::ChunkId;
use crate::sys::ranges;
use crate::sys::threads::in_parallel;
use crate::sys::{MIB, PAGE};

pub const BUFFER: usize = 4 * MIB;
/// A batch is read in after this much room, which takes the pages that are handed over.
const HEADROOM: usize = MAX_CHUNK;
const BATCH: u64 = (BUFFER - HEADROOM) as u64;

/// The start of a chunk whose end lies in a later batch.
#[derive(Default)]
struct Carry {
    bytes: Vec<u8>,
    pages: Vec<Page>,
}

struct Batch {
    ranges: Vec<Range<u64>>,
    from_previous: Option<Receiver<Carry>>,
    /// None for the last batch, which ends its last chunk itself.
    to_next: Option<Sender<Carry>>,
}

struct Batches {
    /// Reversed, so that the next range is at the end.
    remaining: Vec<Range<u64>>,
    from_previous: Option<Receiver<Carry>>,
}

impl Batches {
    fn next(&mut self) -> Option<Batch> {
        let (mut ranges, mut room) = (Vec::new(), BATCH);
        while room > 0
            && let Some(range) = self.remaining.pop()
        {
            let end = range.end.min(range.start + room);
            room -= (end - range.start).next_multiple_of(PAGE as u64);
            ranges.push(range.start..end);
            self.remaining.extend((end < range.end).then_some(end..range.end));
        }
        let (sender, receiver) = bounded(1);
        let from_previous = self.from_previous.replace(receiver);
        let to_next = (!self.remaining.is_empty()).then_some(sender);
        (!ranges.is_empty()).then_some(Batch { ranges, from_previous, to_next })
    }
}

pub struct Scanner {
    context: Context,
    pub pool: Pool,
    pub throttle: Throttle,
}

impl Scanner {
    /// `memory_limit` is what the buffers must fit in. They take at least 64 MiB.
    pub fn new(context: &Context, threads: usize, memory_limit: Option<u64>, lease: Lease) -> Result<Self> {
        // One buffer for each worker, and 80 MiB for the disk's queue.
        let buffers = (threads + 20).min(memory_limit.map_or(usize::MAX, |limit| 16.max(limit as usize / BUFFER)));
        Ok(Self { context: context.clone(), pool: Pool::new(buffers, BUFFER)?, throttle: Throttle::new(lease) })
    }

    /// `store` takes a buffer, the chunks in it and the worker's number.
    pub(super) fn scan(
        &self,
        store: impl Fn(Buffer, &[Range<usize>], usize) -> Result<Vec<ChunkId>> + Sync,
        known: Option<&KnownPages>,
        source: &dyn Source,
        ranges: &[Range<u64>],
        threads: usize,
        stop: &CancellationToken,
    ) -> Result<Layout> {
        let context = &self.context;
        let remaining = ranges.iter().rev().filter(|range| !range.is_empty()).cloned().collect();
        let batches = Mutex::new(Batches { remaining, from_previous: None });
        let threads = threads.min(ranges::total(ranges).div_ceil(BATCH) as usize);
        let _span = context.timeline_span("hashing", "read and hash");
        let work = |worker| {
            let mut runs = Vec::new();
            while !stop.is_cancelled() {
                self.throttle.await_turn(context, &self.pool, stop);
                // Buffer first: a worker that holds a batch must never wait for one.
                let mut buffer = context.meter().time(Counter::WaitingMicroseconds, || self.pool.take());
                let Some(batch) = batches.lock().next() else { break };
                let (began, scanned) = (Instant::now(), ranges::total(&batch.ranges));
                let Some(cut) = read_and_cut(context, known, source, batch, &mut buffer)
                    .context("cannot read what is to be stored")?
                else {
                    break;
                };
                cut.record(&store(buffer, &cut.spans, worker)?, known, &mut runs);
                context.meter().add(Counter::Scanned, scanned);
                context.meter().add(Counter::WorkingMicroseconds, began.elapsed().as_micros() as u64);
                context.note_progress();
            }
            Ok(runs)
        };
        Ok(Layout::new(in_parallel(threads, work).into_iter().collect::<Result<Vec<_>>>()?.concat()))
    }
}

/// The whole chunks in a buffer.
struct Cut {
    spans: Vec<Range<usize>>,
    /// Their pages.
    pages: Vec<Page>,
    /// The batch's other pages.
    reused: Vec<Run>,
}

impl Cut {
    fn record(&self, ids: &[ChunkId], known: Option<&KnownPages>, runs: &mut Vec<Run>) {
        let mut rest = self.pages.as_slice();
        for (span, &chunk) in self.spans.iter().zip(ids) {
            let pages;
            (pages, rest) = rest.split_at(span.len() / PAGE);
            for (page, offset) in pages.iter().zip((0..).step_by(PAGE)) {
                Run::push_page(runs, page.position, Place { chunk, offset });
            }
            known.inspect(|known| known.state.write().set_tags(chunk, pages.iter().map(|page| page.tag).collect()));
        }
        runs.extend(&self.reused);
    }
}

/// None means that the worker with the previous batch has failed, and reports why.
fn read_and_cut(
    context: &Context,
    known: Option<&KnownPages>,
    source: &dyn Source,
    batch: Batch,
    buffer: &mut [u8],
) -> std::io::Result<Option<Cut>> {
    let Pages { new, reused, ends_reused } =
        Pages::read(context, known, source, &batch.ranges, &mut buffer[HEADROOM..])?;
    let Ok(Carry { bytes: carried, mut pages }) = batch.from_previous.map_or(Ok(Carry::default()), |c| c.recv()) else {
        return Ok(None);
    };
    let (mut start, mut end) = (HEADROOM - carried.len(), HEADROOM);
    buffer[start..end].copy_from_slice(&carried);
    let mut spans = Vec::new();
    let mut end_chunk =
        |start: &mut usize, end| spans.extend((*start < end).then(|| std::mem::replace(start, end)..end));
    for page in new {
        // A chunk of pages that lie far apart would be read again for each of them.
        if page.follows_reused {
            end_chunk(&mut start, end);
        }
        end += PAGE;
        if ends_chunk(page.fingerprint, (end - start) / PAGE) {
            end_chunk(&mut start, end);
        }
        pages.push(page);
    }
    if ends_reused || batch.to_next.is_none() {
        end_chunk(&mut start, end);
    }
    if let Some(next) = batch.to_next {
        let pages = pages.split_off(pages.len() - (end - start) / PAGE);
        let mut bytes = carried;
        bytes.clear();
        bytes.extend_from_slice(&buffer[start..end]);
        // Nobody listens if the next worker has failed.
        let _ = next.send(Carry { bytes, pages });
    }
    Ok(Some(Cut { spans, pages, reused }))
}
