//! What can go wrong: the kinds of failure, and the fallbacks that an operation survives.

mod fallback;
mod printable;

use std::path::{Path, PathBuf};

pub use fallback::Fallback;
pub use printable::{printable, printable_json};

pub const EXIT_USAGE: u8 = 2;
const EXIT_DAMAGED: u8 = 120;
const EXIT_INCOMPATIBLE: u8 = 121;
const EXIT_WORKLOAD_STUCK: u8 = 122;
/// What runsc exits with on any failure.
const EXIT_FAILED: u8 = 128;

#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{} is damaged at offset {offset}: {problem}; use another copy of this snapshot", file.display())]
pub struct Damage {
    pub file: PathBuf,
    pub offset: u64,
    pub problem: String,
}

impl Damage {
    pub fn new(file: &Path, offset: u64, problem: impl Into<String>) -> Self {
        Self { file: file.into(), offset, problem: problem.into() }
    }
}

/// A sound snapshot that this host or this release cannot use.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Incompatible(pub String);

/// After a checkpoint, the container could not be brought to the state that was asked for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WorkloadStuck(pub String);

pub fn exit_status(error: &anyhow::Error) -> u8 {
    if error.is::<WorkloadStuck>() {
        EXIT_WORKLOAD_STUCK
    } else if error.is::<Damage>() {
        EXIT_DAMAGED
    } else if error.is::<Incompatible>() {
        EXIT_INCOMPATIBLE
    } else {
        EXIT_FAILED
    }
}
