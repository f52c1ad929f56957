//! Deadlines that follow progress. Whatever may block registers a `Wait`. If something is waited
//! for and nothing at all has moved for the stall limit, the operation resumes the workload and fails.
//!
//! The watchdog is the thread that has called the operation, and needs no other to make progress.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use parking_lot::Mutex;

use super::{Context, events};
use crate::error::{Stalled, WorkloadStuck};

const DEFAULT_LIMIT: Duration = Duration::from_secs(120);
const TICK: Duration = Duration::from_millis(100);
/// For when somebody takes the samples of progress, of which each tick gives one.
const FAST_TICK: Duration = Duration::from_millis(25);
/// A sync shows no progress until it ends, so it gets one more limit for each of these.
const SYNCED_PER_LIMIT: u64 = 128 << 20;

enum WaitTarget {
    Storage { place: Box<Path>, unsynced_bytes: u64 },
    Command { name: String, extra: Duration },
}

type StallHandler = Box<dyn FnOnce(Error) -> Error + Send>;

#[derive(Default)]
pub(super) struct Watchdog {
    waits: Mutex<BTreeMap<u64, WaitTarget>>,
    events: AtomicU64,
    stall_handler: Mutex<Option<StallHandler>>,
}

/// Its start and its end both count as progress.
#[must_use]
pub struct Wait(Context, u64);

impl Wait {
    fn begin(context: &Context, target: WaitTarget) -> Self {
        let key = context.0.watchdog.events.fetch_add(1, Relaxed);
        context.0.watchdog.waits.lock().insert(key, target);
        Self(context.clone(), key)
    }

    pub fn for_storage(context: &Context, place: &Path) -> Self {
        Self::for_sync(context, place, 0)
    }

    pub fn for_sync(context: &Context, place: &Path, unsynced_bytes: u64) -> Self {
        Self::begin(context, WaitTarget::Storage { place: place.into(), unsynced_bytes })
    }

    /// `extra` is for steps that have deadlines of their own, such as a hook.
    pub fn for_command(context: &Context, name: &str, extra: Duration) -> Self {
        Self::begin(context, WaitTarget::Command { name: name.into(), extra })
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let Self(context, key) = self;
        context.0.watchdog.waits.lock().remove(key);
        context.note_progress();
    }
}

impl Context {
    pub(crate) fn note_progress(&self) {
        self.0.watchdog.events.fetch_add(1, Relaxed);
    }

    pub(crate) fn stall_limit(&self) -> Result<Duration> {
        let parse = |text: &str| {
            let seconds = text.parse().ok().filter(|seconds| (0.1..=1e6).contains(seconds));
            seconds.map(Duration::from_secs_f64).ok_or("use a number of seconds from 0.1 to 1000000")
        };
        Ok(self.settings().value("stall_seconds", parse)?.unwrap_or(DEFAULT_LIMIT))
    }

    /// Sets what is to run if the operation stalls. It gets the cause, and returns the error to end with.
    pub(crate) fn set_stall_handler(&self, handler: impl FnOnce(Error) -> Error + Send + 'static) {
        *self.0.watchdog.stall_handler.lock() = Some(Box::new(handler));
    }

    /// From now on a stall leaves the workload stuck, and this says what to do then.
    pub(crate) fn set_stall_advice(&self, advice: String) {
        self.set_stall_handler(|cause| cause.context(crate::error::WorkloadStuck(advice)));
    }

