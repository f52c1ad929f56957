//! Tests against a real runsc. `scripts/test` provides it, and root; without them these fail.

mod campaign;
mod command_line;
mod damage;
mod drop_in;
mod failures;
mod gpu_buffer;
mod incremental;
mod loop_disk;
mod memory;
mod portability;
mod real_gpu;
mod recovery;
mod refusals;
mod support;
