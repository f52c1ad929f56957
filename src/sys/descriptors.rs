//! Taking ownership of file descriptors that arrive from another process.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The kernel's own limit for one message, so that control data is never truncated.
const MAX_PASSED: usize = 253;

/// Duplicates a descriptor that the parent process left open.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: F_DUPFD_CLOEXEC touches no memory, and fails with EBADF on a closed number.
    let copy = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the kernel has just created `copy`, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

pub struct Received {
    /// Zero at the end of the file.
    pub count: usize,
    pub passed: Vec<OwnedFd>,
    /// Known if the socket had `SO_PASSCRED` set when the bytes were sent.
    pub sender: Option<i32>,
}

pub fn receive(socket: &impl AsRawFd, bytes: &mut [u8]) -> io::Result<Received> {
    let mut control = nix::cmsg_space!([RawFd; MAX_PASSED], libc::ucred);
    let mut slices = [IoSliceMut::new(bytes)];
    loop {
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = match recvmsg::<()>(socket.as_raw_fd(), &mut slices, Some(&mut control), flags) {
            Err(Errno::EINTR) => continue,
            other => other?,
        };
        let mut received = Received { count: message.bytes, passed: Vec::new(), sender: None };
        for item in message.cmsgs()? {
            match item {
                ControlMessageOwned::ScmRights(numbers) => {
                    // SAFETY: this call installed the descriptors, and each is listed once.
                    received.passed.extend(numbers.into_iter().map(|n| unsafe { OwnedFd::from_raw_fd(n) }));
                }
                ControlMessageOwned::ScmCredentials(peer) => received.sender = Some(peer.pid()).filter(|pid| *pid > 0),
                _ => {}
            }
        }
        return Ok(received);
    }
}

/// Writes all of `bytes`, with the descriptors attached to the first.
pub fn send(mut socket: &UnixStream, bytes: &[u8], passed: &[BorrowedFd]) -> io::Result<()> {
    let numbers: Vec<RawFd> = passed.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&numbers)];
    let control = if numbers.is_empty() { &[][..] } else { &rights };
    loop {
        match sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], control, MsgFlags::MSG_NOSIGNAL, None) {
            Err(Errno::EINTR) => {}
            sent => return socket.write_all(&bytes[sent?..]),
        }
    }
}
