//! Between snapshots and runsc's own image files, whose bytes are the snapshot's streams.

mod export;
mod import;

pub use export::export;
pub use import::import;

/// In an export of a container with programs of ours: those, and what its spec needs for them.
pub const PROGRAMS: &str = "runsnap-programs";
const EXCHANGE: &str = "runsnap-exchange";
const ADDITIONS: &str = "runsnap-additions.json";
