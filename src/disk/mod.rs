//! The disk engine: deep queues of aligned transfers. It knows nothing of snapshots.

mod blocking;
mod buffer;
mod directory;
mod file;
pub mod history;
mod probe;
mod request;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod uring;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use blocking::transfer_now;
pub use buffer::{Buffer, Pool};
pub use directory::Directory;
pub use file::DiskFile;
pub use probe::Probe;
pub use request::{Direction, Done, Request, Transfer, TransferError};

use crate::context::Context;
use crate::context::meter::Counter;
use crate::context::watchdog::Wait;
use crate::error::Fallback;

/// What the user rules out with the setting `io`.
#[derive(Clone, Copy, Default)]
pub struct Restrictions {
    pub threads: bool,
    pub buffered: bool,
    /// Treats FUSE and network file systems as local disks.
    pub direct: bool,
}

impl Restrictions {
    pub fn from_settings(context: &Context) -> Result<Self> {
        Ok(context.settings().value("io", Self::parse)?.unwrap_or_default())
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let mut restrictions = Self::default();
        for word in text.split(',') {
            match word.trim() {
                "threads" => restrictions.threads = true,
                "buffered" => restrictions.buffered = true,
                "direct" => restrictions.direct = true,
                "" => {}
                _ => return Err("use threads, buffered or direct, or several with commas"),
            }
        }
        Ok(restrictions)
    }
}

/// Which mechanism moved the bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IoMethod {
    pub engine: String,
    pub direct: bool,
}

impl IoMethod {
    pub fn network() -> Self {
        Self { engine: "network".into(), direct: false }
    }
}

impl std::fmt::Display for IoMethod {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}, {}", self.engine, if self.direct { "O_DIRECT" } else { "buffered" })
    }
}

pub fn has_uring() -> bool {
    uring::Ring::start().is_ok()
}

enum Backend {
    Uring(uring::Ring),
    Threads(blocking::Threads),
    /// FUSE and network file systems are fastest, or only work, with each file taken front to back.
    Ordered(blocking::Threads),
    /// On tmpfs a transfer is a memory copy, best made by the core that has the bytes in cache.
    Inline,
}

pub struct Engine {
    context: Context,
    backend: Backend,
    adopted: AtomicUsize,
    direct: Arc<AtomicBool>,
    /// Whether O_DIRECT is the fastest way for this storage.
    wants_direct: bool,
    restrictions: Restrictions,
}

impl Engine {
    /// The fastest engine that works for the files of `directory`.
    pub fn for_directory(context: &Context, directory: &File, restrictions: Restrictions) -> io::Result<Self> {
        let in_memory = crate::sys::files::is_on_tmpfs(directory);
        let is_served = !restrictions.direct && crate::sys::files::is_served(directory);
        let backend = if in_memory {
            Backend::Inline
        } else if is_served {
            Backend::Ordered(blocking::Threads::start(true)?)
        } else if let Some(Ok(ring)) = (!restrictions.threads).then(uring::Ring::start) {
            Backend::Uring(ring)
        } else {
            Backend::Threads(blocking::Threads::start(false)?)
        };
        let wants_direct = !in_memory && !is_served;
        let direct = Arc::new(AtomicBool::new(wants_direct && !restrictions.buffered));
        Ok(Self { context: context.clone(), backend, adopted: AtomicUsize::new(0), direct, wants_direct, restrictions })
    }

    pub fn adopt(&self, file: impl Into<Arc<File>>, path: PathBuf) -> Arc<DiskFile> {
        Arc::new(DiskFile::new(
            &self.context,
            file.into(),
            path,
            self.adopted.fetch_add(1, Relaxed),
            self.direct.clone(),
        ))
    }

    /// Whether `submit` does the work on the calling thread.
    pub fn is_inline(&self) -> bool {
        matches!(self.backend, Backend::Inline)
    }

    /// Whether each request should stay in one file, and continue the last one there.
    pub fn is_ordered(&self) -> bool {
        matches!(self.backend, Backend::Ordered(_))
    }

    pub fn submit(&self, mut request: Request) {
        let (done, context) = (request.done, self.context.clone());
        let wait = request.transfers.first().map(|first| Wait::for_storage(&self.context, &first.file.path));
        let writes = request.transfers.iter().filter(|_| cfg!(test) && request.direction == Direction::Write);
        let writes: Vec<_> = writes.cloned().collect();
        self.context.meter().add(Counter::QueuedRequests, 1);
        request.done = Box::new(move |buffer, outcome| {
            drop(wait);
            context.meter().subtract(Counter::QueuedRequests, 1);
            for Transfer { file, position, span } in writes {
                history::note(&file.path, || history::Event::Written { position, bytes: buffer[span].into() });
            }
            done(buffer, outcome);
        });
        match &self.backend {
            Backend::Uring(ring) => ring.submit(request),
            Backend::Threads(threads) | Backend::Ordered(threads) => threads.submit(request),
            Backend::Inline => blocking::perform(request),
        }
    }

    pub fn is_direct(&self) -> bool {
        self.direct.load(Relaxed)
    }

    pub fn missing_uring(&self) -> Option<Fallback> {
        let (cause, remedy) = if self.restrictions.threads {
            ("the setting io rules out io_uring", "take threads out of it")
        } else {
            ("the kernel refuses io_uring", "set kernel.io_uring_disabled to 0, and allow it in any seccomp filter")
        };
        matches!(self.backend, Backend::Threads(_)).then(|| Fallback::new("no_io_uring", cause, remedy))
    }

    pub fn missing_direct_io(&self) -> Option<Fallback> {
        let (cause, remedy) = if self.restrictions.buffered {
            ("the setting io rules out O_DIRECT", "take buffered out of it")
        } else {
            ("the file system refuses O_DIRECT", "keep snapshots on one that takes it, such as ext4 or XFS")
        };
        (self.wants_direct && !self.is_direct()).then(|| Fallback::new("no_direct_io", cause, remedy))
    }

    pub fn method(&self) -> IoMethod {
        let engine = match self.backend {
            Backend::Uring(_) => "io_uring",
            Backend::Threads(_) => "threads",
            Backend::Ordered(_) => "sequential",
            Backend::Inline => "memory",
        };
        IoMethod { engine: engine.into(), direct: self.is_direct() }
    }
}
