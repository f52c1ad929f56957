//! Locks on a file or on ranges of it. They belong to the open file, and end with its process, however that ends.
//!
//! A lock that fails is not held, and says nothing of who else is there. So that is an error.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};

fn describe(kind: i32, range: &Range<u64>) -> libc::flock {
    let (l_start, l_len) = (range.start as i64, (range.end - range.start) as i64);
    libc::flock { l_type: kind as i16, l_whence: 0, l_start, l_len, l_pid: 0 }
}

/// False if somebody else has a lock there.
fn try_set(file: &File, kind: i32, range: &Range<u64>) -> io::Result<bool> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&describe(kind, range))) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        outcome => Ok(outcome.map(|_| true)?),
    }
}

pub fn try_lock(file: &File, range: &Range<u64>) -> io::Result<bool> {
    try_set(file, F_WRLCK, range)
}

pub fn try_share(file: &File, range: &Range<u64>) -> io::Result<bool> {
    try_set(file, F_RDLCK, range)
}

pub fn unlock(file: &File, range: &Range<u64>) {
    let _ = try_set(file, F_UNLCK, range);
}

/// By `flock`, which does not meet the locks on ranges. NFS needs the file open for writing.
pub fn try_lock_whole(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(io::Error::other(format!("its file system gives no lock ({error})"))),
    }
}

/// The start of any one lock that somebody else has in the range.
pub fn other_holder(file: &File, range: &Range<u64>) -> Option<u64> {
    let mut conflict = describe(F_WRLCK, range);
    let found = !range.is_empty()
        && fcntl(file, FcntlArg::F_OFD_GETLK(&mut conflict)).is_ok()
        && conflict.l_type != F_UNLCK as i16;
    found.then_some(conflict.l_start as u64)
}
