//! The writes of one snapshot on their way to being durable, and the first failure among them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::context::meter::Counter;
use crate::disk::{DiskFile, Done, Transfer, TransferError};
use crate::error::{ErrorKind, is_lack_of_space};
use crate::sys::MIB;
use crate::sys::threads;

const SYNC_STEP: u64 = 64 * MIB as u64;
/// In requests, each of which holds a buffer however well it has compressed. The queue may hold 20.
const LONG_QUEUE: usize = 12;
/// A throttled disk takes its writes in bursts, so a long queue counts until it has all but run dry.
const SHORT_QUEUE: usize = 2;
const LONG_FLUSH: u64 = 4 * SYNC_STEP;

pub struct PendingWrites {
    context: Context,
    state: Mutex<State>,
    write_ended: Condvar,
}

#[derive(Default)]
struct State {
    started_bytes: u64,
    in_flight_bytes: u64,
    in_flight_requests: usize,
    has_long_queue: bool,
    synced_bytes: u64,
    unsynced_files: Vec<Arc<DiskFile>>,
    /// Set while somebody waits for the writes but not for the sync.
    hurrying: bool,
    failure: Option<(ErrorKind, String)>,
}

impl PendingWrites {
    pub fn new(context: &Context) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), state: Mutex::default(), write_ended: Condvar::new() })
    }

    /// Returns what the engine is to call when these writes have ended.
    pub fn begin(self: &Arc<Self>, transfers: &[Transfer]) -> Done {
        let bytes: u64 = transfers.iter().map(|transfer| transfer.span.len() as u64).sum();
        let mut files: Vec<_> = transfers.iter().map(|transfer| transfer.file.clone()).collect();
        files.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let pending_writes = self.clone();
        self.count_start(bytes);
        Box::new(move |_buffer, outcome| {
            let mut state = pending_writes.count_end(bytes);
            files.retain(|file| !state.unsynced_files.iter().rev().take(64).any(|listed| Arc::ptr_eq(listed, file)));
            state.unsynced_files.extend(files);
            if let Err(error) = outcome {
                state.failure.get_or_insert_with(|| explain(&error));
            }
        })
    }

    pub fn count_start(&self, bytes: u64) {
        let mut state = self.state.lock();
        state.started_bytes += bytes;
        state.in_flight_bytes += bytes;
        state.in_flight_requests += 1;
        state.has_long_queue |= state.in_flight_requests >= LONG_QUEUE;
    }

    /// Those who wait see it once the state is let go.
    fn count_end(&self, bytes: u64) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.in_flight_bytes -= bytes;
        state.in_flight_requests -= 1;
        state.has_long_queue &= state.in_flight_requests > SHORT_QUEUE;
        self.context.meter().add(Counter::Written, bytes);
        self.write_ended.notify_all();
        state
    }

    pub fn end_upload(&self, bytes: u64, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.fail(&error);
        }
        drop(self.count_end(bytes));
    }

    /// Syncs as the writes go, so that a write cache, the page cache or a device's, empties
    /// while the hashing goes on and not after it.
    pub fn keep_syncing(&self, stop: &CancellationToken) {
        while !threads::sleep(stop, Duration::from_millis(5)) {
            let mut state = self.state.lock();
            let ended = state.started_bytes - state.in_flight_bytes;
            if state.hurrying || ended - state.synced_bytes < SYNC_STEP {
                continue;
            }
            let files = std::mem::take(&mut state.unsynced_files);
            drop(state);
            // The kernel reports a failed write-back once, so the final sync would succeed.
            for file in files {
                if let Err(error) = file.sync() {
                    let step = format!("cannot sync {}; check the storage and its free space", file.path.display());
                    self.fail(&anyhow::Error::from(error).context(step));
                }
            }
            self.state.lock().synced_bytes = ended;
        }
    }

    /// Whether the storage is what the snapshot waits for, so that the cores have time to spare.
    pub fn is_backed_up(&self) -> bool {
        let state = self.state.lock();
        state.has_long_queue || (!state.hurrying && state.started_bytes - state.synced_bytes >= LONG_FLUSH)
    }

    pub fn defer_sync(&self) {
        self.state.lock().hurrying = true;
    }

    pub fn started_bytes(&self) -> u64 {
        self.state.lock().started_bytes
    }

    pub fn in_flight_bytes(&self) -> u64 {
        self.state.lock().in_flight_bytes
    }

    pub fn drain(&self) {
        self.write_ended.wait_while(&mut self.state.lock(), |state| state.in_flight_bytes > 0);
    }

    /// After a cancellation, what fails only follows from that.
    pub fn fail(&self, reason: &anyhow::Error) {
        if self.context.check().is_ok() {
            self.state.lock().failure.get_or_insert((
                if ErrorKind::of(reason) == ErrorKind::NoSpace { ErrorKind::NoSpace } else { ErrorKind::Other },
                format!("{reason:#}"),
            ));
        }
    }

    pub fn check(&self) -> Result<()> {
        self.state
            .lock()
            .failure
            .as_ref()
            .map_or_else(|| self.context.check(), |(kind, reason)| Err(kind.error(reason)))
    }
}

fn explain(error: &TransferError) -> (ErrorKind, String) {
    match is_lack_of_space(&error.cause) {
        true => (ErrorKind::NoSpace, format!("{error}; free some space or choose another directory")),
        false => (ErrorKind::Other, format!("{error}; check the storage or choose another directory")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::Pool;

    #[test]
    fn a_long_queue_counts_until_it_has_all_but_run_dry() {
        let (pending_writes, pool) = (PendingWrites::new(&Context::default()), Pool::new(1, MIB).unwrap());
        let mut in_flight: Vec<_> = (1..LONG_QUEUE).map(|_| pending_writes.begin(&[])).collect();
        assert!(!pending_writes.is_backed_up());
        in_flight.push(pending_writes.begin(&[]));
        while let Some(done) = in_flight.pop() {
            done(pool.take(), Ok(()));
            assert_eq!(pending_writes.is_backed_up(), in_flight.len() > SHORT_QUEUE);
        }
    }
}
