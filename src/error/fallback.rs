//! A fast path or a protection that an operation had to do without.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fallback {
    /// Programs may rely on these names; docs/reports.md lists them.
    pub kind: String,
    pub cause: String,
    pub remedy: String,
    /// Whether it costs a multiple of the time.
    pub slow: bool,
    /// Whether it is told on standard error too: it is slow, or something is lost.
    pub warning: bool,
}

impl Fallback {
    pub fn new(kind: &str, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { kind: kind.into(), cause: cause.into(), remedy: remedy.into(), slow: false, warning: false }
    }

    pub fn slow(self) -> Self {
        Self { slow: true, ..self.warning() }
    }

    pub fn warning(self) -> Self {
        Self { warning: true, ..self }
    }
}

impl std::fmt::Display for Fallback {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}; {}", self.cause, self.remedy)
    }
}
