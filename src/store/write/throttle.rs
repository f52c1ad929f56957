//! Throttling a writer on a busy host: it keeps to its share of the buffers, and lets restores go first.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::disk::Pool;
use crate::host::{Lease, Role};

/// In all, so that a stream of restores cannot starve a checkpoint.
const MAX_YIELD: Duration = Duration::from_secs(10);
const NAP: Duration = Duration::from_millis(10);
/// One to fill, and two for the storage.
const MIN_BUFFERS: usize = 3;

pub struct Throttle {
    lease: Lease,
    yielded: Mutex<Duration>,
    is_awaited: AtomicBool,
}

impl Throttle {
    pub fn new(lease: Lease) -> Self {
        Self { lease, yielded: Mutex::default(), is_awaited: AtomicBool::new(false) }
    }

    /// For when somebody waits for us too.
    pub fn stop_yielding(&self) {
        self.is_awaited.store(true, Relaxed);
    }

    /// Before each batch. While one worker sleeps, the others wait for its lock.
    pub fn await_turn(&self, context: &Context, pool: &Pool, stop: &CancellationToken) {
        pool.share_with(self.lease.others(Role::Checkpoint), MIN_BUFFERS);
        let mut span = None;
        while !stop.is_cancelled() && context.check().is_ok() && self.lease.sees_active_restore() {
            let mut yielded = self.yielded.lock();
            if *yielded >= MAX_YIELD || self.is_awaited.load(Relaxed) {
                break;
            }
            span.get_or_insert_with(|| context.timeline_span("sharing", "yield to restores"));
            std::thread::sleep(NAP);
            *yielded += NAP;
            context.note_progress();
            parking_lot::MutexGuard::unlock_fair(yielded);
        }
    }
}
