//! The disk engine: deep queues of aligned transfers. It knows nothing of snapshots.

mod blocking;
mod buffer;
mod directory;
mod file;
pub mod history;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod uring;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use blocking::transfer_now;
pub use buffer::{Buffer, Pool};
pub use directory::Directory;
pub use file::DiskFile;

use crate::meter::Counter;
use crate::watchdog::Wait;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Read,
    Write,
}

/// One run of bytes, page-aligned in both the file and the buffer.
#[derive(Clone)]
pub struct Transfer {
    pub file: Arc<DiskFile>,
    pub position: u64,
    pub span: Range<usize>,
}

pub type Done = Box<dyn FnOnce(Buffer, Result<(), TransferError>) + Send>;

/// The engine owns the buffer until it calls `done`, which it does once, after every transfer
/// has ended. Short transfers are continued. `done` runs on the engine's thread and must not block.
pub struct Request {
    pub direction: Direction,
    pub buffer: Buffer,
    pub transfers: Vec<Transfer>,
    pub done: Done,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {verb} {} at offset {position}: {cause}", path.display())]
pub struct TransferError {
    verb: &'static str,
    pub path: PathBuf,
    pub position: u64,
    pub cause: io::Error,
}

impl Transfer {
    /// Joins it to the last one if it continues that in both the file and the buffer.
    pub fn append_to(self, transfers: &mut Vec<Self>) {
        let continues = |last: &Self| {
            Arc::ptr_eq(&last.file, &self.file)
                && last.span.end == self.span.start
                && last.position + last.span.len() as u64 == self.position
        };
        match transfers.last_mut() {
            Some(last) if continues(last) => last.span.end = self.span.end,
            _ => transfers.push(self),
        }
    }

    fn error(&self, direction: Direction, cause: io::Error) -> TransferError {
        let verb = if direction == Direction::Read { "read" } else { "write" };
        TransferError { verb, path: self.file.path.clone(), position: self.position, cause }
    }
}

/// What the user rules out with the setting `io`.
#[derive(Clone, Copy, Default)]
pub struct Restrictions {
    pub threads: bool,
    pub buffered: bool,
    /// Treats FUSE and network file systems as local disks.
    pub direct: bool,
}

impl Restrictions {
    pub fn from_settings() -> Result<Self> {
        Ok(crate::settings::value("io", Self::parse)?.unwrap_or_default())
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
    backend: Backend,
    direct: Arc<AtomicBool>,
}

impl Engine {
    /// The fastest engine that works for the files of `directory`.
    pub fn for_directory(directory: &File, restrictions: Restrictions) -> io::Result<Self> {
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
        Ok(Self { backend, direct: Arc::new(AtomicBool::new(!in_memory && !is_served && !restrictions.buffered)) })
    }

    pub fn adopt(&self, file: impl Into<Arc<File>>, path: PathBuf) -> Arc<DiskFile> {
        Arc::new(DiskFile::new(file.into(), path, self.direct.clone()))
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
        let (done, wait) = (request.done, request.transfers.first().map(|first| Wait::for_storage(&first.file.path)));
        let writes = request.transfers.iter().filter(|_| cfg!(test) && request.direction == Direction::Write);
        let writes: Vec<_> = writes.cloned().collect();
        Counter::QueuedRequests.add(1);
        request.done = Box::new(move |buffer, outcome| {
            drop(wait);
            Counter::QueuedRequests.subtract(1);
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
