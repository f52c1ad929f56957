//! The snapshot store: named streams of bytes, kept as chunks that are named by their hash.
//! It knows nothing of gVisor. docs/format.md describes what it writes.

mod chunk;
mod chunker;
mod codec;
mod compression;
pub(crate) mod index;
mod loader;
pub(crate) mod manifest;
mod outflow;
mod packs;
mod parent;
mod scan;
mod snapshot;
mod staging;
mod stream;
#[cfg(test)]
pub mod tests;
mod verify;
mod writer;

pub use chunker::fingerprint;
pub use compression::Compression;
pub use loader::{Loader, Target};
pub use manifest::{FILE_NAME as MANIFEST_FILE, Facts, Sizes};
pub use parent::Parent;
pub use scan::Layout;
pub use snapshot::Snapshot;
pub use staging::remove_unfinished;
pub use stream::Stream;
pub use verify::verify;
pub use writer::{Options, Totals, Writer};
