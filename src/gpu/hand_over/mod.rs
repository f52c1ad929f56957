//! GPU memory that changes owner instead of being copied by the driver. docs/internals/hand-over.md has the design.
//!
//! The `keeper` is a process of its own. It takes the pieces from the `sentry`, and passes them on in `messages`
//! to the command, which is `receiving` and `storing` them. It is also `filling` them from a snapshot, and
//! `returning` them to the sandbox.

mod filling;
mod gpus;
pub mod keeper;
pub mod messages;
pub mod receiving;
mod returning;
mod sentry;
mod storing;
pub mod table;

use serde::{Deserialize, Serialize};

pub use sentry::note_sentry;
pub(super) use storing::store_from;

/// All the pieces, one after another, as blocks.
pub const MEMORY_STREAM: &str = "gpu-memory";

/// What a snapshot remembers of a hand-over, beside its streams.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct HandOver {
    /// Those that wait for pieces.
    pub processes: u64,
}

/// The length of a snapshot's pieces, and how much of that is not zeros.
pub fn sizes(snapshot: &crate::store::Snapshot) -> (u64, u64) {
    snapshot.streams().get(MEMORY_STREAM).map_or((0, 0), |stream| (stream.len(), stream.len() - stream.zero_bytes()))
}
