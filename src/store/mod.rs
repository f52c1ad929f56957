//! The snapshot store: named streams of bytes, kept as chunks that are named by their hash.
//! It knows nothing of gVisor. docs/internals/format.md describes what it writes.

pub mod format;
mod hold;
mod read;
pub mod removal;
mod sink;
mod source;
#[cfg(test)]
pub mod tests;
mod write;

pub use format::block::{BLOCK, Hash};
pub use format::chunker::fingerprint;
pub use format::index::{FILE_NAME as INDEX_FILE, Pack, PackName};
pub use format::manifest::{FILE_NAME as MANIFEST_FILE, Manifest, RawFacts, SHARED_PACKS, Sizes};
pub use format::page_tags::is_tags_stream;
pub use format::stream::Stream;
pub use hold::Hold;
pub use read::job::Priority;
pub use read::loader::Loader;
pub use read::pack_check::PackCheck;
pub use read::preload::ChunkKey;
pub use read::remote_packs::{Part, RemotePacks};
pub use read::snapshot::Snapshot;
pub use read::snapshot::peek_manifest;
pub use read::verify::{check_streams, damaged_packs, verify};
pub use sink::Sink;
pub use source::Source;
pub use write::blocks::StoredBlock;
pub use write::compression::Compression;
pub use write::download::Download;
pub use write::layout::Layout;
pub use write::parent::{Parent, ParentCheck, is_private};
pub use write::publish::Totals;
pub use write::staging::{DRAFT_MANIFEST, remove_unfinished};
#[cfg(any(test, feature = "fuzzing"))]
pub use write::tags_stream::check_tags;
pub use write::uploads::RemoteTarget;
pub use write::writer::{Options, Writer};