    pub(super) fn supervise<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let limit = self.stall_limit()?;
        let outcome = self.await_unless_stalled(self.spawn(work)?, limit, true);
        let handler = self.0.watchdog.stall_handler.lock().take();
        outcome.unwrap_or_else(|cause| {
            let text = cause.to_string();
            let stuck = WorkloadStuck(format!("{text}. The container may be paused: run `runsnap resume`"));
            let error = match handler.map(|handler| self.spawn(|_| Ok(handler(cause)))) {
                None => Stalled(text).into(),
                Some(handling) => handling
                    .and_then(|handling| self.await_unless_stalled(handling, limit, false)?)
                    .unwrap_or_else(|_| stuck.into()),
            };
            // So that the work ends, should it ever go on.
            self.cancel();
            Err(error)
        })
    }

    /// The outer error is a stall. It counts its own ticks, so that time for which the whole process was stopped does not count.
    fn await_unless_stalled<T>(
        &self,
        (outcome, thread): (Receiver<Result<T>>, JoinHandle<()>),
        limit: Duration,
        with_storage: bool,
    ) -> Result<Result<T>> {
        let Watchdog { waits, events, .. } = &self.0.watchdog;
        let tick = if events::wants_progress() { FAST_TICK } else { TICK };
        let (mut seen, mut idle) = (events.load(Relaxed), Duration::ZERO);
        loop {
            self.emit_progress();
            match outcome.recv_timeout(tick) {
                Err(RecvTimeoutError::Timeout) => {}
                ended => {
                    // A gofer must have no thread left when it confines itself.
                    let _ = thread.join();
                    return Ok(ended.unwrap_or_else(|_| Err(anyhow!("a thread of runsnap's has crashed"))));
                }
            }
            let now = events.load(Relaxed);
            (seen, idle) = (now, if now == seen { idle + tick } else { Duration::ZERO });
            let waits = waits.lock();
            let watched = waits.values().filter(|target| with_storage || matches!(target, WaitTarget::Command { .. }));
            if let Some(error) = verdict(&watched.collect::<Vec<_>>(), limit, idle) {
                return Err(error.into());
            }
        }
    }
}

/// While storage is waited for, it is also what any command waits for.
fn verdict(waits: &[&WaitTarget], limit: Duration, idle: Duration) -> Option<Stalled> {
    let (mut place, mut unsynced, mut command) = (None, 0, None);
    for wait in waits {
        match wait {
            WaitTarget::Storage { place: path, unsynced_bytes } => {
                (place, unsynced) = (place.or(Some(path)), unsynced + unsynced_bytes)
            }
            WaitTarget::Command { name, extra } => command = command.max(Some((*extra, name))),
        }
    }
    let (seconds, setting) = (idle.as_secs(), "or raise RUNSNAP_STALL_SECONDS");
    match (place, command) {
        (Some(place), _) if idle > limit.mul_f64(1.0 + unsynced as f64 / SYNCED_PER_LIMIT as f64) => {
            Some(Stalled(format!("{} has not answered for {seconds} s; check the storage, {setting}", place.display())))
        }
        (None, Some((extra, name))) if idle > (2 * limit).saturating_add(extra) => {
            Some(Stalled(format!("{name} has made no progress for {seconds} s; check the sandbox, {setting}")))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_sync_and_a_hook_get_more_time() {
        let storage = |unsynced_bytes| WaitTarget::Storage { place: Path::new("/disk").into(), unsynced_bytes };
        let hook = WaitTarget::Command { name: "runsc".into(), extra: Duration::from_secs(100) };
        let blamed = |waits: &[&WaitTarget], idle| {
            verdict(waits, Duration::from_secs(10), Duration::from_secs(idle))
                .map(|error| error.to_string()[..5].to_owned())
        };
        assert_eq!([blamed(&[], 999), blamed(&[&storage(0)], 10), blamed(&[&hook], 120)], [None, None, None]);
        assert_eq!(blamed(&[&hook, &storage(0)], 11).unwrap(), "/disk");
        assert_eq!(blamed(&[&hook], 121).unwrap(), "runsc");
        assert_eq!(blamed(&[&hook, &storage(20 * SYNCED_PER_LIMIT)], 200), None);
    }

    #[test]
    fn a_stall_fails_its_own_operation_while_another_makes_progress() {
        let context = || Context::new(crate::Settings::empty().with("stall_seconds", "0.2").unwrap());
        let (stalling, busy, (release, storage)) = (context(), context(), crossbeam_channel::bounded::<()>(0));
        let until_released = storage.clone();
        let keep_busy = move |context: &Context| {
            while until_released.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
                drop(Wait::for_storage(context, "/fast".as_ref()));
            }
            Ok(())
        };
        let busy = std::thread::spawn(move || busy.run("test", "", keep_busy));
        let stall = move |context: &Context| {
            context.set_stall_handler(|cause| cause.context("handled"));
            let _wait = Wait::for_storage(context, "/dead".as_ref());
            Ok(storage.recv()?)
        };
        let error = stalling.run("test", "", stall).unwrap_err();
        assert!(error.is::<Stalled>() && format!("{error:#}").starts_with("handled: /dead has not answered"));
        assert!(stalling.check().is_err() && !busy.is_finished());
        drop(release);
        busy.join().unwrap().unwrap();
    }
}
