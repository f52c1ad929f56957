//! Running runsc so that the caller cannot tell that we stand in between.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;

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

/// The standard streams of a container that is being started.
#[derive(Clone, Debug)]
pub enum Streams {
    /// The command's. Its signals go to runsc too, since we stand in for that.
    Ours,
    /// From a program that embeds us, or for a fork or a rollback. Each that is missing is `/dev/null`.
    Given([Option<Arc<File>>; 3]),
}

impl Streams {
    pub fn given(files: [Option<File>; 3]) -> Self {
        Self::Given(files.map(|file| file.map(Arc::new)))
    }

    pub fn stderr(&self) -> Option<File> {
        match self {
            Self::Ours => std::io::stderr().as_fd().try_clone_to_owned().ok().map(File::from),
            Self::Given([.., stderr]) => stderr.as_ref()?.try_clone().ok(),
        }
    }
}

/// For when there is something to clean up afterwards.
pub async fn run(mut command: Command, streams: &Streams) -> Result<ExitStatus> {
    let mut signals = Signals::listen(if matches!(streams, Streams::Ours) { &FORWARDED } else { &[] })?;
    if let Streams::Given([stdin, stdout, stderr]) = streams {
        let copy = |file: &Option<Arc<File>>| {
            file.as_ref().map_or(Ok(Stdio::null()), |file| file.try_clone().map(Stdio::from))
        };
        command.stdin(copy(stdin)?).stdout(copy(stdout)?).stderr(copy(stderr)?).process_group(0);
    } else {
        // Only here. With given streams it soon ends by itself, and killing it could leave a sandbox that it has not recorded.
        die_with_parent(&mut command);
    }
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
