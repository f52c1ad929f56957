//! Deadlines that follow progress. Whatever may block registers a `Wait`. If something is waited
//! for and nothing at all has moved for the stall limit, the process resumes the workload and ends.
//!
//! A call into dead storage cannot be interrupted, so this is a thread of its own, which needs
//! no other to make progress.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::context::settings;
use crate::error::WorkloadStuck;
use crate::sys::threads::{self, Background};

const DEFAULT_LIMIT: Duration = Duration::from_secs(120);
const TICK: Duration = Duration::from_millis(100);
/// A sync shows no progress until it ends, so it gets one more limit for each of these.
const SYNCED_PER_LIMIT: u64 = 128 << 20;

enum WaitTarget {
    Storage { place: Box<Path>, unsynced_bytes: u64 },
    Command { name: String, extra: Duration },
}

type StallHandler = Box<dyn FnOnce(Error) -> Error + Send>;

static WAITS: Mutex<BTreeMap<u64, WaitTarget>> = Mutex::new(BTreeMap::new());
static EVENTS: AtomicU64 = AtomicU64::new(0);
static STALL_HANDLER: Mutex<Option<StallHandler>> = Mutex::new(None);

thread_local! {
    static IS_IGNORED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// For a thread that nobody depends on.
pub fn ignore_this_thread() {
    IS_IGNORED.set(true);
}

/// Its start and its end both count as progress.
#[must_use]
pub struct Wait(u64);

impl Wait {
    fn begin(target: WaitTarget) -> Self {
        let key = EVENTS.fetch_add(1, Relaxed);
        if !IS_IGNORED.get() {
            WAITS.lock().insert(key, target);
        }
        Self(key)
    }

    pub fn for_storage(place: &Path) -> Self {
        Self::for_sync(place, 0)
    }

    pub fn for_sync(place: &Path, unsynced_bytes: u64) -> Self {
        Self::begin(WaitTarget::Storage { place: place.into(), unsynced_bytes })
    }

    /// `extra` is for steps that have deadlines of their own, such as a hook.
    pub fn for_command(name: &str, extra: Duration) -> Self {
        Self::begin(WaitTarget::Command { name: name.into(), extra })
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        WAITS.lock().remove(&self.0);
        note_progress();
    }
}

pub fn note_progress() {
    EVENTS.fetch_add(1, Relaxed);
}

pub fn limit() -> Result<Duration> {
    let parse = |text: &str| {
        let seconds = text.parse().ok().filter(|seconds| (0.1..=1e6).contains(seconds));
        seconds.map(Duration::from_secs_f64).ok_or("use a number of seconds from 0.1 to 1000000")
    };
    Ok(settings::value("stall_seconds", parse)?.unwrap_or(DEFAULT_LIMIT))
}

/// Sets what is to run after a stall. It gets the cause, and returns the error to end with.
pub fn set_stall_handler(handler: impl FnOnce(Error) -> Error + Send + 'static) {
    *STALL_HANDLER.lock() = Some(Box::new(handler));
}

pub fn clear_stall_handler() {
    STALL_HANDLER.lock().take();
}

/// Watches until it is dropped. `give_up` ends the process.
pub fn start(give_up: impl Fn(Error) + Clone + Send + 'static) -> Result<Background<()>> {
    let limit = limit()?;
    Background::spawn("watchdog", move |stop| {
        let Some(cause) = await_stall(limit, true, stop) else { return };
        let Some(handler) = STALL_HANDLER.lock().take() else { return give_up(cause) };
        let (text, end) = (cause.to_string(), give_up.clone());
        let _ = std::thread::Builder::new().spawn(move || end(handler(cause)));
        if await_stall(limit, false, stop).is_some() {
            give_up(WorkloadStuck(format!("{text}. The container may be paused: run `runsnap resume`")).into());
        }
    })
}

/// Counts its own ticks, so that time for which the whole process was stopped does not count.
fn await_stall(limit: Duration, with_storage: bool, stop: &CancellationToken) -> Option<Error> {
    let (mut seen, mut idle) = (EVENTS.load(Relaxed), Duration::ZERO);
    while !threads::sleep(stop, TICK) {
        let now = EVENTS.load(Relaxed);
        (seen, idle) = (now, if now == seen { idle + TICK } else { Duration::ZERO });
        let waits = WAITS.lock();
        let watched = waits.values().filter(|target| with_storage || matches!(target, WaitTarget::Command { .. }));
        if let Some(error) = verdict(&watched.collect::<Vec<_>>(), limit, idle) {
            return Some(error);
        }
    }
    None
}

/// While storage is waited for, it is also what any command waits for.
fn verdict(waits: &[&WaitTarget], limit: Duration, idle: Duration) -> Option<Error> {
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
            Some(anyhow!("{} has not answered for {seconds} s; check the storage, {setting}", place.display()))
        }
        (None, Some((extra, name))) if idle > (2 * limit).saturating_add(extra) => {
            Some(anyhow!("{name} has made no progress for {seconds} s; check the sandbox, {setting}"))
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
}
