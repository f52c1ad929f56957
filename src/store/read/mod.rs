//! From a snapshot to verified bytes: `snapshot` opens, `plan` cuts a range into jobs, `pack_files` or
//! `elsewhere` reads, and `loader` checks and delivers.

pub mod elsewhere;
pub mod loader;
pub mod pack_check;
pub mod pack_files;
pub mod plan;
pub mod snapshot;
pub mod verify;
