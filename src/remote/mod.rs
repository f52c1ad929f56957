//! Snapshots in object storage: the same files as in a directory, under one prefix.
//! docs/remote.md has the rules.

mod access;
mod address;
mod bucket;
mod cache;
mod claim;
mod failures;
mod folder;
pub mod inventory;
mod lock;
mod network;
mod notice;
mod pull;
mod push;
mod reader;
mod removal;
mod streaming;
mod target;

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::context::Context;
use crate::store::Snapshot;
pub use access::Access;
#[cfg(any(test, feature = "fuzzing"))]
pub use access::checked_variables;
pub use address::Address;
pub use cache::{CacheSettings, parse_size};
pub use claim::{Token, remove_unfinished};
pub use folder::Folder;
pub use pull::pull;
pub use push::push;
pub use removal::{Removal, Which};
pub use streaming::Streaming;

/// Packs that are moved at once.
const STREAMS: usize = 16;

/// What a push or a pull has done, in bytes of packs.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TransferReport {
    /// Over the network.
    pub transferred_bytes: u64,
    /// Taken from a parent on the receiving side.
    pub reused_bytes: u64,
    /// Left there by an earlier try.
    pub resumed_bytes: u64,
}

/// For the log. A URL that we do not accept may hold a secret.
pub fn describe(location: &Path) -> String {
    match Address::parse(location) {
        Ok(address) => address.map_or_else(|| location.display().to_string(), |address| address.to_string()),
        Err(_) => "a malformed URL".into(),
    }
}

/// A snapshot in a directory or at a URL.
pub fn open(context: &Context, location: &Path, access: &Access, cache: Option<&CacheSettings>) -> Result<Snapshot> {
    match Address::parse(location)? {
        Some(address) => {
            Ok(reader::open(&bucket::Bucket::connect(context, address, access, bucket::Use::Download)?, cache)?
                .snapshot)
        }
        None => Snapshot::open(context, location),
    }
}
