//! The checkpoint gofer: the server to which gVisor's sentry sends all image I/O.
//! docs/internals/protocol.md describes the wire. The sentry is untrusted: what it sends is copied,
//! bounded and checked.

pub(crate) mod datagram;
mod destination;
pub mod first_pages;
mod flipcall;
pub mod load;
mod mapped_source;
pub mod memory;
pub mod precopy;
mod priority;
pub mod refusal;
pub mod save;
mod server;
mod session;
pub mod standby;
mod state_file;
#[cfg(test)]
mod tests;
pub(crate) mod urpc;
pub mod whole_stream;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::context::Context;
use crate::disk::Direction;
pub use datagram::Limits;
pub use server::{serve, serve_and_tell};
pub use session::Completer;

pub const STATE_FILE: &str = "checkpoint.img";
pub const PAGES_METADATA_FILE: &str = "pages_meta.img";
pub const PAGES_FILE: &str = "pages.img";
/// The last was the name of the first before release-20260817.0.
const FILESYSTEM_FILES: [&str; 5] =
    ["fscheckpoint.pb", "multitar.img", PAGES_METADATA_FILE, PAGES_FILE, "fscheckpoint.json"];

/// What an image is of.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    Sandbox,
    Filesystem,
}

impl Kind {
    /// The files that it may have, which are also the names of their streams.
    pub fn files(self) -> &'static [&'static str] {
        match self {
            Self::Sandbox => &[STATE_FILE, PAGES_METADATA_FILE, PAGES_FILE],
            Self::Filesystem => &FILESYSTEM_FILES,
        }
    }

    /// Whether those files make a whole image. With runsc's compression, a sandbox is one file.
    pub fn is_whole(self, has: impl Fn(&str) -> bool) -> bool {
        match self {
            Self::Sandbox => has(STATE_FILE) && has(PAGES_METADATA_FILE) == has(PAGES_FILE),
            Self::Filesystem => FILESYSTEM_FILES.into_iter().filter(|name| has(name)).count() == 4,
        }
    }

    pub fn verb(self) -> &'static str {
        match self {
            Self::Sandbox => "checkpoint",
            Self::Filesystem => "fscheckpoint",
        }
    }
}

/// What a connection serves: one image, in one direction.
pub trait Image: Sync {
    fn context(&self) -> &Context;

    fn direction(&self) -> Direction;

    fn kind(&self) -> Kind;

    /// In a save, this must not fail for `pages.img`: the sentry would crash.
    fn open(&self, name: &'static str) -> Result<Arc<dyn ImageFile>>;

    /// Called once, with the process at the other end.
    fn client_connected(&self, _pid: i32) {}

    /// The sentry passes on little more than an errno, so causes are reported here.
    fn report(&self, error: anyhow::Error);
}

/// One open file of an image. It is dropped when the sentry closes it.
pub trait ImageFile: Send + Sync {
    fn limits(&self) -> Limits;

    /// Files get the handles 0, 1, 2 and so on.
    fn register(&self, file: ClientFile) -> Result<()>;

    /// The submission has been checked against the limits and the registered sizes.
    fn submit(&self, submission: Submission, completer: Completer);

    /// The sentry has closed the file or hung up, so what is in flight may be cut short.
    fn abandon(&self) {}

    /// The last request for a written file. Afterwards its sources may change.
    fn finalize(&self) -> Result<()> {
        Ok(())
    }
}

/// A file of the sentry's that bytes are taken from or put into.
pub struct ClientFile {
    pub file: File,
    pub size: u64,
    /// Ranges for which the sentry wants huge pages (true) or none (false).
    pub page_advice: Vec<(Range<u64>, bool)>,
}

/// Ranges of one client file, in the order in which they lie in the image file.
#[derive(Clone, Debug, PartialEq)]
pub struct Submission {
    pub id: u32,
    pub client_file: usize,
    /// Where a read starts in the image file. Writes append.
    pub offset: u64,
    pub ranges: Vec<Range<u64>>,
}
