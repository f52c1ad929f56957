//! The kinds of failure that have an exit status of their own.

use std::path::{Path, PathBuf};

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

/// Whether a character could drive a terminal, or disguise the text around it.
pub fn is_unprintable(c: char) -> bool {
    (c.is_control() && c != '\n') || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// For text that may come from a snapshot or a sandbox.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if is_unprintable(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// JSON that a terminal can show, too. Such characters occur only inside its strings.
pub fn printable_json(json: &str) -> String {
    json.chars().map(|c| if is_unprintable(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}
