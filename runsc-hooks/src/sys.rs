//! System calls, made directly so that they work on any libc and leave `errno` alone.

use core::arch::asm;
use core::ffi::CStr;
use core::fmt::{self, Write};
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use core::time::Duration;

use crate::control::{self, FileName, Header};

pub const PAGE: usize = 4096;

pub type Errno = i32;
pub const EINTR: Errno = 4;
pub const ENOMEM: Errno = 12;
const ENAMETOOLONG: Errno = 36;
pub const ENOSYS: Errno = 38;

pub const O_RDONLY: usize = 0;
pub const O_RDWR: usize = 2;
pub const O_CREAT: usize = 0o100;
pub const O_TRUNC: usize = 0o1000;
pub const O_CLOEXEC: usize = 0o2000000;

pub const PROT_READ_WRITE: usize = 3;
pub const MAP_SHARED: usize = 1;
pub const MAP_PRIVATE: usize = 2;
pub const MAP_FIXED: usize = 0x10;
pub const MAP_ANONYMOUS: usize = 0x20;
pub const MAP_NORESERVE: usize = 0x4000;
pub const MAP_POPULATE: usize = 0x8000;
pub const MADV_DONTNEED: usize = 4;
pub const MADV_DONTFORK: usize = 10;
pub const MADV_HUGEPAGE: usize = 14;

pub mod number {
    pub const READ: usize = 0;
    pub const WRITE: usize = 1;
    pub const OPEN: usize = 2;
    pub const CLOSE: usize = 3;
    pub const LSEEK: usize = 8;
    pub const MMAP: usize = 9;
    pub const MPROTECT: usize = 10;
    pub const MUNMAP: usize = 11;
    pub const SIGPROCMASK: usize = 14;
    pub const PREAD: usize = 17;
    pub const ACCESS: usize = 21;
    pub const SCHED_YIELD: usize = 24;
    pub const MREMAP: usize = 25;
    pub const MADVISE: usize = 28;
    pub const NANOSLEEP: usize = 35;
    pub const GETPID: usize = 39;
    pub const SOCKET: usize = 41;
    pub const CONNECT: usize = 42;
    pub const SENDMSG: usize = 46;
    pub const RECVMSG: usize = 47;
    pub const BIND: usize = 49;
    pub const LISTEN: usize = 50;
    pub const SOCKETPAIR: usize = 53;
    pub const SETSOCKOPT: usize = 54;
    pub const GETSOCKOPT: usize = 55;
    pub const WAIT4: usize = 61;
    pub const KILL: usize = 62;
    pub const FLOCK: usize = 73;
    pub const FTRUNCATE: usize = 77;
    pub const UNLINK: usize = 87;
    pub const READLINK: usize = 89;
    pub const PTRACE: usize = 101;
    pub const SIGTIMEDWAIT: usize = 128;
    pub const PRCTL: usize = 157;
    pub const GETTID: usize = 186;
    pub const FUTEX: usize = 202;
    pub const SCHED_SETAFFINITY: usize = 203;
    pub const SCHED_GETAFFINITY: usize = 204;
    pub const GETDENTS64: usize = 217;
    pub const CLOCK_GETTIME: usize = 228;
    pub const EXIT_GROUP: usize = 231;
    pub const EPOLL_WAIT: usize = 232;
    pub const EPOLL_CTL: usize = 233;
    pub const TGKILL: usize = 234;
    pub const MBIND: usize = 237;
    pub const FALLOCATE: usize = 285;
    pub const ACCEPT4: usize = 288;
    pub const EPOLL_CREATE1: usize = 291;
    pub const PRLIMIT: usize = 302;
    pub const PROCESS_VM_READV: usize = 310;
    pub const PROCESS_VM_WRITEV: usize = 311;
    pub const GETRANDOM: usize = 318;
    pub const MEMFD_CREATE: usize = 319;
}

/// # Safety
/// The arguments must be valid for that call, and its effects on memory must be intended.
pub unsafe fn call<const N: usize>(number: usize, arguments: [usize; N]) -> Result<usize, Errno> {
    let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: this is the kernel's calling convention; the rest is the caller's promise.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") at(0), in("rsi") at(1), in("rdx") at(2),
             in("r10") at(3), in("r8") at(4), in("r9") at(5), lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    if (-4095..0).contains(&result) { Err(-result as Errno) } else { Ok(result as usize) }
}

pub fn pid() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { call(number::GETPID, []) }.unwrap_or(0) as u64
}

