//! What an operation tells `tracing` besides its log: the spans of its timeline, and samples of its progress.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use tracing::{Level, Span};

use super::Context;
use super::meter::Counter;

/// The target of the spans and the events that make a timeline. Each has a `track` and a `name`.
pub const TIMELINE: &str = "runsnap::timeline";
/// The target of the samples.
pub const PROGRESS: &str = "runsnap::progress";
const MAX_SANDBOX_EVENTS: usize = 10;

/// A span that another process has timed. Times are Unix microseconds, which the sandbox shares.
#[derive(Serialize, Deserialize)]
pub struct Interval {
    pub track: String,
    pub name: String,
    pub start: u64,
    pub duration: u64,
}

pub fn wants_timeline() -> bool {
    tracing::span_enabled!(target: TIMELINE, Level::TRACE)
}

pub fn wants_progress() -> bool {
    tracing::event_enabled!(target: PROGRESS, Level::TRACE)
}

impl Context {
    /// The parent of all that the operation's threads tell.
    pub(crate) fn span(&self) -> Span {
        self.0.call.lock().as_ref().map_or_else(Span::none, |(_, span)| span.clone())
    }

    /// It ends when it is dropped.
    #[must_use]
    pub(crate) fn timeline_span(&self, track: &'static str, name: &'static str) -> Span {
        tracing::trace_span!(target: TIMELINE, parent: &self.span(), "interval", track, name)
    }

    pub(crate) fn add_to_timeline(&self, Interval { track, name, start, duration }: Interval) {
        tracing::trace!(target: TIMELINE, parent: &self.span(), track, name, start, duration);
    }

    /// Ends the current phase. `bytes` is about what the next will scan or load, or 0.
    pub(crate) fn begin_phase(&self, name: &'static str, bytes: u64) {
        tracing::debug!(parent: &self.span(), bytes, "phase: {name}");
        self.meter().begin_phase(name, Some(bytes), || self.timeline_span("phase", name));
    }

    /// Begins a phase that goes on with the bytes of the current one.
    pub(crate) fn rename_phase(&self, name: &'static str) {
        tracing::debug!(parent: &self.span(), "phase: {name}");
        self.meter().begin_phase(name, None, || self.timeline_span("phase", name));
    }

    pub(super) fn emit_progress(&self) {
        let (meter, progress) = (self.meter(), self.progress());
        tracing::trace!(
            target: PROGRESS,
            phase = progress.map(|progress| progress.phase),
            done = progress.map(|progress| progress.done_bytes),
            expected = progress.map(|progress| progress.expected_bytes),
            scanned = meter.get(Counter::Scanned),
            written = meter.get(Counter::Written),
            loaded = meter.get(Counter::Loaded),
            queued = meter.get(Counter::QueuedRequests),
        );
    }

    /// For whatever a sandbox can bring about at will, which is cut short and rationed.
    pub(crate) fn log_for_sandbox(&self, event: std::fmt::Arguments) {
        match self.0.sandbox_events.fetch_add(1, Relaxed) {
            ..MAX_SANDBOX_EVENTS => tracing::debug!(parent: &self.span(), "{:.300}", event.to_string()),
            MAX_SANDBOX_EVENTS => tracing::debug!(parent: &self.span(), "the sandbox's further events are left out"),
            _ => {}
        }
    }
}
