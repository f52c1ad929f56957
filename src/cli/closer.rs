//! The last close of the GPU's devices takes the driver a sixth of a second. A helper spends that, after our exit.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::context::Context;
use crate::sys::{cuda, descriptors};

/// Our `argv[0]` in that role.
pub const NAME: &str = "runsnap-gpu-closer";

/// For the end of the command. Its contexts, and so its GPU memory, are gone by then.
pub fn leave_gpu_to_helper(context: &Context) -> Result<()> {
    let devices = cuda::open_devices();
    if !devices.is_empty() {
        let (ours, theirs) = UnixStream::pair()?;
        descriptors::send(&ours, &[0], &Vec::from_iter(devices.iter().map(AsFd::as_fd)))?;
        let mut helper = Command::new(context.settings().program());
        helper.arg0(NAME).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        std::mem::forget(ours);
    }
    Ok(())
}

/// The descriptors stay unread in the socket, until the command has hung up.
pub fn run() -> Result<()> {
    Ok(poll(&mut [PollFd::new(std::io::stdin().as_fd(), PollFlags::empty())], PollTimeout::NONE).map(drop)?)
}