pub fn thread_id() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { call(number::GETTID, []) }.unwrap_or(0) as u64
}

pub fn kill(pid: u64) {
    // SAFETY: takes only integers.
    let _ = unsafe { call(number::KILL, [pid as usize, 9]) };
}

pub fn exit(status: u8) -> ! {
    loop {
        // SAFETY: takes only an integer.
        let _ = unsafe { call(number::EXIT_GROUP, [status.into()]) };
    }
}

pub fn sleep(time: Duration) {
    let time = [time.as_secs(), time.subsec_nanos().into()];
    // SAFETY: the kernel reads a timespec, which `time` is.
    let _ = unsafe { call(number::NANOSLEEP, [time.as_ptr() as usize]) };
}

/// Whether `is_done` became true before we had slept for `limit`. A sleep lasts about a millisecond
/// under gVisor, longer than most answers take, so it begins by yielding.
pub fn poll_until(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    const YIELDS: u128 = 1000;
    let wait = |round| match round {
        // SAFETY: takes no arguments.
        0..YIELDS => _ = unsafe { call(number::SCHED_YIELD, []) },
        _ => sleep(Duration::from_millis(1)),
    };
    (0..YIELDS + limit.as_millis()).any(|round| {
        is_done() || {
            wait(round);
            false
        }
    })
}

pub fn signal_thread(pid: u64, thread: u64, signal: usize) -> bool {
    // SAFETY: takes only integers.
    unsafe { call(number::TGKILL, [pid as usize, thread as usize, signal]) }.is_ok()
}

pub fn random() -> Option<u64> {
    let mut value = 0;
    // SAFETY: the kernel writes within `value`.
    (unsafe { call(number::GETRANDOM, [&raw mut value as usize, 8, 0]) } == Ok(8)).then_some(value)
}

/// Unix time, which the host shares. For records only: a deadline counts its own sleeps, so
/// that it does not run out while the sandbox is paused.
pub fn nanoseconds() -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: the kernel writes a timespec, which `time` is.
    let _ = unsafe { call(number::CLOCK_GETTIME, [0, time.as_mut_ptr() as usize]) };
    time[0] * 1_000_000_000 + time[1]
}

pub fn write_all(descriptor: usize, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        // SAFETY: the kernel reads within `bytes`.
        match unsafe { call(number::WRITE, [descriptor, bytes.as_ptr() as usize, bytes.len()]) } {
            Ok(count @ 1..) => bytes = &bytes[count..],
            Err(EINTR) => {}
            _ => return,
        }
    }
}

pub fn is_readable(path: &CStr) -> bool {
    const READ: usize = 4;
    // SAFETY: the path is NUL-terminated.
    unsafe { call(number::ACCESS, [path.as_ptr() as usize, READ]) }.is_ok()
}

/// A NUL-terminated path, formatted without allocating.
pub struct Path {
    bytes: [u8; 512],
    len: usize,
}

impl Path {
    pub fn new(text: fmt::Arguments) -> Result<Self, Errno> {
        let mut path = Self { bytes: [0; 512], len: 0 };
        path.write_fmt(text).map(|()| path).map_err(|_| ENAMETOOLONG)
    }

    pub fn address(&self) -> usize {
        self.bytes.as_ptr() as usize
    }
}

impl Write for Path {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = self.len + text.len();
        self.bytes[..511].get_mut(self.len..end).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.len = end;
        Ok(())
    }
}

pub struct File(pub usize);

impl File {
    pub fn open(path: fmt::Arguments, flags: usize) -> Result<Self, Errno> {
        let path = Path::new(path)?;
        // SAFETY: the path is NUL-terminated.
        unsafe { call(number::OPEN, [path.address(), flags | O_CLOEXEC, 0o600]) }.map(Self)
    }

    pub fn in_exchange(name: FileName, flags: usize) -> Result<Self, Errno> {
        Self::open(format_args!("{}/{name}", control::EXCHANGE_DIRECTORY), flags)
    }

    /// Zeros.
    pub fn in_memory(name: &CStr, len: usize) -> Result<Self, Errno> {
        const CLOSE_ON_EXEC: usize = 1;
        // SAFETY: the name is NUL-terminated, and the rest are integers.
        unsafe {
            let file = Self(call(number::MEMFD_CREATE, [name.as_ptr() as usize, CLOSE_ON_EXEC])?);
            call(number::FTRUNCATE, [file.0, len]).map(|_| file)
        }
    }

