//! `cuMemExportToShareableHandle` and `cuMemImportFromShareableHandle`, by descriptor.
//!
//! A sandbox cannot be saved while it has one of the driver's. So the application gets one end of a socket, which it
//! can keep and pass on as it likes. An importer sends a socket of its own there, and gets the piece on that.

use super::{Exported, importing, server};
use crate::preload::pieces::driver::{BY_DESCRIPTOR, INVALID_VALUE, OPERATING_SYSTEM, OUT_OF_MEMORY, Result};
use crate::preload::pieces::table::{Export, TABLE};
use crate::socket::Socket;
use crate::sys::File;

/// Returns the application's descriptor.
pub fn export(name: usize) -> Result<usize> {
    let mut table = TABLE.lock();
    let piece = table.named(name)?;
    (piece.properties.handle_types & BY_DESCRIPTOR != 0 && !piece.is_imported).then_some(()).ok_or(INVALID_VALUE)?;
    (table.exports.room() > 0).then_some(()).ok_or(OUT_OF_MEMORY)?;
    let [ours, theirs] = Socket::pair().map_err(|_| OPERATING_SYSTEM)?;
    server::watch(&ours)?;
    table.exports.push(Export { descriptor: ours.0.leak(), piece: name });
    Ok(theirs.0.leak())
}

/// For what has come at our end. None once every copy of the other end is closed.
pub fn answer(descriptor: usize) -> Option<()> {
    let (_, reply_to) = Socket::borrow(descriptor)?.receive()?;
    let export = |_| {
        let mut table = TABLE.lock();
        let name = table.exports.iter().find(|export| export.descriptor == descriptor)?.piece;
        Exported::of(table.piece(name)?).ok()
    };
    if let Some((exported, reply_to)) = reply_to.as_ref().and_then(export).zip(reply_to) {
        exported.send(&Socket(reply_to));
    }
    Some(())
}

pub fn end(descriptor: usize) {
    let mut table = TABLE.lock();
    if let Some(Export { piece, .. }) = table.exports.take(|export| export.descriptor == descriptor) {
        drop(File(descriptor));
        let _ = table.release_if_unused(piece);
    }
}

/// Returns the piece's name.
pub fn import(exporter: &Socket) -> Result<usize> {
    importing(|| {
        let [ours, theirs] = Socket::pair().map_err(|_| OPERATING_SYSTEM)?;
        exporter.send([0; 2], Some(&theirs.0)).ok_or(INVALID_VALUE)?;
        drop(theirs);
        let exported = Exported::receive(&ours).ok_or(INVALID_VALUE)?;
        exported.import(&mut TABLE.lock())
    })
}
