//! Threads that never outlive their owner.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::{Condvar, Mutex};

/// Runs `work(0)` to `work(count - 1)` at once, the first on this thread. The work must be
/// shared dynamically: a worker whose thread the host refuses simply does not run.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let spawn = |number| std::thread::Builder::new().spawn_scoped(scope, move || work(number)).ok();
        let helpers: Vec<_> = (1..count).map_while(spawn).collect();
        let mut results = vec![work(0)];
        results.extend(
            helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        );
        results
    })
}

pub fn try_each_in_parallel<I: ExactSizeIterator + Send>(
    items: I,
    threads: usize,
    work: impl Fn(I::Item) -> Result<()> + Sync,
) -> Result<()> {
    let threads = threads.min(items.len());
    let items = Mutex::new(items);
    // After a failure no more items are begun.
    let take_all = |_| {
        std::iter::from_fn(|| items.lock().next())
            .try_for_each(&work)
            .inspect_err(|_| items.lock().by_ref().for_each(drop))
    };
    in_parallel(threads, take_all).into_iter().collect()
}

/// The control plane needs one thread; the data path has its own.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// A request to a background thread to end early.
#[derive(Default)]
pub struct Stop {
    flag: AtomicBool,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Stop {
    pub fn flag(&self) -> &AtomicBool {
        &self.flag
    }

    pub fn is_set(&self) -> bool {
        self.flag.load(SeqCst)
    }

    /// Sleeps for `time` or until the request, and says whether there is one.
    pub fn wait(&self, time: Duration) -> bool {
        self.changed.wait_while_for(&mut self.lock.lock(), |()| !self.is_set(), time);
        self.is_set()
    }

    fn set(&self) {
        let _held = self.lock.lock();
        self.flag.store(true, SeqCst);
        self.changed.notify_all();
    }
}

/// A thread that is stopped and joined when this is dropped.
pub struct Background<T> {
    stop: Arc<Stop>,
    thread: Option<JoinHandle<T>>,
}

impl<T: Send + 'static> Background<T> {
    pub fn spawn(name: &str, work: impl FnOnce(&Stop) -> T + Send + 'static) -> Result<Self> {
        let stop = Arc::new(Stop::default());
        let theirs = stop.clone();
        Ok(Self { stop, thread: Some(std::thread::Builder::new().name(name.into()).spawn(move || work(&theirs))?) })
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Asks the work to end, and returns what it gives.
    pub fn stop(self) -> Result<T> {
        self.stop.set();
        self.finish()
    }

    /// Lets the work run to its end.
    pub fn finish(mut self) -> Result<T> {
        self.thread.take().and_then(|thread| thread.join().ok()).context("a worker thread has crashed")
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.stop.set();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
