//! Memory and events that several processes have. The driver could restore none of its own ways to share them.
//!
//! The application gets `ipc` handles, `descriptors` and `events` of ours. Each leads to the exporter's `server`,
//! which sends the piece with its identity. So no descriptor of the driver's outlasts a call.

pub mod descriptors;
pub mod events;
pub mod ipc;
mod server;

use core::sync::atomic::Ordering::SeqCst;

use super::agent;
use super::driver::{self, INVALID_HANDLE, OPERATING_SYSTEM, OUT_OF_MEMORY, Result};
use super::table::{Piece, Table};
use crate::channel::Word;
use crate::preload::{channel, gate};
use crate::socket::{Socket, Words};
use crate::sys::{self, File};

/// The 64 bytes of either kind of IPC handle: a magic, the server's name, a secret, and what else that kind needs.
pub type Handle = [usize; 8];

/// The table is the child's own, and has not been cleared yet.
pub fn forget_after_fork(table: &Table) {
    // The child's copies would keep importers waiting after our end.
    table.exports.iter().for_each(|export| drop(File(export.descriptor)));
    server::forget_after_fork();
    events::forget_after_fork();
}

/// A hand-over waits for these to end, and keeps new ones from beginning. A descriptor that was under way
/// would lead to the memory that the piece had before.
fn importing<T>(import: impl FnOnce() -> T) -> T {
    let imports = channel(Word::Imports);
    loop {
        imports.fetch_add(1, SeqCst);
        if !gate::is_closed() {
            break;
        }
        imports.fetch_sub(1, SeqCst);
        gate::wait();
    }
    let outcome = import();
    imports.fetch_sub(1, SeqCst);
    outcome
}

/// A piece as it travels.
struct Exported {
    /// Its identity and its length.
    words: Words,
    file: File,
}

impl Exported {
    fn of(piece: &mut Piece) -> Result<Self> {
        if piece.identity == 0 {
            let identity = sys::random().ok_or(OPERATING_SYSTEM)? | 1;
            piece.change(|piece| piece.identity = identity);
        }
        Ok(Self { words: [piece.identity, piece.len as u64], file: driver::export(piece.handle)? })
    }

    fn send(self, importer: &Socket) -> Option<()> {
        importer.send(self.words, Some(&self.file))
    }

    fn receive(exporter: &Socket) -> Option<Self> {
        exporter.receive_file().map(|(words, file)| Self { words, file })
    }

    /// Returns the piece's name, with one more reference. A process has each piece only once.
    fn import(self, table: &mut Table) -> Result<usize> {
        let [identity @ (1..), len] = self.words else { return Err(INVALID_HANDLE) };
        if let Some(known) = table.pieces.iter_mut().find(|piece| piece.identity == identity) {
            known.references += 1;
            return Ok(known.name);
        }
        (table.pieces.room() > 0 && agent::start()).then_some(()).ok_or(OUT_OF_MEMORY)?;
        let handle = driver::import(&self.file)?;
        let properties = driver::properties_of(handle).inspect_err(|_| _ = driver::release(handle))?;
        Ok(table.add_piece(handle, len as usize, properties, identity))
    }
}
