//! What one operation carries: its settings, its cancellation, its deadline and its progress.
//! It is passed down, so that several operations can run in one process.

pub mod config_file;
pub mod events;
pub mod meter;
mod metrics;
pub mod settings;
pub mod watchdog;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use crate::error::Cancelled;
use meter::{Meter, Progress};
use settings::Settings;
use watchdog::Watchdog;

/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// The settings of an operation, and the handle by which other threads watch or cancel it.
///
/// A context serves one call at a time, so make one for each operation. Its clones are handles to the same one.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    settings: Settings,
    cancellation: CancellationToken,
    /// Whether the call that is under way has gone too far to be cancelled.
    is_committed: AtomicBool,
    metrics_notes: Mutex<metrics::Notes>,
    watchdog: Watchdog,
    meter: Meter,
    /// The name and the span of the call that is under way.
    call: Mutex<Option<(&'static str, Span)>>,
    sandbox_events: AtomicUsize,
}

impl Context {
    /// Starts nothing.
    pub fn new(settings: Settings) -> Self {
        Self(Arc::new(Shared {
            settings,
            cancellation: CancellationToken::new(),
            is_committed: AtomicBool::new(false),
            metrics_notes: Mutex::default(),
            watchdog: Watchdog::default(),
            meter: Meter::default(),
            call: Mutex::default(),
            sandbox_events: AtomicUsize::new(0),
        }))
    }

    /// Makes the call that is under way undo its work and fail with [`Cancelled`](crate::ErrorKind::Cancelled),
    /// as will every later one. It does not wait. A call that is all but done may still succeed.
    pub fn cancel(&self) {
        self.0.cancellation.cancel();
    }

    /// How far the call that is under way has come.
    pub fn progress(&self) -> Option<Progress> {
        self.0.meter.progress()
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn meter(&self) -> &Meter {
        &self.0.meter
    }

    /// Fails once it is cancelled.
    pub(crate) fn check(&self) -> Result<()> {
        let is_cancelled = self.0.cancellation.is_cancelled() && !self.0.is_committed.load(SeqCst);
        if is_cancelled { Err(self.cancellation_error()) } else { Ok(()) }
    }

    /// The last check of this call, which then goes on to its end.
    pub(crate) fn commit(&self) -> Result<()> {
        self.check().map(|()| self.0.is_committed.store(true, SeqCst))
    }

    pub(crate) fn note_for_metrics(&self, note: impl FnOnce(&mut metrics::Notes)) {
        note(&mut self.0.metrics_notes.lock());
    }

    /// Ends when it is cancelled, with the error to give.
    pub(crate) async fn cancelled(&self) -> anyhow::Error {
        self.0.cancellation.cancelled().await;
        if self.0.is_committed.load(SeqCst) {
            std::future::pending::<()>().await;
        }
        self.cancellation_error()
    }

    fn cancellation_error(&self) -> anyhow::Error {
        Cancelled(self.0.call.lock().as_ref().map_or("operation", |(name, _)| name)).into()
    }

    /// Runs `work` on a thread of its own, with this one as its watchdog. After a stall that thread is left
    /// behind, since a call into dead storage cannot be interrupted. `subject` is for the log.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        name: &'static str,
        subject: impl std::fmt::Display,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (began, span) = (Instant::now(), tracing::error_span!("operation", name, subject = %subject));
        {
            let mut call = self.0.call.lock();
            ensure!(call.is_none(), "this context is in use by another call; make one for each operation");
            *call = Some((name, span.clone()));
        }
        let _entered = span.enter();
        tracing::info!("began");
        self.0.meter.reset();
        let outcome = self.check().and_then(|()| self.supervise(work));
        let (seconds, phases) = (began.elapsed().as_secs_f64(), self.0.meter.end_phases());
        self.emit_progress();
        self.0.is_committed.store(false, SeqCst);
        let notes = std::mem::take(&mut *self.0.metrics_notes.lock());
        metrics::record(self, metrics::Run { name, seconds, phases: &phases, failure: outcome.as_ref().err(), notes });
        let phases = phases.iter().map(|(name, seconds)| format!("{name} {seconds:.3}")).collect::<Vec<_>>().join(", ");
        match &outcome {
            Ok(_) => tracing::info!(seconds = %format_args!("{seconds:.3}"), phases, "finished"),
            Err(error) => tracing::error!(seconds = %format_args!("{seconds:.3}"), phases, "failed: {error:#}"),
        }
        self.0.call.lock().take();
        outcome
    }

    /// The receiver closes without a result if the work panics.
    fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<(crossbeam_channel::Receiver<T>, JoinHandle<()>)> {
        let (context, span, (sender, outcome)) = (self.clone(), self.span(), crossbeam_channel::bounded(1));
        let thread = std::thread::Builder::new().name("operation".into()).stack_size(STACK_BYTES);
        let work = move || drop(sender.send(span.in_scope(|| work(&context))));
        Ok((outcome, thread.spawn(work).context("cannot start a thread")?))
    }
}

/// With no settings, and no program to start.
#[cfg(any(test, feature = "fuzzing"))]
impl Default for Context {
    fn default() -> Self {
        Self::new(Settings::empty())
    }
}
