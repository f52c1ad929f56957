//! Where a gofer says that it has failed. It has no terminal, and may outlive its command.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Timeline;
use super::destination::{one_line, write_if_ready};
use crate::context::events::Interval;
use crate::context::meter::Readings;
use crate::error::{Damage, Fallback, Incompatible, Stalled};

/// From a gofer to its command, a line each.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Damage(Damage),
    Incompatible(String),
    Stalled(String),
    Failure(String),
    Fallbacks(Vec<Fallback>),
    /// The sandbox has taken all that it wants.
    Done,
    Readings(Readings),
    Timeline(Vec<Interval>),
}

pub struct Alarm {
    command: Option<Mutex<UnixStream>>,
    /// The container's standard error, for when the command has returned.
    container: Option<File>,
    /// runsc's `--log`.
    log: Option<File>,
    first: Once,
}

impl Alarm {
    pub fn new(command: Option<UnixStream>, container: Option<File>, log: Option<File>) -> Arc<Self> {
        // A command that has been stopped must not hold up the sandbox.
        if let Some(command) = &command {
            let _ = command.set_write_timeout(Some(Duration::from_secs(1)));
        }
        Arc::new(Self { command: command.map(Mutex::new), container, log, first: Once::new() })
    }

    /// Says whether the command is still listening.
    pub fn tell(&self, message: &Message) -> bool {
        let line = serde_json::to_string(message).unwrap_or_default() + "\n";
        self.command.as_ref().is_some_and(|command| command.lock().write_all(line.as_bytes()).is_ok())
    }

    pub fn tell_timeline(&self, timeline: Option<&Timeline>) {
        // The command has the phases.
        let intervals =
            timeline.into_iter().flat_map(Timeline::take_intervals).filter(|interval| interval.track != "phase");
        self.tell(&Message::Timeline(intervals.collect()));
    }

    /// Only the first failure is told: the others follow from it.
    pub fn raise(&self, error: anyhow::Error) {
        self.first.call_once(|| {
            let text = format!("{error:#}");
            if let Some(log) = &self.log {
                crate::runsc::error_log::append(log, &format!("runsnap: {text}"));
            }
            let message = match (error.downcast_ref::<Damage>(), error.is::<Incompatible>()) {
                (Some(damage), _) => Message::Damage(damage.clone()),
                (None, true) => Message::Incompatible(text.clone()),
                (None, false) if error.is::<Stalled>() => Message::Stalled(text.clone()),
                (None, false) => Message::Failure(text.clone()),
            };
            if !self.tell(&message) {
                tracing::error!("{text}");
                self.write_to_container(&text);
            }
        });
    }

    /// For what is no failure of the transfer.
    pub fn note(&self, text: &str) {
        if let Some(log) = &self.log {
            crate::runsc::error_log::append(log, &format!("runsnap: {text}"));
        }
        tracing::warn!("{text}");
        self.write_to_container(text);
    }

    fn write_to_container(&self, text: &str) {
        self.container.iter().for_each(|stderr| write_if_ready(stderr, &format!("runsnap: {}", one_line(text))));
    }
}
