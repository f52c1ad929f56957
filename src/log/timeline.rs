//! Spans and counters in Chrome's trace format, which Perfetto opens.
//!
//! `tracing-chrome` has neither counters nor a way to add what another process has timed.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::fields::Fields;
use crate::context::events::{Interval, PROGRESS};
use crate::sys::ranges;

/// Hours of samples, and a bound on what an attached restore can gather.
const MAX_ITEMS: usize = 1 << 18;
/// The fields of a sample that are totals, each with the name of its rate.
const RATES: [(&str, &str); 3] =
    [("scanned", "hashed (GB/s)"), ("written", "written (GB/s)"), ("loaded", "loaded (GB/s)")];
const WRITTEN: usize = 1;
const LOADED: usize = 2;

struct Sample {
    time: u64,
    totals: [u64; 3],
    queued: u64,
}

/// Gathers what is told to the timeline's and the progress's targets. Its clones share that.
#[derive(Clone)]
pub struct Timeline {
    start: u64,
    intervals: Arc<Mutex<Vec<Interval>>>,
    samples: Arc<Mutex<Vec<Sample>>>,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64)
}

fn push<T>(items: &Mutex<Vec<T>>, item: T) {
    let mut items = items.lock();
    if items.len() < MAX_ITEMS {
        items.push(item);
    }
}

fn interval(fields: &Fields, start: u64) -> Interval {
    let (track, name) = (fields.text("track").into(), fields.text("name").into());
    Interval { track, name, start, duration: fields.number("duration") }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Timeline {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let open = interval(&Fields::of(|fields| attributes.record(fields)), now());
        context.span(id).into_iter().zip([open]).for_each(|(span, open)| span.extensions_mut().insert(open));
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        if let Some(open) = context.span(&id).and_then(|span| span.extensions_mut().remove::<Interval>()) {
            push(&self.intervals, Interval { duration: now().saturating_sub(open.start), ..open });
        }
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        let fields = Fields::of(|fields| event.record(fields));
        if event.metadata().target() == PROGRESS {
            let totals = RATES.map(|(field, _)| fields.number(field));
            push(&self.samples, Sample { time: now(), totals, queued: fields.number("queued") });
        } else {
            push(&self.intervals, interval(&fields, fields.number("start")));
        }
    }
}

impl Timeline {
    pub fn start() -> Self {
        Self { start: now(), intervals: Arc::default(), samples: Arc::default() }
    }

    pub fn take_intervals(&self) -> Vec<Interval> {
        std::mem::take(&mut self.intervals.lock())
    }

    pub fn finish(self) -> Value {
        let (mut intervals, samples) = (self.take_intervals(), self.samples.lock());
        intervals.retain(|interval| interval.start >= self.start);
        intervals.extend(busy(&samples, WRITTEN, "write"));
        intervals.extend(busy(&samples, LOADED, "read and verify"));
        let mut events = vec![json!({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "runsnap"}})];
        events.extend(slices(intervals, self.start));
        events.extend(counters(&samples, self.start));
        json!({"displayTimeUnit": "ms", "traceEvents": events})
    }
}

/// The stretches in which a total kept growing.
fn busy(samples: &[Sample], total: usize, name: &str) -> Vec<Interval> {
    let mut stretches = Vec::new();
    for [before, after] in samples.array_windows() {
        if after.totals[total] > before.totals[total] || (!stretches.is_empty() && before.queued > 0) {
            ranges::push_merged(&mut stretches, before.time..after.time.max(before.time));
        }
    }
    let interval = |range| Interval {
        track: "storage".into(),
        name: name.into(),
        duration: ranges::len(&range),
        start: range.start,
    };
    stretches.into_iter().map(interval).collect()
}

/// Slices in one row must not overlap, so a track gets as many rows as it needs.
fn slices(mut intervals: Vec<Interval>, origin: u64) -> Vec<Value> {
    intervals.sort_by_key(|interval| (interval.track != "phase", interval.track.clone(), interval.start));
    let (mut rows, mut events) = (Vec::<(String, u64)>::new(), Vec::new());
    for Interval { track, name, start, duration } in intervals {
        let row = rows.iter().position(|(name, end)| *name == track && *end <= start).unwrap_or_else(|| {
            events.push(
                json!({"ph": "M", "pid": 1, "tid": rows.len() + 1, "name": "thread_name", "args": {"name": track}}),
            );
            rows.push((track.clone(), 0));
            rows.len() - 1
        });
        rows[row].1 = start.saturating_add(duration);
        events.push(json!({"ph": "X", "pid": 1, "tid": row + 1, "cat": track, "name": name, "ts": start - origin, "dur": duration}));
    }
    events
}

fn counters(samples: &[Sample], origin: u64) -> Vec<Value> {
    let mut events = Vec::new();
    for [before, after] in samples.array_windows() {
        let rate = |(total, (_, name)): (usize, (_, _))| {
            let bytes = after.totals[total].saturating_sub(before.totals[total]);
            (name, bytes as f64 / 1e3 / after.time.saturating_sub(before.time).max(1) as f64)
        };
        let time = before.time.saturating_sub(origin);
        for (name, value) in RATES.into_iter().enumerate().map(rate).chain([("queue depth", before.queued as f64)]) {
            events.push(json!({"ph": "C", "pid": 1, "name": name, "ts": time, "args": {"value": value}}));
        }
    }
    events
}
