//! Small allocations, several to a piece. They could not be shared across a checkpoint if they were the driver's.

use super::driver::{self, OUT_OF_MEMORY, Result};
use super::table::{Allocation, Span, Table};
use crate::hand_over::GRANULE;

pub const LARGEST: usize = GRANULE / 2;
/// The alignment that the driver gives.
pub const UNIT: usize = 512;
const UNITS: usize = GRANULE / UNIT;

#[derive(Clone, Copy)]
pub struct Slab {
    pub span: Span,
    pub context: usize,
    used: Units,
}

/// A bit for each unit that is in use.
#[derive(Clone, Copy)]
struct Units {
    bits: [u64; UNITS / 64],
    count: usize,
}

impl Units {
    const NONE: Self = Self { bits: [0; _], count: 0 };

    /// The first of that many free ones in a row, which are then in use.
    fn take(&mut self, wanted: usize) -> Option<usize> {
        (self.count + wanted <= UNITS).then_some(())?;
        let mut run = 0;
        let last = (0..UNITS).find(|unit| {
            run = if self.bits[unit / 64] >> (unit % 64) & 1 == 0 { run + 1 } else { 0 };
            run == wanted
        })?;
        self.flip(last + 1 - wanted, wanted);
        self.count += wanted;
        Some(last + 1 - wanted)
    }

    fn give_back(&mut self, first: usize, count: usize) {
        self.flip(first, count);
        self.count -= count;
    }

    fn flip(&mut self, first: usize, count: usize) {
        (first..first + count).for_each(|unit| self.bits[unit / 64] ^= 1 << (unit % 64));
    }
}

impl Table {
    /// Returns the slab's span, and the address in it.
    pub fn take_from_slab(&mut self, len: usize, context: usize, device: u32) -> Result<(Span, usize)> {
        let take = |slab: &mut Slab| Some((slab.span, slab.span.address + UNIT * slab.used.take(len.div_ceil(UNIT))?));
        if let Some(taken) = self.slabs.iter_mut().rev().filter(|slab| slab.context == context).find_map(take) {
            return Ok(taken);
        }
        (self.slabs.room() > 0).then_some(()).ok_or(OUT_OF_MEMORY)?;
        if self.slabs.iter().all(|slab| slab.context != context) {
            // It ends with the context. Until then it spares each `driver::wait_for` a block of its own.
            driver::allocate(UNIT)?;
        }
        let span = self.new_span(GRANULE, device)?;
        self.slabs.push(Slab { span, context, used: Units::NONE });
        self.slabs.last_mut().and_then(take).ok_or(OUT_OF_MEMORY)
    }

    /// One empty slab stays in each context, for a loop that allocates and frees.
    pub fn give_back_to_slab(&mut self, Allocation { address, len, span, context, .. }: Allocation) -> Result {
        if let Some(slab) = self.slabs.iter_mut().find(|slab| slab.span == span) {
            slab.used.give_back((address - span.address) / UNIT, len.div_ceil(UNIT));
        }
        let is_empty = |slab: &Slab| slab.context == context && slab.used.count == 0;
        let has_two = self.slabs.iter().filter(|slab| is_empty(slab)).nth(1).is_some();
        self.slabs.take(|slab| has_two && is_empty(slab)).map_or(Ok(()), |slab| self.unmap_span(slab.span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_gap_that_fits_is_taken() {
        let mut units = Units::NONE;
        assert_eq!([3, 100, 1].map(|count| units.take(count)), [Some(0), Some(3), Some(103)]);
        units.give_back(3, 100);
        assert_eq!([101, 60, 40, 1].map(|count| units.take(count)), [Some(104), Some(3), Some(63), Some(205)]);
        assert_eq!([UNITS - 205, UNITS - 206, 1].map(|count| units.take(count)), [None, Some(206), None]);
    }
}
