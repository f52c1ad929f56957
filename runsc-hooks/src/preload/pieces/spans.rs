//! Reserved ranges with pieces side by side, which every GPU in use has access to.

use super::driver::{self, OUT_OF_MEMORY, Properties, READ_WRITE, Result};
use super::table::{Mapping, Span, Table};
use crate::hand_over::GRANULE;

/// A hand-back needs room for a few pieces twice, and each piece costs a millisecond or two.
const PIECE: usize = 256 << 20;

impl Span {
    /// The address and the length of each piece.
    pub fn parts(self) -> impl ExactSizeIterator<Item = (usize, usize)> {
        (0..self.len).step_by(PIECE).map(move |offset| (self.address + offset, PIECE.min(self.len - offset)))
    }
}

impl Table {
    /// The driver copies between its own allocations on any two GPUs, and between pieces only where both
    /// GPUs have access. So each GPU gets that from its first allocation on.
    pub fn note_device(&mut self, device: u32) {
        if self.devices_in_use & 1 << (device % u32::BITS) == 0 {
            self.devices_in_use |= 1 << (device % u32::BITS);
            for number in 0..self.allocations.len() {
                let _ = self.grant(self.allocations[number].span, device);
            }
            for number in 0..self.slabs.len() {
                let _ = self.grant(self.slabs[number].span, device);
            }
        }
    }

    pub fn note_current_device(&mut self) -> Result<u32> {
        driver::device().inspect(|device| self.note_device(*device))
    }

    fn grant(&mut self, Span { address, len }: Span, device: u32) -> Result {
        driver::set_access(address, len, device, READ_WRITE)
            .map(|()| self.note_access(address, len, device, READ_WRITE))
    }

    pub fn new_span(&mut self, len: usize, device: u32) -> Result<Span> {
        let properties = Properties::plain(device);
        self.map_span(len, |table, len| table.create(len, properties))
    }

    /// `make` gives the name of a piece of some length, with a reference that the span takes over.
    pub fn map_span(&mut self, len: usize, mut make: impl FnMut(&mut Self, usize) -> Result<usize>) -> Result<Span> {
        let len = len.checked_next_multiple_of(GRANULE).filter(|len| len.div_ceil(PIECE) <= self.mappings.room());
        let len = len.ok_or(OUT_OF_MEMORY)?;
        let span = Span { address: driver::reserve(len)?, len };
        let mapped = span.parts().try_for_each(|(address, len)| {
            let piece = make(self, len)?;
            let mapped = driver::map(address, len, self.named(piece)?.handle);
            mapped.iter().for_each(|()| self.mappings.push(Mapping { address, piece, access: 0 }));
            self.release_name(piece).and(mapped)
        });
        let in_use = self.devices_in_use;
        let mut users = (0..u32::BITS).filter(|device| in_use & 1 << device != 0);
        let granted = mapped.and_then(|()| users.try_for_each(|device| self.grant(span, device)));
        granted.inspect_err(|_| _ = self.unmap_span(span)).map(|()| span)
    }

    pub fn unmap_span(&mut self, span: Span) -> Result {
        for (address, len) in span.parts() {
            if self.mappings.iter().any(|mapping| mapping.address == address) {
                driver::unmap(address, len)?;
                self.forget_mappings(address, len);
            }
        }
        driver::free_addresses(span.address, span.len)
    }
}
