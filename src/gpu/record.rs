//! The drop-in's account of what it did for each CUDA process.

use runsc_hooks::control::{Fallback, MAX_PROCESSES, Placement, Slot, Step};
use serde::Serialize;

use super::exchange::Exchange;
use crate::context::Context;
use crate::context::events::Interval;

const STEPS: [(Step, &str); 9] = [
    (Step::HandOver, "hand-over"),
    (Step::Lock, "lock"),
    (Step::Allocate, "allocate"),
    (Step::Copy, "copy"),
    (Step::Checkpoint, "checkpoint"),
    (Step::Wait, "wait"),
    (Step::Restore, "restore"),
    (Step::HandBack, "hand-back"),
    (Step::Unlock, "unlock"),
];

#[derive(Debug, Default, Serialize)]
pub struct Process {
    pub pid: u64,
    /// `host`, `sandbox`, `none`, or `driver` for the slow path without the preload library.
    pub buffer: &'static str,
    pub buffer_bytes: u64,
    pub zero_bytes: u64,
    /// The memory that did not go through the buffer.
    pub handed_over_bytes: u64,
    /// What could have been handed over.
    #[serde(skip)]
    pub piece_bytes: u64,
    pub steps: Vec<Timing>,
    #[serde(skip)]
    pub fallback: Option<Fallback>,
}

impl Process {
    /// Whether the driver has its state, and has not been asked to bring that back.
    pub fn awaits_driver(&self) -> bool {
        ["checkpoint", "restore"].map(|name| self.steps.iter().any(|step| step.name == name)) == [true, false]
    }

    /// `allocate` and `copy` are parts of `checkpoint`, and `lock` is one of `hand-over`.
    pub fn suspend_seconds(&self) -> f64 {
        let seconds = |name| self.steps.iter().find(|step| step.name == name).map(|step| step.seconds);
        seconds("hand-over").or(seconds("lock")).unwrap_or(0.0) + seconds("checkpoint").unwrap_or(0.0)
    }
}

#[derive(Debug, Serialize)]
pub struct Timing {
    pub name: &'static str,
    pub start_unix_seconds: f64,
    pub seconds: f64,
}

/// The sandbox writes these numbers, so they are only ever shown.
pub fn read(exchange: &Exchange) -> Vec<Process> {
    let Some(words) = exchange.control().and_then(|(_, control)| control.read().ok()) else { return Vec::new() };
    let process = |slot| {
        let timing = |(step, name): (Step, _)| {
            let [start_unix_seconds, seconds] = [0, 1].map(|part| words[step.word(slot) + part] as f64 / 1e9);
            (start_unix_seconds > 0.0).then_some(Timing { name, start_unix_seconds, seconds })
        };
        let buffer = match words[Slot::Placement.word(slot)] {
            placement if placement == Placement::Host as u64 => "host",
            placement if placement == Placement::Process as u64 => "sandbox",
            placement if placement == Placement::NoBuffer as u64 => "none",
            _ => "driver",
        };
        // The programs of an older snapshot give no cause.
        let has_copied = [Step::Checkpoint, Step::Restore].iter().any(|step| words[step.word(slot)] != 0);
        let implied = (has_copied && buffer == "driver").then_some(Fallback::NotRecognised);
        let given = Fallback::ALL.into_iter().find(|cause| *cause as u64 == words[Slot::Fallback.word(slot)]);
        Process {
            fallback: given.or(implied),
            pid: words[Slot::Pid.word(slot)],
            buffer,
            buffer_bytes: words[Slot::BufferBytes.word(slot)],
            zero_bytes: words[Slot::ZeroBytes.word(slot)],
            handed_over_bytes: words[Slot::HandedBytes.word(slot)],
            piece_bytes: words[Slot::PieceBytes.word(slot)],
            steps: STEPS.into_iter().filter_map(timing).collect(),
        }
    };
    (0..MAX_PROCESSES).map(process).filter(|process| process.pid != 0).collect()
}

pub fn add_to_timeline(context: &Context, processes: &[Process]) {
    for Process { pid, steps, .. } in processes {
        for Timing { name, start_unix_seconds, seconds } in steps {
            let [start, duration] = [start_unix_seconds, seconds].map(|seconds| (seconds * 1e6) as u64);
            context.add_to_timeline(Interval {
                track: format!("CUDA process {pid}"),
                name: (*name).into(),
                start,
                duration,
            });
        }
    }
}
