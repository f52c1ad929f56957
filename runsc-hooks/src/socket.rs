//! Unix sockets with abstract names, whose messages are two words and at most one descriptor.

use core::mem::ManuallyDrop;

use crate::sys::{self, EINTR, Errno, File, O_CLOEXEC, number};

const UNIX: usize = 1;
const SEQUENCED_PACKETS: usize = 5;
const SOCKET_LEVEL: usize = 1;
const NO_SIGNAL: usize = 0x4000;
const CLOSE_RECEIVED_ON_EXEC: usize = 0x4000_0000;
/// The start of a `cmsghdr` with one descriptor: its length, and then its level and `SCM_RIGHTS`.
const ONE_DESCRIPTOR: [usize; 2] = [20, SOCKET_LEVEL | 1 << 32];

pub type Words = [u64; 2];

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

    pub fn pair() -> Result<[Self; 2], Errno> {
        let mut ends = [0u32; 2];
        // SAFETY: the kernel writes two descriptors.
        unsafe { sys::call(number::SOCKETPAIR, [UNIX, SEQUENCED_PACKETS | O_CLOEXEC, 0, ends.as_mut_ptr() as usize]) }?;
        Ok(ends.map(|end| Self(File(end as usize))))
    }

    /// Uses a descriptor that stays its owner's. None unless it is a socket of our kind.
    pub fn borrow(descriptor: usize) -> Option<ManuallyDrop<Self>> {
        const TYPE: usize = 3;
        let (mut kind, mut len) = (0u32, 4u32);
        let arguments = [descriptor, SOCKET_LEVEL, TYPE, &raw mut kind as usize, &raw mut len as usize];
        // SAFETY: the kernel writes within `kind` and `len`.
        unsafe { sys::call(number::GETSOCKOPT, arguments) }.ok()?;
        (kind as usize == SEQUENCED_PACKETS).then(|| ManuallyDrop::new(Self(File(descriptor))))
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

    fn transfer(&self, operation: usize, flags: usize, words: &mut Words, control: &mut [usize]) -> Option<()> {
        let part = [words.as_mut_ptr() as usize, size_of::<Words>()];
        let control_address = if control.is_empty() { 0 } else { control.as_mut_ptr() as usize };
        let mut header = [0, 0, part.as_ptr() as usize, 1, control_address, size_of_val(control), 0];
        // SAFETY: that is a `msghdr`, whose buffers are borrowed.
        (unsafe { call_through_signals(operation, [self.0.0, header.as_mut_ptr() as usize, flags]) } == Ok(part[1]))
            .then_some(())
    }

    pub fn send(&self, mut words: Words, file: Option<&File>) -> Option<()> {
        let mut control = file.map(|file| [ONE_DESCRIPTOR[0], ONE_DESCRIPTOR[1], file.0]);
        self.transfer(number::SENDMSG, NO_SIGNAL, &mut words, control.as_mut().map_or(&mut [], |control| control))
    }

    /// None once the other side has hung up.
    pub fn receive(&self) -> Option<(Words, Option<File>)> {
        let (mut words, mut control) = ([0; 2], [0; 3]);
        let outcome = self.transfer(number::RECVMSG, CLOSE_RECEIVED_ON_EXEC, &mut words, &mut control);
        let file = (control[..2] == ONE_DESCRIPTOR).then(|| File(control[2] as u32 as usize));
        outcome.map(|()| (words, file))
    }

    pub fn receive_file(&self) -> Option<(Words, File)> {
        self.receive().and_then(|(words, file)| Some((words, file?)))
    }
}
