//! Safe wrappers over the kernel interfaces that need `unsafe`, and small helpers for files, signals and threads.

#[allow(unsafe_code)]
pub mod bus_errors;
#[allow(unsafe_code)]
pub mod cache;
pub mod confine;
#[allow(unsafe_code)]
pub mod cuda;
#[allow(unsafe_code)]
pub mod descriptors;
#[cfg(test)]
pub mod fake_tree;
pub mod files;
pub mod leftovers;
pub mod locks;
#[allow(unsafe_code)]
pub mod nh;
#[allow(unsafe_code)]
pub mod packet_filter;
pub mod paths;
#[allow(unsafe_code)]
pub mod process;
pub mod ranges;
#[allow(unsafe_code)]
pub mod shared_memory;
pub mod signals;
mod system_calls;
pub mod threads;
pub mod units;

use std::sync::LazyLock;

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;
pub const PAGE: usize = 4 * KIB;
pub const HUGE_PAGE: usize = 2 * MIB;

/// The cores that this process may use, after affinity and CPU quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// It is new each time that the host starts.
pub fn boot_id() -> Option<&'static str> {
    static ID: LazyLock<Option<String>> =
        LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok());
    ID.as_deref().map(str::trim)
}

/// 128 bits of its BLAKE3, in hexadecimal.
pub fn short_hash(bytes: impl AsRef<[u8]>) -> String {
    blake3::hash(bytes.as_ref()).to_hex()[..32].into()
}
