//! What this process has done so far, for the progress line, the summary and the timeline.

pub mod timeline;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use timeline::Span;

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

static COUNTERS: [AtomicU64; size_of::<Readings>() / 8] = [const { AtomicU64::new(0) }; _];
static PHASE: Mutex<Option<Phase>> = Mutex::new(None);

impl Counter {
    pub fn add(self, amount: u64) {
        COUNTERS[self as usize].fetch_add(amount, Relaxed);
    }

    pub fn subtract(self, amount: u64) {
        COUNTERS[self as usize].fetch_sub(amount, Relaxed);
    }

    pub fn get(self) -> u64 {
        COUNTERS[self as usize].load(Relaxed)
    }

    pub fn time<T>(self, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let outcome = work();
        self.add(began.elapsed().as_micros() as u64);
        outcome
    }
}

pub fn readings() -> Readings {
    std::array::from_fn(|number| COUNTERS[number].load(Relaxed))
}

/// Takes over the readings of the process that does the work for us.
pub fn mirror(readings: &Readings) {
    COUNTERS.iter().zip(readings).for_each(|(counter, value)| counter.store(*value, Relaxed));
}

/// The bytes that count as progress, whatever the verb.
pub fn done_bytes() -> u64 {
    Counter::Scanned.get() + Counter::Loaded.get()
}

/// The share of the workers' time that went into waiting for the storage.
pub fn waiting_share() -> f64 {
    let waiting = Counter::WaitingMicroseconds.get() as f64;
    waiting / (waiting + Counter::WorkingMicroseconds.get() as f64).max(1.0)
}

struct Phase {
    name: &'static str,
    done_before: u64,
    _span: Span,
}

/// Ends the current phase. `bytes` is about what the next will scan or load, or 0.
pub fn begin_phase(name: &'static str, bytes: u64) {
    let (mut phase, done_before) = (PHASE.lock(), done_bytes());
    phase.take();
    COUNTERS[Counter::Expected as usize].store(done_before.saturating_add(bytes), Relaxed);
    *phase = Some(Phase { name, done_before, _span: Span::begin("phase", name) });
}

/// Begins a phase that goes on with the bytes of the current one.
pub fn rename_phase(name: &'static str) {
    let mut phase = PHASE.lock();
    let done_before = phase.take().map_or(0, |phase| phase.done_before);
    *phase = Some(Phase { name, done_before, _span: Span::begin("phase", name) });
}

pub fn end_phase() {
    PHASE.lock().take();
}

/// The current phase, with the bytes that it has done and those that it expects.
pub fn phase() -> Option<(&'static str, u64, u64)> {
    let since = |phase: &Phase, total: u64| total.saturating_sub(phase.done_before);
    PHASE.lock().as_ref().map(|phase| (phase.name, since(phase, done_bytes()), since(phase, Counter::Expected.get())))
}
