//! What an operation survives, and reports.

use serde::{Deserialize, Serialize};

/// A fast path or a protection that an operation had to do without.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fallback {
    /// Programs may rely on these names; docs/reports.md lists them.
    pub kind: String,
    /// What was missing.
    pub cause: String,
    /// What to do about it.
    pub remedy: String,
    /// Whether it costs a multiple of the time.
    pub slow: bool,
    /// Whether it deserves a warning: it is slow, or something is lost.
    pub warning: bool,
}

impl Fallback {
    pub(crate) fn new(kind: &str, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { kind: kind.into(), cause: cause.into(), remedy: remedy.into(), slow: false, warning: false }
    }

    pub(crate) fn slow(self) -> Self {
        Self { slow: true, ..self.warning() }
    }

    pub(crate) fn log(&self) {
        match self.warning {
            true => tracing::warn!(kind = self.kind, "{self}"),
            false => tracing::info!(kind = self.kind, "{self}"),
        }
    }

    pub(crate) fn warning(self) -> Self {
        Self { warning: true, ..self }
    }
}

impl std::fmt::Display for Fallback {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}; {}", self.cause, self.remedy)
    }
}
