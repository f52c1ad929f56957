//! The snapshot store: named streams of bytes, kept as chunks that are named by their hash.
//! It knows nothing of gVisor. docs/format.md describes what it writes.

mod arrival;
mod chunk;
mod chunker;
mod codec;
mod compression;
mod courtesy;
mod elsewhere;
pub(crate) mod index;
mod loader;
pub(crate) mod manifest;
mod outflow;
mod pack_check;
mod pack_files;
mod packs;
mod parent;
mod plan;
mod recognition;
mod scan;
mod snapshot;
mod staging;
mod stream;
#[cfg(test)]
pub mod tests;
mod verify;
mod writer;

pub use arrival::Arrival;
pub use chunker::fingerprint;
pub use compression::Compression;
pub use elsewhere::{Elsewhere, Part};
pub use index::{FILE_NAME as INDEX_FILE, Pack};
pub use loader::{Loader, Priority, Target};
pub use manifest::{FILE_NAME as MANIFEST_FILE, Facts, Manifest, Sizes};
pub use pack_check::PackCheck;
pub use parent::{Parent, is_private};
pub use scan::Layout;
pub use snapshot::Snapshot;
pub use staging::remove_unfinished;
pub use stream::Stream;
pub use verify::verify;
pub use writer::{Options, Totals, Writer};
