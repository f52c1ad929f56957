//! Tests against a real runsc. `scripts/test` provides it, and root; without them these fail.

mod campaign;
mod command_line;
mod conversion;
mod damage;
mod drop_in;
mod engines;
mod failures;
mod filesystems;
mod gpu_buffer;
mod incremental;
mod interface;
mod loop_disk;
mod memory;
mod packages;
mod plain_runsc;
mod portability;
mod real_gpu;
mod real_programs;
mod recovery;
mod refusals;
mod remote;
mod sharing;
mod support;
mod too_soon;
