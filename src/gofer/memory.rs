//! Finding a running sandbox's memory from the host.

use std::fs::{self, File};
use std::path::Path;

const MAIN_MEMORY: &str = "/memfd:runsc-memory (deleted)";

/// The sentry's main memory file, if we may open it. It is only ever a source of guesses: what
/// a snapshot holds is read from the file that the sentry registers.
pub fn open_main_memory(sentry_pid: i32) -> Option<File> {
    let descriptors = fs::read_dir(format!("/proc/{sentry_pid}/fd")).ok()?.flatten().map(|entry| entry.path());
    descriptors
        .filter(|link| fs::read_link(link).is_ok_and(|target| target == Path::new(MAIN_MEMORY)))
        .filter_map(|link| File::open(link).ok())
        // For a moment after a restore there are two, and the old one is nearly empty.
        .max_by_key(|file| crate::sys::files::committed_bytes(file).unwrap_or(0))
}
