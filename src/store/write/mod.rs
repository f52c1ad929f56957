//! From a file to a published snapshot: `scan` cuts, `ingest` hashes and compresses, `packs` places,
//! `outflow` follows the writes, and `publish` ends in `staging`.

pub mod arrival;
pub mod compression;
pub mod courtesy;
mod dry_run;
mod ingest;
pub mod outflow;
pub mod packs;
pub mod parent;
pub mod publish;
pub mod recognition;
pub mod scan;
pub mod staging;
pub mod writer;
