//! From a snapshot to verified bytes: `snapshot` opens, `loader` takes a range and `plan` cuts it into jobs.
//! The `pipeline` has `pack_files` or the `fetcher` read them, and checks and delivers to a `Sink`.

mod edges;
pub mod fetcher;
pub mod job;
pub mod loader;
pub mod pack_check;
pub mod pack_files;
pub mod pipeline;
pub mod plan;
pub mod preload;
pub mod remote_packs;
mod small_reads;
pub mod snapshot;
pub mod verify;
