//! Spans and counters in Chrome's trace format, which Perfetto opens.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Counter, Readings};
use crate::sys::threads::{self, Background};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(25);
/// Hours of samples, and a bound on what an attached restore can gather.
const MAX_ITEMS: usize = 1 << 18;
const RATES: [(Counter, &str); 3] =
    [(Counter::Scanned, "hashed (GB/s)"), (Counter::Written, "written (GB/s)"), (Counter::Loaded, "loaded (GB/s)")];

/// Times are Unix microseconds, which other processes and the sandbox share.
#[derive(Serialize, Deserialize)]
pub struct Interval {
    pub track: String,
    pub name: String,
    pub start: u64,
    pub duration: u64,
}

/// None unless a timeline is wanted.
static INTERVALS: Mutex<Option<Vec<Interval>>> = Mutex::new(None);

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64)
}

pub fn enable() {
    INTERVALS.lock().get_or_insert_default();
}

pub fn is_enabled() -> bool {
    INTERVALS.lock().is_some()
}

pub fn add(interval: Interval) {
    if let Some(all) = INTERVALS.lock().as_mut().filter(|all| all.len() < MAX_ITEMS) {
        all.push(interval);
    }
}

pub fn take() -> Vec<Interval> {
    INTERVALS.lock().take().unwrap_or_default()
}

/// An interval that ends when this is dropped.
#[must_use]
pub struct Span(&'static str, &'static str, u64);

impl Span {
    pub fn begin(track: &'static str, name: &'static str) -> Self {
        Self(track, name, now())
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if is_enabled() {
            add(Interval {
                track: self.0.into(),
                name: self.1.into(),
                start: self.2,
                duration: now().saturating_sub(self.2),
            });
        }
    }
}

pub struct Recording {
    start: u64,
    sampler: Background<Vec<(u64, Readings)>>,
}

impl Recording {
    pub fn start() -> Result<Self> {
        enable();
        let start = now();
        let sampler = Background::spawn("timeline", move |stop| {
            let mut samples = vec![(start, super::readings())];
            while !threads::sleep(stop, SAMPLE_INTERVAL) && samples.len() < MAX_ITEMS {
                samples.push((now(), super::readings()));
            }
            samples.push((now(), super::readings()));
            samples
        })?;
        Ok(Self { start, sampler })
    }

    pub fn finish(self) -> Result<Value> {
        super::end_phase();
        let (samples, mut intervals) = (self.sampler.stop()?, take());
        intervals.retain(|interval| interval.start >= self.start);
        intervals.extend(busy(&samples, Counter::Written, "storage", "write"));
        intervals.extend(busy(&samples, Counter::Loaded, "storage", "read and verify"));
        let mut events = vec![json!({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "runsnap"}})];
        events.extend(slices(intervals, self.start));
        events.extend(counters(&samples, self.start));
        Ok(json!({"displayTimeUnit": "ms", "traceEvents": events}))
    }
}

/// The stretches in which a counter kept growing.
fn busy(samples: &[(u64, Readings)], counter: Counter, track: &str, name: &str) -> Vec<Interval> {
    let mut ranges = Vec::new();
    for [(start, before), (end, after)] in samples.array_windows() {
        if after[counter as usize] > before[counter as usize]
            || (!ranges.is_empty() && before[Counter::QueuedRequests as usize] > 0)
        {
            crate::sys::ranges::push_merged(&mut ranges, *start..*end.max(start));
        }
    }
    let interval = |range| Interval {
        track: track.into(),
        name: name.into(),
        duration: crate::sys::ranges::len(&range),
        start: range.start,
    };
    ranges.into_iter().map(interval).collect()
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

fn counters(samples: &[(u64, Readings)], origin: u64) -> Vec<Value> {
    let mut events = Vec::new();
    for [(start, before), (end, after)] in samples.array_windows() {
        let rate = |(counter, name): (Counter, _)| {
            let bytes = after[counter as usize].saturating_sub(before[counter as usize]);
            (name, bytes as f64 / 1e3 / end.saturating_sub(*start).max(1) as f64)
        };
        let depth = ("queue depth", before[Counter::QueuedRequests as usize] as f64);
        for (name, value) in RATES.map(rate).into_iter().chain([depth]) {
            events.push(json!({"ph": "C", "pid": 1, "name": name, "ts": start.saturating_sub(origin), "args": {"value": value}}));
        }
    }
    events
}
