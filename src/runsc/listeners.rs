//! The addresses on which a sandbox's workload waits for others.

use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::fcntl::{OFlag, open};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;

use super::Runsc;
use super::flags::Flags;
use crate::sys::files::path_of;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sockets"));

/// For TCP and UDP. The container has to be running.
pub async fn of(runsc: &Runsc, id: &str) -> Result<Vec<SocketAddr>> {
    let mut file = File::from(memfd_create("sockets", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(PROGRAM)?;
    // runsc inherits it, and wants it read-only.
    let program = open(&path_of(&file), OFlag::O_RDONLY, Mode::empty())?;
    let flags = Flags::default().with("exec-fd", program.as_raw_fd().to_string()).with("cwd", "/");
    let mut command = runsc.without_log().command("exec", &flags, id);
    command.arg("runsnap-sockets");
    Ok(String::from_utf8_lossy(&runsc.run(command).await?).lines().filter_map(listener_in).collect())
}

/// A line of `/proc/net/tcp` or its relatives, for a socket that has a port and no peer.
pub fn listener_in(line: &str) -> Option<SocketAddr> {
    let mut addresses = line.split_whitespace().skip(1).map(|field| {
        let (address, port) = field.split_once(':')?;
        let words = address.as_bytes().chunks(8).map(|word| u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok());
        let bytes = Vec::from_iter(words.collect::<Option<Vec<_>>>()?.into_iter().flat_map(u32::to_le_bytes));
        let address =
            <[u8; 4]>::try_from(&*bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
        Some(SocketAddr::new(address.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
    });
    let (own, peer) = (addresses.next()??, addresses.next()??);
    (own.port() != 0 && peer.port() == 0).then_some(own)
}
