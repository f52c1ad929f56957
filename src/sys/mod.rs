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

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;
pub const PAGE: usize = 4 * KIB;
pub const HUGE_PAGE: usize = 2 * MIB;

/// The cores that this process may use, after affinity and CPU quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
