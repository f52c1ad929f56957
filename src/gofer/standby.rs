//! Seeing the sentry through the opening of a save if the command that serves it dies.
//!
//! The sentry crashes, and the workload with it, if the registration of a buffered file or the
//! Open of `pages.img` fails. A failure at any later step only fails the save. So the gofer keeps
//! the socket that it has handed over until those calls are answered, and if need be answers them.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;

use super::flipcall::Window;
use super::server::open_result;
use super::urpc::Connection;
use super::{Limits, PAGES_FILE};
use crate::sys::{PAGE, descriptors};

const LIMITS: Limits = Limits { io_bytes: PAGE as u32, ranges: 1, parallel: 1 };
/// After this, the sentry is taken to be waiting for the answer to a call that died with the command.
const SILENCE: Duration = Duration::from_secs(1);
/// Three Opens and two registrations.
const OPENING_CALLS: usize = 5;

/// The command sends one byte when the opening is over.
pub fn hand_over(sentry: &UnixStream, mut command: &UnixStream) -> Result<()> {
    descriptors::send(command, &[0], &[sentry.as_fd()])?;
    if command.read_exact(&mut [0]).is_ok() {
        return Ok(());
    }
    sentry.set_read_timeout(Some(SILENCE))?;
    let (mut connection, mut was_silent) = (Connection::new(sentry), false);
    for _ in 0..OPENING_CALLS {
        let is_last = match connection.receive() {
            Ok(Some(call)) => call.arg.get().contains(PAGES_FILE),
            Err(_) if !std::mem::replace(&mut was_silent, true) => false,
            _ => break,
        };
        // This answers either kind of call, and the first write to the window fails.
        let (window, file) = Window::create(LIMITS.datagram_capacity())?;
        window.shut_down();
        connection.succeed(open_result(0, LIMITS, &window), &[file.as_fd()])?;
        if is_last {
            break;
        }
    }
    Ok(())
}
