//! Locks on ranges of a file. They belong to the open file, and end with its process, however that ends.

use std::fs::File;
use std::ops::Range;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};

fn describe(kind: i32, range: &Range<u64>) -> libc::flock {
    let (l_start, l_len) = (range.start as i64, (range.end - range.start) as i64);
    libc::flock { l_type: kind as i16, l_whence: 0, l_start, l_len, l_pid: 0 }
}

/// False only if somebody else has a lock there. Where there are no locks, everybody is alone.
fn try_set(file: &File, kind: i32, range: &Range<u64>) -> bool {
    !matches!(fcntl(file, FcntlArg::F_OFD_SETLK(&describe(kind, range))), Err(Errno::EAGAIN | Errno::EACCES))
}

pub fn try_lock(file: &File, range: &Range<u64>) -> bool {
    try_set(file, F_WRLCK, range)
}

pub fn try_share(file: &File, range: &Range<u64>) -> bool {
    try_set(file, F_RDLCK, range)
}

pub fn unlock(file: &File, range: &Range<u64>) {
    try_set(file, F_UNLCK, range);
}

/// The start of any one lock that somebody else has in the range.
pub fn other_holder(file: &File, range: &Range<u64>) -> Option<u64> {
    let mut conflict = describe(F_WRLCK, range);
    let found = !range.is_empty()
        && fcntl(file, FcntlArg::F_OFD_GETLK(&mut conflict)).is_ok()
        && conflict.l_type != F_UNLCK as i16;
    found.then_some(conflict.l_start as u64)
}
