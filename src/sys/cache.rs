//! What the page cache holds of a file, and who else reads it.

use std::fs::File;
use std::io;

use nix::fcntl::{FcntlArg, PosixFadviseAdvice, fcntl, posix_fadvise};
use nix::libc;

use super::PAGE;

const SAMPLES: usize = 16;

pub fn evict(file: &File) -> io::Result<()> {
    Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}

/// The share of a sample of the file's pages that is cached. Looking loads nothing.
pub fn cached_share(file: &File) -> f64 {
    // SAFETY: the mapping is never read, so a file that changes cannot affect us.
    let Ok(mapping) = (unsafe { memmap2::Mmap::map(file) }) else { return 0.0 };
    let is_cached = |sample: &usize| {
        let (page, mut resident) = (mapping.len() / PAGE * (2 * sample + 1) / (2 * SAMPLES), 0u8);
        // SAFETY: for one page the kernel writes one byte, and it checks the address itself.
        unsafe { libc::mincore(mapping.as_ptr().wrapping_add(page * PAGE) as *mut _, PAGE, &mut resident) };
        resident & 1 != 0
    };
    (0..SAMPLES).filter(is_cached).count() as f64 / SAMPLES as f64
}

/// A read lock that only says "I am reading this". It ends with its process, however that ends.
pub struct Readership(File);

fn whole_file(kind: i32) -> libc::flock {
    libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

impl Readership {
    pub fn join(file: File) -> Self {
        // Without locks on this file system, every reader believes that it is alone.
        let _ = fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file(libc::F_RDLCK)));
        Self(file)
    }

    pub fn has_others(&self) -> bool {
        let mut conflict = whole_file(libc::F_WRLCK);
        fcntl(&self.0, FcntlArg::F_OFD_GETLK(&mut conflict)).is_ok() && conflict.l_type != libc::F_UNLCK as i16
    }
}
