//! What the engine is asked to do, and how that fails.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Buffer, DiskFile};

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

    pub(super) fn error(&self, direction: Direction, cause: io::Error) -> TransferError {
        let verb = if direction == Direction::Read { "read" } else { "write" };
        TransferError { verb, path: self.file.path.clone(), position: self.position, cause }
    }
}
