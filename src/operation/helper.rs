//! A process of ours that attends to a container, and may outlive the command.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::oneshot;

use crate::context::Context;
use crate::context::settings::Settings;
use crate::log;
use crate::log::alarm::Alarm;
use crate::runsc::Runsc;
use crate::runsc::flags::Flags;
use crate::runsc::wrapper::Streams;
use crate::sys::process::ExitWatch;

/// `name` is its `argv[0]`, and `stderr` the container's.
pub fn spawn(name: &str, runsc: &Runsc, id: &str, stderr: Option<File>) -> std::io::Result<Helper> {
    spawn_with(name, runsc, id, stderr, |command| command.stdin(Stdio::null()))
}

pub fn spawn_with(
    name: &str,
    runsc: &Runsc,
    id: &str,
    stderr: Option<File>,
    adjust: impl FnOnce(&mut Command) -> &mut Command,
) -> std::io::Result<Helper> {
    let mut command = runsc.with_environment(Command::new(runsc.context.settings().program()));
    command.arg0(name).arg(runsc.path()).arg(id).args(runsc.globals.words()).process_group(0);
    let mut child = adjust(command.stdout(Stdio::null()).stderr(stderr.map_or(Stdio::null(), Stdio::from))).spawn()?;
    let (pid, (exited, exit)) = (child.id() as i32, oneshot::channel());
    let watch = ExitWatch::new(pid);
    // A program that embeds us outlives it, and must not be left with a zombie.
    std::thread::Builder::new().name("reaper".into()).spawn(move || exited.send(child.wait().is_ok()))?;
    Ok(Helper { pid, watch: watch?, exit })
}

/// It goes on when this is dropped.
pub struct Helper {
    pub pid: i32,
    watch: ExitWatch,
    exit: oneshot::Receiver<bool>,
}

impl Helper {
    pub async fn wait_at_most(self, time: Duration) {
        let _ = tokio::time::timeout(time, self.exit).await;
    }

    pub fn start_killing(&self) {
        self.watch.kill();
    }

    pub async fn kill(self) {
        self.start_killing();
        let _ = self.exit.await;
    }
}

/// In that process: what `spawn` was given.
pub fn arguments(words: &[OsString]) -> Result<(Runsc, String)> {
    arguments_with(words, None)
}

pub fn arguments_with(words: &[OsString], timeline: Option<log::Timeline>) -> Result<(Runsc, String)> {
    let [path, id, globals @ ..] = words else { bail!("this process is started by runsnap itself") };
    let (settings, globals, id) = (Settings::of_this_program()?, Flags::parse_global(globals).0, id.to_string_lossy());
    let debug_log = log::open_debug_log(&globals, "restore", &id).unwrap_or_default();
    log::install(&settings, &globals, log::Outputs { debug_log, timeline, ..log::Outputs::default() })?;
    Ok((Runsc::at(&Context::new(settings), path.into(), globals), id.into()))
}

/// It reports as a gofer does.
pub fn alarm(runsc: &Runsc, command: Option<UnixStream>) -> Arc<Alarm> {
    Alarm::new(command, Streams::Ours.stderr(), runsc.globals.value("log").and_then(crate::runsc::error_log::open))
}
