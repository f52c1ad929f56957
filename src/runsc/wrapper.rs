//! Running runsc so that the caller cannot tell that we stand in between.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Runsc;
use crate::sys::process::{die_by_signal, die_with_parent};
use crate::sys::signals::Signals;

const FORWARDED: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGWINCH,
];

/// Becomes runsc. Returns only if that fails.
pub fn hand_over(runsc: &Runsc, words: &[OsString]) -> anyhow::Error {
    let error = Command::new(runsc.path()).args(words).exec();
    anyhow::Error::from(error).context(format!("cannot run {}", runsc.path().display()))
}

/// For when there is something to clean up afterwards. The child gets our streams and signals.
pub async fn run(mut command: Command) -> Result<ExitStatus> {
    let mut signals = Signals::listen(&FORWARDED)?;
    die_with_parent(&mut command);
    let mut child = tokio::process::Command::from(command).spawn().context("cannot run runsc")?;
    loop {
        tokio::select! {
            status = child.wait() => return Ok(status?),
            kind = signals.recv() => {
                if let Some(pid) = child.id() {
                    let _ = kill(Pid::from_raw(pid as i32), kind);
                }
            }
        }
    }
}

/// Ends as the child did: returns its exit status, or dies by its signal.
pub fn mirror(status: ExitStatus) -> u8 {
    if let Some(signal) = status.signal() {
        die_by_signal(signal);
    }
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}
