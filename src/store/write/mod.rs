//! From a file to a published snapshot: `scan` cuts, `ingest` hashes and compresses, `packs` places,
//! `pending_writes` follows the writes, and `publish` ends in `staging`.

pub mod compression;
pub mod download;
mod dry_run;
mod ingest;
pub mod packs;
pub mod parent;
pub mod pending_writes;
pub mod publish;
pub mod scan;
pub mod staging;
pub mod tag_cache;
pub mod throttle;
pub mod writer;
