//! What the page cache holds of a file, and who else reads it.

use std::fs::File;
use std::io;
use std::ops::Range;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::libc;

use super::{PAGE, locks};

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
pub struct ReaderLock(File, Range<u64>);

impl ReaderLock {
    /// Only the readers of one group see each other.
    pub fn join(file: File, group: u64) -> Self {
        let byte = group..group + 1;
        let _ = locks::try_share(&file, &byte);
        Self(file, byte)
    }

    pub fn has_others(&self) -> bool {
        locks::other_holder(&self.0, &self.1).is_some()
    }
}
