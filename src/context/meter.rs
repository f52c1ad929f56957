//! What an operation has done so far.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use tracing::Span;

/// In bytes, unless the name says otherwise.
#[derive(Clone, Copy)]
pub enum Counter {
    /// What the current phase is likely to bring `Scanned` or `Loaded` to.
    Expected,
    Scanned,
    /// Of those scanned.
    Zero,
    /// Of those scanned: in chunks that were stored already.
    Reused,
    /// Handed to the storage, and taken by it.
    Written,
    /// Verified and delivered.
    Loaded,
    /// Of those: from chunks that were read before they were asked for.
    Preloaded,
    /// Blocks of a restored sandbox that were made huge pages, and those that could not be.
    HugeBlocks,
    SmallBlocks,
    /// Requests that the storage has not answered yet.
    QueuedRequests,
    /// What the workers spent hashing and copying.
    WorkingMicroseconds,
    /// What they spent waiting for the storage.
    WaitingMicroseconds,
}

pub type Readings = [u64; Counter::WaitingMicroseconds as usize + 1];

/// How far an operation has come in its current phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// A few words to show, such as `pre-copy` or `save`. They may change between releases.
    pub phase: &'static str,
    /// What the phase has read so far.
    pub done_bytes: u64,
    /// An estimate of all that it will read, or 0 for a phase that moves no data.
    pub expected_bytes: u64,
}

#[derive(Default)]
pub struct Meter {
    counters: [AtomicU64; size_of::<Readings>() / 8],
    /// The last is the current one.
    phases: Mutex<Vec<Phase>>,
}

struct Phase {
    name: &'static str,
    began: Instant,
    done_before: u64,
    span: Option<Span>,
}

impl Meter {
    pub fn add(&self, counter: Counter, amount: u64) {
        self.counters[counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn subtract(&self, counter: Counter, amount: u64) {
        self.counters[counter as usize].fetch_sub(amount, Relaxed);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    pub fn time<T>(&self, counter: Counter, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let outcome = work();
        self.add(counter, began.elapsed().as_micros() as u64);
        outcome
    }

    pub fn readings(&self) -> Readings {
        self.counters.each_ref().map(|counter| counter.load(Relaxed))
    }

    /// Takes over the readings of the process that does the work for us.
    pub fn mirror(&self, readings: &Readings) {
        self.counters.iter().zip(readings).for_each(|(counter, value)| counter.store(*value, Relaxed));
    }

    pub(super) fn reset(&self) {
        self.mirror(&Readings::default());
    }

    /// The bytes that count as progress, whatever the verb.
    pub fn done_bytes(&self) -> u64 {
        self.get(Counter::Scanned) + self.get(Counter::Loaded)
    }

    /// The share of the workers' time that went into waiting for the storage.
    pub fn waiting_share(&self) -> f64 {
        let waiting = self.get(Counter::WaitingMicroseconds) as f64;
        waiting / (waiting + self.get(Counter::WorkingMicroseconds) as f64).max(1.0)
    }

    /// Without `bytes`, it goes on with those of the current phase.
    pub(super) fn begin_phase(&self, name: &'static str, bytes: Option<u64>, span: impl FnOnce() -> Span) {
        let (mut phases, mut done_before) = (self.phases.lock(), self.done_bytes());
        match bytes {
            Some(bytes) => self.counters[Counter::Expected as usize].store(done_before.saturating_add(bytes), Relaxed),
            None => done_before = phases.last().map_or(0, |phase| phase.done_before),
        }
        phases.last_mut().map(|phase| phase.span.take());
        phases.push(Phase { name, began: Instant::now(), done_before, span: Some(span()) });
    }

    /// Returns them all with their seconds.
    pub(super) fn end_phases(&self) -> Vec<(&'static str, f64)> {
        let phases = std::mem::take(&mut *self.phases.lock());
        let ends = phases.iter().skip(1).map(|next| next.began).chain([Instant::now()]);
        phases.iter().zip(ends).map(|(phase, end)| (phase.name, (end - phase.began).as_secs_f64())).collect()
    }

    pub(super) fn progress(&self) -> Option<Progress> {
        self.phases.lock().last().map(|phase| Progress {
            phase: phase.name,
            done_bytes: self.done_bytes().saturating_sub(phase.done_before),
            expected_bytes: self.get(Counter::Expected).saturating_sub(phase.done_before),
        })
    }
}