    /// Leaves it open, and returns its number.
    pub fn leak(self) -> usize {
        core::mem::ManuallyDrop::new(self).0
    }

    pub fn allocate(&self, offset: usize, len: usize) {
        // SAFETY: takes only integers.
        let _ = unsafe { call(number::FALLOCATE, [self.0, 0, offset, len]) };
    }

    pub fn holds_at_least(&self, bytes: usize) -> bool {
        // SAFETY: takes only integers.
        unsafe { call(number::LSEEK, [self.0, 0, 2]) }.is_ok_and(|len| len >= bytes)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { call(number::CLOSE, [self.0]) };
    }
}

/// Memory that we mapped. It is unmapped when dropped.
pub struct Mapping {
    pub address: usize,
    pub len: usize,
}

impl Mapping {
    pub fn new(len: usize, protection: usize, flags: usize, file: Option<&File>) -> Result<Self, Errno> {
        let descriptor = file.map_or(usize::MAX, |file| file.0);
        // SAFETY: without MAP_FIXED a new mapping disturbs nothing.
        let address = unsafe { call(number::MMAP, [0, len, protection, flags & !MAP_FIXED, descriptor, 0]) }?;
        Ok(Self { address, len })
    }

    /// Inaccessible addresses that start at a multiple of `alignment`.
    pub fn reserve(len: usize, alignment: usize) -> Result<Self, Errno> {
        let len = len.checked_next_multiple_of(PAGE).ok_or(ENOMEM)?;
        let padded = len.checked_add(alignment).ok_or(ENOMEM)?;
        let whole = Self::new(padded, 0, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, None)?.leak();
        let address = whole.next_multiple_of(alignment);
        drop(Self { address: whole, len: address - whole });
        drop(Self { address: address + len, len: whole + padded - (address + len) });
        Ok(Self { address, len })
    }

    /// Leaves it mapped, and returns its address.
    pub fn leak(self) -> usize {
        core::mem::ManuallyDrop::new(self).address
    }

    /// A forked child that kept one of our files mapped would tie its snapshots to that file.
    pub fn keep_from_children(&self) {
        // SAFETY: changes nothing in this process.
        let _ = unsafe { call(number::MADVISE, [self.address, self.len, MADV_DONTFORK]) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and borrows of it have ended.
        let _ = unsafe { call(number::MUNMAP, [self.address, self.len]) };
    }
}

/// Mapped words that others may change at any time.
pub struct SharedWords(Mapping);

impl SharedWords {
    /// Zeroed, and shared with forked children unless they are kept from them.
    pub fn anonymous(count: usize) -> Result<Self, Errno> {
        Mapping::new(8 * count, PROT_READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, None).map(Self)
    }

    /// The control file, if it exists and has our version.
    pub fn control(token: u64) -> Option<Self> {
        let file = File::in_exchange(FileName { token, slot: None }, O_RDWR).ok()?;
        file.holds_at_least(control::BYTES).then_some(())?;
        let words = Self(Mapping::new(control::BYTES, PROT_READ_WRITE, MAP_SHARED, Some(&file)).ok()?);
        words.0.keep_from_children();
        (words.get(Header::Version.word()) == control::VERSION).then_some(words)
    }

    pub fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.len / 8);
        // SAFETY: the word is aligned, writable and mapped for as long as `self` is borrowed.
        unsafe { AtomicU64::from_ptr((self.0.address + 8 * index) as *mut u64) }
    }

    pub fn get(&self, index: usize) -> u64 {
        self.word(index).load(SeqCst)
    }

    pub fn set(&self, index: usize, value: u64) {
        self.word(index).store(value, SeqCst);
    }

    /// Waits on the control file until the first `bytes` of a slot's buffer are verified.
    /// False if the host has failed, or has shown no sign of life for ten seconds.
    pub fn await_ready(&self, slot: usize, bytes: u64, mut on_wait: impl FnMut()) -> bool {
        const POLL: Duration = Duration::from_micros(500);
        const MAX_POLLS: u32 = 20_000;
        let (mut heartbeat, mut silent_polls) = (0, 0);
        while control::ready_bytes(self.get(control::Slot::Ready.word(slot))) < bytes {
            let beat = self.get(Header::Heartbeat.word());
            silent_polls = if beat == heartbeat { silent_polls + 1 } else { 0 };
            heartbeat = beat;
            if silent_polls > MAX_POLLS || self.get(Header::Failed.word()) != 0 {
                return false;
            }
            on_wait();
            sleep(POLL);
        }
        true
    }
}
