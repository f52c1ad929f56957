//! From a `Source` to a published snapshot: `scan` cuts, `writer` hashes, `compression` compresses, `pack_writer`
//! places and writes, `pending_writes` follows the writes, and `publish` ends in `staging`.

pub mod blocks;
pub mod compression;
pub mod download;
mod dry_run;
pub mod layout;
mod pack_writer;
pub mod packs;
pub mod parent;
pub mod pending_writes;
pub mod publish;
pub mod scan;
pub mod staging;
pub mod tag_cache;
pub mod throttle;
pub mod writer;
