//! A process of ours that attends to a restore, and may outlive the command.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Result, bail};

use crate::operation::alarm::Alarm;
use crate::runsc::Runsc;
use crate::runsc::flags::Flags;

/// `name` is its `argv[0]`.
pub fn spawn(name: &str, runsc: &Runsc, id: &str, shares_stderr: bool) -> std::io::Result<tokio::process::Child> {
    let mut command = runsc.with_environment(std::process::Command::new("/proc/self/exe"));
    command.arg0(name).arg(runsc.path()).arg(id).args(runsc.globals.words()).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command.stderr(if shares_stderr { Stdio::inherit() } else { Stdio::null() });
    tokio::process::Command::from(command).spawn()
}

/// In that process: what `spawn` was given.
pub fn arguments(words: &[OsString]) -> Result<(Runsc, String)> {
    let [path, id, globals @ ..] = words else { bail!("this process is started by `runsnap restore`") };
    Ok((Runsc::at(path.into(), Flags::parse_global(globals).0), id.to_string_lossy().into()))
}

/// It reports as a gofer does.
pub fn alarm(runsc: &Runsc) -> Arc<Alarm> {
    let stderr = std::io::stderr().as_fd().try_clone_to_owned().ok().map(File::from);
    Alarm::new(None, stderr, runsc.globals.value("log").and_then(crate::runsc::open_log))
}
