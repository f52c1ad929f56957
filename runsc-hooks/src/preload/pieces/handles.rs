//! An application's own `cuMemCreate`. It gets a piece's name for a handle, which outlasts a hand-over.
//!
//! Such memory is one piece whatever its size, since the application may export it whole.

use super::driver::{self, INVALID_VALUE, OUT_OF_MEMORY, Properties, Result};
use super::table::{Mapping, Piece, Table};

impl Table {
    pub fn create(&mut self, len: usize, properties: Properties) -> Result<usize> {
        (self.pieces.room() > 0).then_some(()).ok_or(OUT_OF_MEMORY)?;
        driver::create(len, properties).map(|handle| self.add_piece(handle, len, properties, 0))
    }

    /// One that the application has not released.
    pub fn named(&mut self, name: usize) -> Result<&mut Piece> {
        self.piece(name).filter(|piece| piece.references > 0).ok_or(INVALID_VALUE)
    }

    pub fn release_name(&mut self, name: usize) -> Result {
        self.named(name)?.references -= 1;
        self.release_if_unused(name)
    }

    /// `map` is the application's call, on the driver's handle.
    pub fn map(&mut self, address: usize, len: usize, name: usize, map: impl FnOnce(usize) -> Result) -> Result {
        let has_room = self.mappings.room() > 0;
        let piece = self.named(name)?;
        map(piece.handle)?;
        // A mapping that we could not make again ties the piece to the driver.
        piece.change(|piece| piece.stays |= len != piece.len || !has_room);
        self.mappings.push(Mapping { address, piece: name, access: 0 });
        Ok(())
    }

    /// For a handle that the driver has just retained. Returns what the application is to get.
    pub fn retain(&mut self, handle: usize) -> Result<usize> {
        let Some(piece) = self.pieces.iter_mut().find(|piece| piece.handle == handle) else { return Ok(handle) };
        piece.references += 1;
        driver::release(handle).map(|()| piece.name)
    }
}
