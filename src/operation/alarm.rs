//! Where a gofer says that it has failed. It has no terminal, and may outlive its command.

use std::fs::File;
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::{Arc, Once};
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::context::meter::Readings;
use crate::context::meter::timeline::Interval;
use crate::error::Fallback;
use crate::error::{Damage, Incompatible, printable};
use crate::sys::threads::Background;

/// Facility `daemon`, severity `err`.
const SYSLOG_PRIORITY: u32 = 3 * 8 + 3;

/// From a gofer to its command, a line each.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Damage(Damage),
    Incompatible(String),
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
    syslog: Option<UnixDatagram>,
    first: Once,
}

impl Alarm {
    pub fn new(command: Option<UnixStream>, container: Option<File>, log: Option<File>) -> Arc<Self> {
        let syslog = UnixDatagram::unbound()
            .ok()
            .filter(|socket| socket.connect("/dev/log").and(socket.set_nonblocking(true)).is_ok());
        // A command that has been stopped must not hold up the sandbox.
        if let Some(command) = &command {
            let _ = command.set_write_timeout(Some(Duration::from_secs(1)));
        }
        Arc::new(Self { command: command.map(Mutex::new), container, log, syslog, first: Once::new() })
    }

    /// Says whether the command is still listening.
    pub fn tell(&self, message: &Message) -> bool {
        let line = serde_json::to_string(message).unwrap_or_default() + "\n";
        self.command.as_ref().is_some_and(|command| command.lock().write_all(line.as_bytes()).is_ok())
    }

    /// Only the first failure is told: the others follow from it.
    pub fn raise(&self, error: anyhow::Error) {
        self.first.call_once(|| {
            let text = format!("{error:#}");
            if let Some(log) = &self.log {
                crate::runsc::log_error(log, &format!("runsnap: {text}"));
            }
            let line = printable(&text).replace('\n', "\\n");
            let message = match (error.downcast_ref::<Damage>(), error.is::<Incompatible>()) {
                (Some(damage), _) => Message::Damage(damage.clone()),
                (None, true) => Message::Incompatible(text),
                (None, false) => Message::Failure(text),
            };
            if !self.tell(&message) {
                self.write_to_logs(&line);
            }
        });
    }

    /// For what is no failure of the transfer.
    pub fn note(&self, text: &str) {
        if let Some(log) = &self.log {
            crate::runsc::log_error(log, &format!("runsnap: {text}"));
        }
        self.write_to_logs(&printable(text));
    }

    /// It never blocks, since nobody may be reading.
    fn write_to_logs(&self, line: &str) {
        if let Some(syslog) = &self.syslog {
            let _ = syslog.send(format!("<{SYSLOG_PRIORITY}>runsnap[{}]: {line}", std::process::id()).as_bytes());
        }
        if let Some(mut container) = self.container.as_ref()
            && poll(&mut [PollFd::new(container.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1)
        {
            let _ = container.write_all(format!("runsnap: {line}\n").as_bytes());
        }
    }

    /// After a stall it hangs up on the sentry, which would wait for ever, and ends the process.
    pub fn watch(self: &Arc<Self>, sentry: &UnixStream) -> Result<Background<()>> {
        let (alarm, sentry) = (self.clone(), Arc::new(sentry.try_clone()?));
        crate::context::watchdog::start(move |error| {
            alarm.raise(error);
            let _ = sentry.shutdown(Shutdown::Both);
            std::process::exit(1);
        })
    }
}
