//! Tests against a real runsc. `scripts/test` provides it, and root; without them these fail.

mod command_line;
mod damage;
mod drop_in;
mod failures;
mod gpu_buffer;
mod incremental;
mod memory;
mod portability;
mod real_gpu;
mod support;
