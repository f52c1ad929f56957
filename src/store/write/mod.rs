//! From a `Source` to a published snapshot: `scan` cuts, `writer` hashes, `compression` compresses, `pack_writer`
//! places and writes, `pending_writes` follows the writes, and `publish` ends in `staging`, or for a bucket in `uploads`.

pub mod blocks;
pub mod compression;
pub mod download;
mod dry_run;
mod known_pages;
pub mod layout;
mod pack_files;
mod pack_writer;
pub mod packs;
mod pages;
pub mod parent;
pub mod pending_writes;
pub mod publish;
pub mod scan;
pub mod scrub;
pub mod staging;
pub mod tags_stream;
pub mod throttle;
pub mod uploads;
pub mod writer;
