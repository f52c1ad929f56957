//! Snapshots in object storage: the same files as in a directory, under one prefix.
//! docs/remote.md has the rules.

mod access;
mod address;
mod bucket;
mod cache;
mod pull;
mod push;
mod reader;

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::store::Snapshot;
pub use access::Access;
pub use address::Address;
pub use cache::{CacheSettings, parse_size};
pub use pull::pull;
pub use push::push;

/// Packs that are moved at once.
const STREAMS: usize = 16;

/// In bytes of packs.
#[derive(Default, Serialize)]
pub struct Moved {
    pub transferred_bytes: u64,
    /// Taken from a parent on the receiving side.
    pub reused_bytes: u64,
    /// Left there by an earlier try.
    pub resumed_bytes: u64,
}

/// A snapshot in a directory or at a URL.
pub fn open(location: &Path, access: &Access, cache: Option<&CacheSettings>) -> Result<Snapshot> {
    match Address::parse(location)? {
        Some(address) => {
            Ok(reader::open(bucket::Bucket::connect(address, access, bucket::Use::Download)?.into(), cache)?.snapshot)
        }
        None => Snapshot::open(location),
    }
}
