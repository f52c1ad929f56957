//! The host's FIFOs that a sandbox has open under `--host-fifo=open`.
//!
//! The sentry is written for descriptors that do not block, but opens these so that they do. A pause
//! then waits for a task that reads one, and a save for the writer to close it.

use std::fs;
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;

use super::host_files::SENTRY_ROOT;
use crate::sys::process::{ExitWatch, signal_thread};

/// Makes them all non-blocking, for good.
fn unblock(sentry_pid: i32) -> Result<()> {
    for entry in fs::read_dir(format!("/proc/{sentry_pid}/fd"))?.flatten() {
        let path = fs::read_link(entry.path()).unwrap_or_default();
        let Ok(name) = path.strip_prefix(SENTRY_ROOT) else { continue };
        if entry.path().metadata().is_ok_and(|metadata| metadata.file_type().is_fifo()) {
            unblock_one(sentry_pid, entry.file_name().to_string_lossy().parse()?).with_context(|| {
                format!(
                    "the workload has the host's FIFO /{} open, which would freeze it in a save; have it close that",
                    name.display()
                )
            })?;
        }
    }
    Ok(())
}

fn unblock_one(sentry_pid: i32, number: i32) -> Result<()> {
    let fifo = match ExitWatch::new(sentry_pid)?.copy_descriptor(number) {
        Err(nix::Error::EBADF) => return Ok(()),
        other => other?,
    };
    let flags = OFlag::from_bits_retain(fcntl(&fifo, FcntlArg::F_GETFL)?);
    if flags.intersects(OFlag::O_PATH | OFlag::O_NONBLOCK) || !nix::sys::stat::fstat(&fifo).is_ok_and(is_fifo) {
        return Ok(());
    }
    fcntl(&fifo, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    for thread in fs::read_dir(format!("/proc/{sentry_pid}/task"))?.flatten() {
        let call = fs::read_to_string(thread.path().join("syscall")).unwrap_or_default();
        if call.split(' ').nth(1) == Some(&format!("{number:#x}")) {
            // Go takes this signal at any time, and the kernel then makes the call again.
            signal_thread(sentry_pid, thread.file_name().to_string_lossy().parse()?, Signal::SIGURG);
        }
    }
    Ok(())
}

fn is_fifo(metadata: nix::sys::stat::FileStat) -> bool {
    metadata.st_mode & nix::libc::S_IFMT == nix::libc::S_IFIFO
}

/// Only a sandbox that was started with `--host-fifo=open` can have one.
pub fn unblock_if_any(sentry_pid: i32) -> Result<()> {
    let may_have_any = super::sandbox_settings::flags_of_sandbox(sentry_pid)
        .is_some_and(|flags| flags.value("host-fifo") == Some("open".as_ref()));
    if may_have_any { unblock(sentry_pid) } else { Ok(()) }
}
