//! The host's part in a GPU checkpoint: memory that is handed over, the driver's buffers as files, and where the GPUs are.
//! docs/internals/gpu.md has the protocol and its rules.

pub mod bundle;
mod control;
pub mod driver;
pub mod exchange;
pub mod fallbacks;
mod granting;
pub mod hand_over;
pub mod loading;
mod pending;
pub mod programs;
pub mod record;
pub mod room;
pub mod saving;
pub mod suspension;
pub mod topology;

use serde::{Deserialize, Serialize};

pub use pending::sweep_bundles;

/// Far beyond any GPU, and still small enough for a restore to map.
const MAX_BUFFER: u64 = 4 << 40;

/// What a snapshot remembers of the buffers that it holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Buffers {
    /// Part of the file names, which the sandbox has mapped. Hexadecimal.
    pub token: String,
    pub slots: Vec<usize>,
}

pub fn stream_name(slot: usize) -> String {
    format!("gpu-buffer-{slot}")
}
