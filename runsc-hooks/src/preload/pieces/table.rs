//! What the process has of pieces, where they are mapped, and the allocations that they make up.

use core::sync::atomic::Ordering::SeqCst;

use super::driver::{self, Properties, Result};
use crate::channel::Word;
use crate::hand_over::MAX_PIECES;
use crate::preload::channel;
use crate::preload::list::List;
use crate::preload::lock::Lock;

/// The driver's handles are small numbers or addresses, so this tells ours from them.
const NAME_TAG: usize = 0x7273 << 48;

pub static TABLE: Lock<Table> = Lock::new(Table {
    pieces: List::new(),
    mappings: List::new(),
    allocations: List::new(),
    names: 0,
    devices_in_use: 0,
});

pub struct Table {
    pub pieces: List<Piece, MAX_PIECES>,
    pub mappings: List<Mapping, { 2 * MAX_PIECES }>,
    pub allocations: List<Allocation, MAX_PIECES>,
    names: usize,
    /// A bit for each GPU that may use the allocations.
    pub devices_in_use: u32,
}

/// Physical memory that the driver can export.
#[derive(Clone, Copy)]
pub struct Piece {
    /// What the application takes for its handle. The driver's changes with each hand-over.
    pub name: usize,
    pub handle: usize,
    pub len: usize,
    pub properties: Properties,
    /// How many times the application has yet to release it. A mapping keeps it too.
    pub references: u32,
    /// Others may know this very memory, so it stays with the driver.
    pub is_shared: bool,
    pub place: Place,
}

/// The numbers are the keeper's.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Here,
    Offered(u64),
    Away(u64),
    /// We have it, but its mappings may be missing, or the keeper may not have filled it yet.
    Unsettled,
}

/// Of a whole piece.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub address: usize,
    pub piece: usize,
    /// Two bits for each GPU, as they were granted.
    pub access: u64,
}

/// What `cuMemAlloc` or `cuIpcOpenMemHandle` has given to the application.
#[derive(Clone, Copy, Default)]
pub struct Allocation {
    pub name: usize,
    pub address: usize,
    /// As it was asked for.
    pub len: usize,
    pub context: usize,
    pub device: u32,
    pub syncs_copies: bool,
    /// The secret in its IPC handle, or 0.
    pub key: u64,
    /// How many times it has yet to be closed, if it is another process's.
    pub opens: u32,
}

impl Table {
    pub fn new_name(&mut self) -> usize {
        self.names += 1;
        NAME_TAG | self.names
    }

    pub fn is_name(handle: usize) -> bool {
        handle >> 48 << 48 == NAME_TAG
    }

    pub fn piece(&mut self, name: usize) -> Option<&mut Piece> {
        self.pieces.iter_mut().rfind(|piece| piece.name == name)
    }

    pub fn piece_mapped_at(&mut self, address: usize) -> Option<&mut Piece> {
        self.piece(self.mappings.iter().find(|mapping| mapping.address == address)?.piece)
    }

    pub fn allocation_at(&mut self, address: usize) -> Option<&mut Allocation> {
        self.allocations.iter_mut().find(|allocation| address.wrapping_sub(allocation.address) < allocation.len)
    }

    /// The list must have room. Returns the piece's name.
    pub fn add_piece(&mut self, handle: usize, len: usize, properties: Properties) -> usize {
        let name = self.new_name();
        self.pieces.push(Piece { name, handle, len, properties, references: 1, is_shared: false, place: Place::Here });
        channel(Word::PieceBytes).fetch_add(len as u64, SeqCst);
        name
    }

    pub fn release_if_unused(&mut self, name: usize) -> Result {
        let is_mapped = self.mappings.iter().any(|mapping| mapping.piece == name);
        self.pieces.take(|piece| piece.name == name && piece.references == 0 && !is_mapped).map_or(Ok(()), |piece| {
            channel(Word::PieceBytes).fetch_sub(piece.len as u64, SeqCst);
            driver::release(piece.handle)
        })
    }

    /// For access that the driver has granted.
    pub fn note_access(&mut self, address: usize, len: usize, device: u32, access: u32) {
        let shift = 2 * (device % u32::BITS);
        for mapping in self.mappings.iter_mut().filter(|mapping| mapping.address.wrapping_sub(address) < len) {
            mapping.access = mapping.access & !(3 << shift) | u64::from(access & 3) << shift;
        }
    }

    /// For a range that the driver has unmapped.
    pub fn forget_mappings(&mut self, address: usize, len: usize) {
        while let Some(mapping) = self.mappings.take(|mapping| mapping.address.wrapping_sub(address) < len) {
            let _ = self.release_if_unused(mapping.piece);
        }
    }

    pub fn clear(&mut self) {
        self.pieces.clear();
        self.mappings.clear();
        self.allocations.clear();
    }
}
