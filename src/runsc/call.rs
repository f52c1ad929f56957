//! One short runsc command, which has a deadline and whose complaint becomes an error.

use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use parking_lot::Mutex;

use crate::context::Context;
use crate::context::watchdog::Wait;
use crate::sys::process::{ExitWatch, died_before_exec};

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

    pub fn is_closed(&self) -> bool {
        *self.is_closed.lock()
    }

    fn hold(&self) -> std::io::Result<Option<File>> {
        let is_closed = self.is_closed.lock();
        (!*is_closed).then(|| File::open(&self.path).and_then(|file| file.lock_shared().map(|()| file))).transpose()
    }

    /// Whether no command of any process is under way.
    pub fn is_idle(&self) -> bool {
        File::open(&self.path).map_or(true, |file| file.try_lock().is_ok())
    }
}

pub struct Call {
    child: tokio::process::Child,
    /// For the log.
    line: String,
    began: Instant,
    cancelled_with: Option<Context>,
    _wait: Wait,
}

impl Call {
    /// `extra` is how long it may take beyond the usual limit.
    pub async fn start(
        context: &Context,
        mut command: Command,
        call_lock: Option<&CallLock>,
        extra: Duration,
    ) -> Result<Self> {
        let input = match call_lock.map(CallLock::hold).transpose().context("cannot open the checkpoint's journal")? {
            Some(Some(file)) => file.into(),
            Some(None) => bail!("the watchdog has taken this checkpoint over"),
            None => Stdio::null(),
        };
        // In its own group, Ctrl-C reaches us alone, and we decide how the step ends.
        command.process_group(0).stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        let program = Path::new(command.get_program()).display().to_string();
        let line = command.get_args().map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let began = Instant::now();
        let _wait = Wait::for_command(context, "runsc", extra);
        let mut command = tokio::process::Command::from(command);
        loop {
            let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
            // A signal to our group still reaches a child that has yet to leave it.
            if !child.id().is_some_and(died_before_exec) {
                return Ok(Self { child, line, began, cancelled_with: None, _wait });
            }
            child.wait().await?;
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    /// For a command that only asks or waits, and so may be killed when the operation is cancelled.
    pub fn cancelled_with(self, context: &Context) -> Self {
        Self { cancelled_with: Some(context.clone()), ..self }
    }

    pub async fn kill(mut self) {
        let _ = self.child.kill().await;
    }

    /// Returns its standard output.
    pub async fn finish(self) -> Result<Vec<u8>> {
        let process = self.cancelled_with.as_ref().and_then(|_| ExitWatch::new(self.child.id()? as i32).ok());
        let mut output = std::pin::pin!(self.child.wait_with_output());
        let output = match self.cancelled_with.zip(process) {
            None => output.await?,
            Some((context, process)) => tokio::select! {
                output = &mut output => output?,
                cancelled = context.cancelled() => {
                    process.kill();
                    return output.await.map_err(Into::into).and(Err(cancelled));
                }
            },
        };
        let seconds = self.began.elapsed().as_secs_f64();
        tracing::debug!(seconds = %format_args!("{seconds:.3}"), "runsc {} ended with {}", self.line, output.status);
        match (output.status.signal(), String::from_utf8_lossy(&output.stderr).trim()) {
            _ if output.status.success() => Ok(output.stdout),
            (Some(signal), _) => bail!(Killed(signal)),
            (None, "") => bail!("runsc ended with {}", output.status),
            (None, complaint) => bail!("runsc: {complaint}"),
        }
    }
}
