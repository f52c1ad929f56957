//! Unix sockets with abstract names, whose messages are one word and at most one descriptor.

use crate::sys::{self, EINTR, Errno, File, O_CLOEXEC, number};

const UNIX: usize = 1;
const SEQUENCED_PACKETS: usize = 5;
const SOCKET_LEVEL: usize = 1;
const NO_SIGNAL: usize = 0x4000;
const CLOSE_RECEIVED_ON_EXEC: usize = 0x4000_0000;
/// The start of a `cmsghdr` with one descriptor: its length, and then its level and `SCM_RIGHTS`.
const ONE_DESCRIPTOR: [usize; 2] = [20, SOCKET_LEVEL | 1 << 32];

pub struct Socket(pub File);

/// # Safety
/// As for `sys::call`.
unsafe fn call_through_signals<const N: usize>(number: usize, arguments: [usize; N]) -> Result<usize, Errno> {
    loop {
        // SAFETY: the caller's promise.
        match unsafe { sys::call(number, arguments) } {
            Err(EINTR) => {}
            outcome => return outcome,
        }
    }
}

impl Socket {
    /// `operation` is `BIND` or `CONNECT`.
    fn at(name: u64, operation: usize) -> Result<Self, Errno> {
        let mut address = *b"\x01\0\0runsnap-ipc-00000000";
        let at = address.len() - 8;
        address[at..].copy_from_slice(&name.to_ne_bytes());
        // SAFETY: the kernel reads within the address.
        unsafe {
            let socket = Self(File(sys::call(number::SOCKET, [UNIX, SEQUENCED_PACKETS | O_CLOEXEC, 0])?));
            call_through_signals(operation, [socket.0.0, address.as_ptr() as usize, address.len()]).map(|_| socket)
        }
    }

    pub fn listen(name: u64) -> Result<Self, Errno> {
        let socket = Self::at(name, number::BIND)?;
        // SAFETY: takes only integers.
        unsafe { sys::call(number::LISTEN, [socket.0.0, 128]) }.map(|_| socket)
    }

    pub fn connect(name: u64) -> Result<Self, Errno> {
        Self::at(name, number::CONNECT)
    }

    pub fn accept(listener: usize) -> Result<Self, Errno> {
        // SAFETY: with null pointers the kernel writes nothing.
        unsafe { call_through_signals(number::ACCEPT4, [listener, 0, 0, O_CLOEXEC]) }.map(|number| Self(File(number)))
    }

    pub fn receive_for_at_most(&self, seconds: usize) {
        const RECEIVE_TIMEOUT: usize = 20;
        let time = [seconds, 0];
        // SAFETY: the kernel reads a timeval, which `time` is.
        let _ = unsafe {
            sys::call(number::SETSOCKOPT, [self.0.0, SOCKET_LEVEL, RECEIVE_TIMEOUT, time.as_ptr() as usize, 16])
        };
    }

    fn transfer(&self, operation: usize, flags: usize, word: &mut u64, control: &mut [usize]) -> Option<()> {
        let part = [core::ptr::from_mut(word) as usize, 8];
        let control_address = if control.is_empty() { 0 } else { control.as_mut_ptr() as usize };
        let mut header = [0, 0, part.as_ptr() as usize, 1, control_address, size_of_val(control), 0];
        // SAFETY: that is a `msghdr`, whose buffers are borrowed.
        (unsafe { call_through_signals(operation, [self.0.0, header.as_mut_ptr() as usize, flags]) } == Ok(8))
            .then_some(())
    }

    pub fn send(&self, mut word: u64, file: Option<&File>) -> Option<()> {
        let mut control = file.map(|file| [ONE_DESCRIPTOR[0], ONE_DESCRIPTOR[1], file.0]);
        self.transfer(number::SENDMSG, NO_SIGNAL, &mut word, control.as_mut().map_or(&mut [], |control| control))
    }

    pub fn receive_word(&self) -> Option<u64> {
        let mut word = 0;
        self.transfer(number::RECVMSG, 0, &mut word, &mut []).map(|()| word)
    }

    pub fn receive_file(&self) -> Option<File> {
        let mut control = [0; 3];
        self.transfer(number::RECVMSG, CLOSE_RECEIVED_ON_EXEC, &mut 0, &mut control)?;
        (control[..2] == ONE_DESCRIPTOR).then(|| File(control[2] as u32 as usize))
    }
}
