//! Whether shared memory gets huge pages on this host, and why not.

use std::path::Path;

use super::memory::field;
use crate::error::Fallback;
use crate::sys::HUGE_PAGE;

const KIND: &str = "no_huge_pages";
const SETTING: &str = "sys/kernel/mm/transparent_hugepage/shmem_enabled";

/// The value of `shmem_enabled`, or what rules huge pages out. `root` is `/`, except in tests.
pub fn mode(root: &Path) -> Result<String, Fallback> {
    match std::fs::read_to_string(root.join(SETTING)).unwrap_or_default().split(['[', ']']).nth(1) {
        None => Err(Fallback::new(
            KIND,
            "this kernel has no huge pages for shared memory",
            "use one built with CONFIG_TRANSPARENT_HUGEPAGE",
        )),
        Some("deny") => Err(Fallback::new(
            KIND,
            "huge pages are denied for shared memory",
            format!("write never or advise to /{SETTING}"),
        )),
        Some(mode) => Ok(mode.into()),
    }
}

/// For memory that has asked for huge pages, and got small ones.
pub fn refused() -> Fallback {
    mode(Path::new("/")).err().unwrap_or_else(|| {
        Fallback::new(
            KIND,
            "the kernel gave small pages where huge ones were asked for",
            "use Linux 6.1 or later with transparent huge pages enabled, and leave more memory free",
        )
    })
}

/// The bytes of tmpfs files that got small pages for want of a huge one, since the host started.
pub fn missed_bytes() -> u64 {
    field(Path::new("/proc/vmstat"), "thp_file_fallback").unwrap_or(0) * HUGE_PAGE as u64
}
