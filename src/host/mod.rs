//! What this host has, read from procfs and sysfs.

mod memory;

pub use memory::{has_swap, memory_headroom};
