//! flipcall: a shared window that client and server take turns to own.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::sys::PAGE;
use crate::sys::shared_memory::SharedMemory;

const STATE: usize = 0;
const LENGTH: usize = 4;
const DATAGRAM: usize = 16;

const CLIENT_ACTIVE: u32 = 0;
const SERVER_ACTIVE: u32 = 1;
const SHUT_DOWN: u32 = 2;

/// The client can overwrite the state word, so a wait also looks at our own flag this often.
const RECHECK: Duration = Duration::from_millis(500);

pub struct Window {
    memory: SharedMemory,
    closed: AtomicBool,
}

impl Window {
    /// Also returns the file for the client, sealed so that it cannot shrink under us.
    pub fn create(datagram_capacity: usize) -> io::Result<(Self, File)> {
        let len = (DATAGRAM + datagram_capacity).next_multiple_of(PAGE);
        let file = File::from(memfd_create("runsnap-window", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_len(len as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        Ok((Self { memory: SharedMemory::map(&file, len)?, closed: AtomicBool::new(false) }, file))
    }

    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Waits for our turn and returns the length field. None after a shutdown.
    pub fn receive(&self) -> Option<u32> {
        while !self.closed.load(SeqCst) {
            match self.memory.word(STATE).load(SeqCst) {
                SERVER_ACTIVE => return Some(self.memory.word(LENGTH).load(SeqCst)),
                CLIENT_ACTIVE => self.memory.wait(STATE, CLIENT_ACTIVE, RECHECK),
                _ => break,
            }
        }
        None
    }

    /// Copies out part of the datagram, so that the client cannot change it once it is checked.
    /// False if the part lies outside the window.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> bool {
        let inside = DATAGRAM + offset + bytes.len() <= self.len();
        if inside {
            self.memory.read(DATAGRAM + offset, bytes);
        }
        inside
    }

    /// Gives the turn to the client.
    pub fn send(&self, datagram: &[u8], length_field: u32) {
        self.memory.write(DATAGRAM, datagram);
        self.memory.word(LENGTH).store(length_field, SeqCst);
        // If this fails the client has shut down, which the next `receive` sees.
        let _ = self.memory.word(STATE).compare_exchange(SERVER_ACTIVE, CLIENT_ACTIVE, SeqCst, SeqCst);
        self.memory.wake(STATE);
    }

    pub fn shut_down(&self) {
        self.closed.store(true, SeqCst);
        self.memory.word(STATE).store(SHUT_DOWN, SeqCst);
        self.memory.wake(STATE);
    }
}
