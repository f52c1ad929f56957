//! The only door to memory that another process can change.
//!
//! No slice of it is ever lent out: bytes are copied in and out, within checked bounds.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;

use super::{HUGE_PAGE, PAGE};

/// The `madvise` requests that keep the contents of a shared file.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Advice {
    /// Drops page-table entries; the file keeps its pages.
    Unmap = libc::MADV_DONTNEED,
    Huge = libc::MADV_HUGEPAGE,
    Small = libc::MADV_NOHUGEPAGE,
    /// Maps pages now, and fails where reading them would raise SIGBUS. Linux 5.14.
    Map = 22,
    /// Allocates pages now, and fails where touching them would raise SIGBUS. Linux 5.14.
    Populate = 23,
    /// Makes huge pages whatever the host's `shmem_enabled` says. Linux 6.1.
    Collapse = 25,
}

/// A writable shared mapping of a file's start, aligned for huge pages.
pub struct SharedMemory {
    reservation: *mut libc::c_void,
    start: *mut u8,
    len: usize,
    /// Set once part of the mapping no longer leads to the file.
    broken: AtomicBool,
}

// SAFETY: the mapping belongs to no thread, and is reached only by raw copies and atomics.
unsafe impl Send for SharedMemory {}
// SAFETY: as above; no method hands out a reference to plain bytes.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    pub fn map(file: &File, len: usize) -> io::Result<Self> {
        let reserved = len.checked_add(HUGE_PAGE).ok_or(Errno::ENOMEM)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let reservation = unsafe { libc::mmap(ptr::null_mut(), reserved, libc::PROT_NONE, flags, -1, 0) };
        if reservation == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let start = reservation.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        let memory = Self { reservation, start: start.cast(), len, broken: AtomicBool::new(false) };
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: aligning moved `start` by less than the spare huge page, so MAP_FIXED replaces
        // only our own reservation.
        let mapped = unsafe { libc::mmap(start, len, access, libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd(), 0) };
        if mapped == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(memory)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Callers check what a peer sends, so a span outside the mapping is a bug.
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "outside the mapping");
        self.start.wrapping_add(offset)
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.pointer(offset, bytes.len());
        // SAFETY: the source is in bounds, and no slice can point into the mapping. A racing
        // peer changes which bytes arrive, and any bytes are valid.
        unsafe { ptr::copy_nonoverlapping(source, bytes.as_mut_ptr(), bytes.len()) };
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.pointer(offset, bytes.len());
        // SAFETY: the target is in bounds and writable, and no slice can point into the mapping.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
    }

    /// `write` for a file that is not sealed against shrinking. After one failure, all fail.
    pub fn try_write(&self, offset: usize, bytes: &[u8]) -> Result<(), Errno> {
        let target = self.pointer(offset, bytes.len());
        // SAFETY: the span is inside our mapping, of which no slice is ever lent out.
        unsafe { super::bus_errors::guard(target, bytes.len(), &self.broken, || self.write(offset, bytes)) };
        if self.broken.load(SeqCst) { Err(Errno::EFAULT) } else { Ok(()) }
    }

    /// The same for `read`.
    pub fn try_read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Errno> {
        let source = self.pointer(offset, bytes.len());
        // SAFETY: the span is inside our mapping, of which no slice is ever lent out.
        unsafe { super::bus_errors::guard(source, bytes.len(), &self.broken, || self.read(offset, bytes)) };
        if self.broken.load(SeqCst) { Err(Errno::EFAULT) } else { Ok(()) }
    }

    /// Has the kernel write what it reads from `file`, so that a mapped file that has shrunk is an error and no signal.
    pub fn read_from(&self, file: &File, mut range: Range<usize>) -> Result<(), Errno> {
        while !range.is_empty() {
            // SAFETY: the span is inside our mapping, of which no slice is ever lent out.
            let count =
                unsafe { libc::read(file.as_raw_fd(), self.pointer(range.start, range.len()).cast(), range.len()) };
            range.start += Some(Errno::result(count)? as usize).filter(|count| *count > 0).ok_or(Errno::EIO)?;
        }
        Ok(())
    }

    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4), "unaligned word");
        // SAFETY: the word is aligned, in bounds and mapped for as long as `self` is borrowed.
        unsafe { AtomicU32::from_ptr(self.pointer(offset, 4).cast()) }
    }

    /// Applies to every page that the range touches.
    pub fn advise(&self, range: Range<usize>, advice: Advice) -> Result<(), Errno> {
        let start = range.start - range.start % PAGE;
        let len = range.end - start;
        // SAFETY: the range is ours, and no `Advice` changes what a shared mapping reads as.
        Errno::result(unsafe { libc::madvise(self.pointer(start, len).cast(), len, advice as i32) }).map(drop)
    }

    /// Sleeps while the word holds `expected`, at most for `limit`. May return early.
    pub fn wait(&self, offset: usize, expected: u32, limit: Duration) {
        let timeout = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the word and the timeout outlive the call, which only reads them.
        unsafe { libc::syscall(libc::SYS_futex, self.word(offset).as_ptr(), libc::FUTEX_WAIT, expected, &timeout) };
    }

    /// Wakes every waiter on the word, in any process.
    pub fn wake(&self, offset: usize) {
        // SAFETY: FUTEX_WAKE uses the address as a key and touches no memory.
        unsafe { libc::syscall(libc::SYS_futex, self.word(offset).as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` reserved, and nothing borrows from it any more.
        unsafe { libc::munmap(self.reservation, self.len + HUGE_PAGE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_into_a_truncated_file_is_an_error() {
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        file.set_len(8 * PAGE as u64).unwrap();
        let memory = SharedMemory::map(&file, 8 * PAGE).unwrap();
        memory.try_write(0, &[1; 8 * PAGE]).unwrap();
        file.set_len(PAGE as u64).unwrap();
        let zeros = File::open("/dev/zero").unwrap();
        assert_eq!([PAGE, 2 * PAGE].map(|end| memory.read_from(&zeros, 9..end)), [Ok(()), Err(Errno::EFAULT)]);
        assert_eq!(memory.try_write(7, &[2; 5 * PAGE]), Err(Errno::EFAULT));
        file.set_len(8 * PAGE as u64).unwrap();
        assert_eq!(memory.try_write(2 * PAGE, &[3; PAGE]), Err(Errno::EFAULT), "it would not reach the file");
    }
}
