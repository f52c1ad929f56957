//! The three ways in which work gets threads: a parallel call, a pool behind a queue, and a background task.

use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Runs `work(0)` to `work(count - 1)` at once, the first on this thread. The work must be
/// shared dynamically: a worker whose thread the host refuses simply does not run.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let spawn = |number| Builder::new().spawn_scoped(scope, move || work(number)).ok();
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

/// Starts threads that all do the same work, and end when it does.
pub fn spawn_pool(name: &str, count: usize, work: impl FnOnce() + Clone + Send + 'static) -> std::io::Result<()> {
    std::iter::repeat_n(work, count).try_for_each(|work| Builder::new().name(name.into()).spawn(work).map(drop))
}

/// For a `Background` thread: sleeps for `time` or until it is told to stop, and says whether it has been.
pub fn sleep(stop: &CancellationToken, time: Duration) -> bool {
    let began = Instant::now();
    while !stop.is_cancelled() && began.elapsed() < time {
        std::thread::park_timeout(time.saturating_sub(began.elapsed()));
    }
    stop.is_cancelled()
}

/// A thread that is stopped and joined when this is dropped.
pub struct Background<T> {
    stop: CancellationToken,
    thread: Option<JoinHandle<T>>,
}

impl<T: Send + 'static> Background<T> {
    pub fn spawn(name: &str, work: impl FnOnce(&CancellationToken) -> T + Send + 'static) -> Result<Self> {
        let stop = CancellationToken::new();
        let theirs = stop.clone();
        Ok(Self { stop, thread: Some(Builder::new().name(name.into()).spawn(move || work(&theirs))?) })
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Lets the work run to its end.
    pub fn finish(mut self) -> Result<T> {
        self.thread.take().and_then(|thread| thread.join().ok()).context("a worker thread has crashed")
    }
}

impl<T> Background<T> {
    fn tell_to_stop(&self) {
        self.stop.cancel();
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.tell_to_stop();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
