//! One short runsc command, which has a deadline and whose complaint becomes an error.

use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use crate::context::watchdog::Wait;
use crate::sys::process::died_before_exec;

/// runsc died by a signal, so what it had asked of the sandbox may still be going on.
#[derive(Debug, thiserror::Error)]
#[error("runsc was killed by signal {0}")]
pub struct Killed(i32);

/// Lets whoever cleans up after us wait for our commands, which outlive us: each holds a shared
/// lock on one file, through its standard input.
pub struct CallLock {
    path: PathBuf,
    is_closed: Mutex<bool>,
}

impl CallLock {
    pub fn new(path: PathBuf) -> Self {
        Self { path, is_closed: Mutex::new(false) }
    }

    /// From now on, no command starts.
    pub fn close(&self) {
        *self.is_closed.lock() = true;
    }

    fn hold(&self) -> std::io::Result<Option<File>> {
        let is_closed = self.is_closed.lock();
        (!*is_closed).then(|| File::open(&self.path).and_then(|file| file.lock_shared().map(|()| file))).transpose()
    }

    /// Whether no command of any process is under way.
    pub fn is_idle(&self) -> bool {
        File::open(&self.path).map_or(true, |file| !matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)))
    }
}

pub struct Call {
    child: tokio::process::Child,
    _wait: Wait,
}

impl Call {
    /// `extra` is how long it may take beyond the usual limit.
    pub async fn start(mut command: Command, call_lock: Option<&CallLock>, extra: Duration) -> Result<Self> {
        let input = match call_lock.map(CallLock::hold).transpose().context("cannot open the checkpoint's journal")? {
            Some(Some(file)) => file.into(),
            // The watchdog has taken over, and will end the process.
            Some(None) => std::future::pending().await,
            None => Stdio::null(),
        };
        // In its own group, Ctrl-C reaches us alone, and we decide how the step ends.
        command.process_group(0).stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        let program = Path::new(command.get_program()).display().to_string();
        let _wait = Wait::for_command("runsc", extra);
        let mut command = tokio::process::Command::from(command);
        loop {
            let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
            // A signal to our group still reaches a child that has yet to leave it.
            if !child.id().is_some_and(died_before_exec) {
                return Ok(Self { child, _wait });
            }
            child.wait().await?;
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    /// Returns its standard output.
    pub async fn finish(self) -> Result<Vec<u8>> {
        let output = self.child.wait_with_output().await?;
        match (output.status.signal(), String::from_utf8_lossy(&output.stderr).trim()) {
            _ if output.status.success() => Ok(output.stdout),
            (Some(signal), _) => bail!(Killed(signal)),
            (None, "") => bail!("runsc ended with {}", output.status),
            (None, complaint) => bail!("runsc: {complaint}"),
        }
    }
}
