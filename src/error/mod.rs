//! What can go wrong: the kinds of failure, and the fallbacks that an operation survives.

mod fallback;
mod printable;

use std::fmt;
use std::path::{Path, PathBuf};

pub use fallback::Fallback;
pub use printable::{printable, printable_json};

/// Why an operation has failed. It prints as one sentence with the cause and the remedy.
pub struct Error(anyhow::Error);

/// What a program may want to tell apart. A later release may give some of `Other` a kind of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The snapshot is damaged, and [`Error::damage`] says where.
    Damaged,
    /// The snapshot is sound, but does not fit this host, spec, runsc or runsnap.
    Incompatible,
    /// The container could not be resumed or ended after a checkpoint, or brought back in a rollback. The message says whether the snapshot is whole.
    WorkloadStuck,
    /// By [`Context::cancel`](crate::Context::cancel).
    Cancelled,
    /// Nothing has moved for `stall_seconds`. A thread may still be waiting for the storage, and ends when that answers.
    Stalled,
    /// Anything else.
    Other,
    /// There is no such container or snapshot.
    NotFound,
    /// Another operation has the container or the directory for now, or processes keep starting on the GPU.
    Busy,
    /// The storage is full.
    NoSpace,
    /// The snapshot or the container that was to be made is there already.
    Exists,
}

impl Error {
    /// After a checkpoint, the container is as it was for every kind but `WorkloadStuck`.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::of(&self.0)
    }

    /// Where the snapshot is damaged, if that is the cause.
    pub fn damage(&self) -> Option<&Damage> {
        self.0.downcast_ref()
    }
}

impl ErrorKind {
    pub(crate) fn of(error: &anyhow::Error) -> Self {
        match error.downcast_ref::<Error>() {
            Some(public) => public.kind(),
            None if error.is::<WorkloadStuck>() => Self::WorkloadStuck,
            None if error.is::<Damage>() => Self::Damaged,
            None if error.is::<Incompatible>() => Self::Incompatible,
            None if error.is::<Stalled>() => Self::Stalled,
            None if error.is::<Cancelled>() => Self::Cancelled,
            None => match error.downcast_ref::<OfKind>() {
                Some(OfKind(kind, _)) => *kind,
                None if error.chain().any(is_lack_of_space) => Self::NoSpace,
                None => Self::Other,
            },
        }
    }

    /// Its name in reports and metrics, which never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Damaged => "damaged",
            Self::Incompatible => "unfit",
            Self::WorkloadStuck => "workload_stuck",
            Self::Cancelled => "cancelled",
            Self::Stalled => "stalled",
            Self::NotFound => "not_found",
            Self::Busy => "busy",
            Self::NoSpace => "no_space",
            Self::Exists => "exists",
            Self::Other => "other",
        }
    }

    /// Whether the same call can succeed later, with nothing else done about it.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Busy | Self::Stalled | Self::Cancelled)
    }

    pub(crate) fn error(self, message: impl Into<String>) -> anyhow::Error {
        OfKind(self, message.into()).into()
    }
}

pub fn is_lack_of_space(cause: &(dyn std::error::Error + 'static)) -> bool {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    cause.downcast_ref::<std::io::Error>().is_some_and(|error| matches!(error.kind(), StorageFull | QuotaExceeded))
}

#[doc(hidden)]
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&printable(&format!("{:#}", self.0)))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// A place in a snapshot that does not hold what was written there.
#[non_exhaustive]
#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{} is damaged at offset {offset}: {problem}; use another copy of this snapshot", file.display())]
pub struct Damage {
    /// Or its URL.
    pub file: PathBuf,
    /// In bytes from the start of that file.
    pub offset: u64,
    /// What is wrong there.
    pub problem: String,
}

impl Damage {
    pub(crate) fn new(file: &Path, offset: u64, problem: impl Into<String>) -> Self {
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

/// With the operation's name.
#[derive(Debug, thiserror::Error)]
#[error("the {0} was interrupted")]
pub struct Cancelled(pub &'static str);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Stalled(pub String);

/// For the kinds that need no type of their own.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct OfKind(ErrorKind, String);
