//! What the process has of pieces, where they are mapped, and the allocations that they make up.

use core::sync::atomic::Ordering::SeqCst;

use super::driver::{self, Properties, Result};
use super::slabs::Slab;
use crate::channel::{Special, Word};
use crate::hand_over::MAX_PIECES;
use crate::preload::list::List;
use crate::preload::lock::Lock;
use crate::preload::{channel, special_memory};

/// The driver's handles are small numbers or addresses, so this tells ours from them.
const NAME_TAG: usize = 0x7273 << 48;
/// Smaller memory is cheaper for the driver to copy than for us to hand over.
pub const SMALLEST_HANDED_OVER: usize = 16 << 20;
/// Smaller allocations are ours only so that they can be shared. The lists are searched, so not too many.
pub const MAX_SMALL: usize = 4096;

pub static TABLE: Lock<Table> = Lock::new(Table {
    pieces: List::new(),
    mappings: List::new(),
    allocations: List::new(),
    slabs: List::new(),
    exports: List::new(),
    names: 0,
    devices_in_use: 0,
});

pub struct Table {
    pub pieces: List<Piece, MAX_PIECES>,
    pub mappings: List<Mapping, { 2 * MAX_PIECES }>,
    pub allocations: List<Allocation, MAX_PIECES>,
    pub slabs: List<Slab, MAX_SMALL>,
    pub exports: List<Export, MAX_PIECES>,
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
    /// Random, and the same in every process that has this memory. 0 until it is first shared.
    pub identity: u64,
    /// Whether the driver has it from another process, and so could not restore it.
    pub is_imported: bool,
    /// We could not make it again as it is, so it stays with the driver.
    pub stays: bool,
    pub place: Place,
}

impl Piece {
    pub fn is_handed_over(&self) -> bool {
        !self.stays && (self.identity != 0 || self.len >= SMALLEST_HANDED_OVER)
    }

    /// Adds it to the counts that the drop-in reads, or with a `sign` of -1 takes it out.
    fn count(&self, sign: i64) {
        let is_here = !matches!(self.place, Place::Away(_));
        let counts = [
            (channel(Word::PieceBytes), if self.is_handed_over() { self.len } else { 0 }),
            (channel(Word::SharedPieces), (self.identity != 0).into()),
            (special_memory::count(Special::ImportedPiece), (self.is_imported && is_here).into()),
            (special_memory::count(Special::HandleImport), (self.identity != 0 && self.stays).into()),
        ];
        counts.into_iter().for_each(|(word, count)| _ = word.fetch_add((sign * count as i64) as u64, SeqCst));
    }

    /// For any change but to its handle or its references. It is never missing from the counts meanwhile.
    pub fn change(&mut self, change: impl FnOnce(&mut Self)) {
        let before = *self;
        change(self);
        self.count(1);
        before.count(-1);
    }
}

/// What the application has in place of an exported piece's descriptor. It keeps the piece.
#[derive(Clone, Copy)]
pub struct Export {
    /// Our end of that socket.
    pub descriptor: usize,
    pub piece: usize,
}

/// The numbers are the keeper's.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Here,
    Offered(u64),
    Away(u64),
    /// We have it, but its mappings may be missing, or the keeper may not have filled it yet.
    Unsettled(u64),
}

/// Of a whole piece.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub address: usize,
    pub piece: usize,
    /// Two bits for each GPU, as they were granted.
    pub access: u64,
}

/// Reserved addresses with pieces side by side.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Span {
    pub address: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Origin {
    #[default]
    Plain,
    /// Its span is a slab's.
    InSlab,
    /// From `cuMemAllocAsync`.
    FromPool,
    /// Another process's, which has yet to be closed this many times.
    Opened(u32),
}

/// Memory that the application knows by its address.
#[derive(Clone, Copy, Default)]
pub struct Allocation {
    pub name: usize,
    pub address: usize,
    /// As it was asked for.
    pub len: usize,
    pub span: Span,
    pub origin: Origin,
    /// The one that it ends with, or 0.
    pub context: usize,
    pub device: u32,
    pub syncs_copies: bool,
    /// The secret in its IPC handle, or 0.
    pub key: u64,
    /// After `cuMemFreeAsync`, the event that it is freed at. Otherwise 0.
    pub freed_at: usize,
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

    /// The list must have room. `identity` is 0 unless the piece is imported. Returns its name.
    pub fn add_piece(&mut self, handle: usize, len: usize, properties: Properties, identity: u64) -> usize {
        let (name, is_imported, place) = (self.new_name(), identity != 0, Place::Here);
        let piece = Piece { name, handle, len, properties, references: 1, identity, is_imported, stays: false, place };
        piece.count(1);
        self.pieces.push(piece);
        name
    }

    pub fn release_if_unused(&mut self, name: usize) -> Result {
        let is_used = self.mappings.iter().any(|mapping| mapping.piece == name)
            || self.exports.iter().any(|export| export.piece == name);
        let unused = self.pieces.take(|piece| piece.name == name && piece.references == 0 && !is_used);
        unused.map_or(Ok(()), |piece| {
            let outcome = driver::release(piece.handle);
            piece.count(-1);
            outcome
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
        self.pieces.iter().for_each(|piece| piece.count(-1));
        self.slabs.clear();
        self.exports.clear();
        self.pieces.clear();
        self.mappings.clear();
        self.allocations.clear();
    }
}
