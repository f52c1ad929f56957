//! Filters for packet sockets, in the kernel's classic BPF.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc::{self, SO_ATTACH_FILTER, SO_DETACH_FILTER, SOL_SOCKET, sock_filter};
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage, getsockname};

pub const KEEP_NOTHING: [sock_filter; 1] = [sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 }];

pub fn is_packet_socket(socket: &OwnedFd) -> bool {
    getsockname::<SockaddrStorage>(socket.as_raw_fd()).is_ok_and(|name| name.family() == Some(AddressFamily::Packet))
}

/// In the place of any earlier one.
pub fn set(socket: &OwnedFd, filter: Option<&[sock_filter]>) -> nix::Result<()> {
    let instructions = filter.unwrap_or_default();
    let program = libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_ptr().cast_mut() };
    let (option, len) =
        (if filter.is_some() { SO_ATTACH_FILTER } else { SO_DETACH_FILTER }, size_of_val(&program) as u32);
    // SAFETY: the kernel only copies the program and its instructions, during the call.
    match Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), SOL_SOCKET, option, (&raw const program).cast(), len)
    }) {
        Err(Errno::ENOENT) if filter.is_none() => Ok(()),
        outcome => outcome.map(drop),
    }
}
