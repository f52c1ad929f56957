//! The snapshot store: named streams of bytes, kept as chunks that are named by their hash.
//! It knows nothing of gVisor. docs/format.md describes what it writes.

mod chunker;
mod index;
mod loader;
mod manifest;
mod packs;
mod scan;
mod snapshot;
mod staging;
mod stream;
#[cfg(test)]
mod tests;
mod verify;
mod writer;

pub use chunker::fingerprint;
pub use loader::{Loader, Target};
pub use manifest::{FILE_NAME as MANIFEST_FILE, Facts, Sizes};
pub use scan::Layout;
pub use snapshot::Snapshot;
pub use stream::Stream;
pub use verify::verify;
pub use writer::{Totals, Writer};
