//! Making a socket drop all that arrives for it.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc::{self, SO_ATTACH_FILTER, SO_DETACH_FILTER, SOL_SOCKET};
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage, getsockname};

pub fn is_packet_socket(socket: &OwnedFd) -> bool {
    getsockname::<SockaddrStorage>(socket.as_raw_fd()).is_ok_and(|name| name.family() == Some(AddressFamily::Packet))
}

pub fn set_dropping(socket: &OwnedFd, is_dropping: bool) -> nix::Result<()> {
    let mut keep_nothing = libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut keep_nothing };
    let (option, len) = (if is_dropping { SO_ATTACH_FILTER } else { SO_DETACH_FILTER }, size_of_val(&program) as u32);
    // SAFETY: the kernel copies the program and its one instruction during the call.
    match Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), SOL_SOCKET, option, (&raw const program).cast(), len)
    }) {
        Err(Errno::ENOENT) if !is_dropping => Ok(()),
        outcome => outcome.map(drop),
    }
}
