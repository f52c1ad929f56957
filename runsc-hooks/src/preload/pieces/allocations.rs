//! `cuMemAlloc` and `cuMemFree`.

use super::driver::{self, INVALID_VALUE, OUT_OF_MEMORY, Result};
use super::table::{Allocation, MAX_SMALL, Origin, SMALLEST_HANDED_OVER, TABLE, Table};
use super::{pools, slabs};
use crate::hand_over::GRANULE;

impl Table {
    /// In the current context. Returns the address.
    pub fn allocate(&mut self, len: usize, is_from_pool: bool) -> Result<usize> {
        let (device, context) = (self.note_current_device()?, driver::context()?);
        let has_room =
            self.allocations.room() > 0 && (len >= SMALLEST_HANDED_OVER || self.allocations.len() < MAX_SMALL);
        has_room.then_some(()).ok_or(OUT_OF_MEMORY)?;
        let (origin, (span, address)) = match (len, is_from_pool) {
            (..=slabs::LARGEST, _) => (Origin::InSlab, self.take_from_slab(len, context, device)?),
            (_, is_from_pool) => {
                let span = self.new_span(len, device)?;
                (if is_from_pool { Origin::FromPool } else { Origin::Plain }, (span, span.address))
            }
        };
        // A pool's memory outlives its context.
        let (name, context) = (self.new_name(), if is_from_pool { 0 } else { context });
        self.allocations.push(Allocation {
            name,
            address,
            len,
            span,
            origin,
            context,
            device,
            ..Allocation::default()
        });
        Ok(address)
    }

    /// For one that has been taken off the list.
    pub fn dismantle(&mut self, allocation: Allocation) -> Result {
        pools::forget(&allocation);
        match allocation.origin {
            Origin::InSlab => self.give_back_to_slab(allocation),
            _ => self.unmap_span(allocation.span),
        }
    }

    /// Allocations end with their context. Pieces by themselves would outlive it.
    pub fn free_all_in(&mut self, context: usize) {
        while let Some(allocation) = self.allocations.take(|allocation| allocation.context == context) {
            let _ = self.dismantle(allocation);
        }
        while let Some(slab) = self.slabs.take(|slab| slab.context == context) {
            let _ = self.unmap_span(slab.span);
        }
    }

    /// Counts a close that is not the last.
    fn stays_open(&mut self, address: usize) -> bool {
        let Some(Allocation { origin: Origin::Opened(count @ 2..), .. }) = self.allocation_at(address) else {
            return false;
        };
        *count -= 1;
        true
    }
}

/// None if the address is not ours. `is_close` says that the call is `cuIpcCloseMemHandle`.
pub fn free(address: usize, is_close: bool) -> Option<Result> {
    let found = {
        let mut table = TABLE.lock();
        let found = *table.allocation_at(address)?;
        if found.address != address || is_close != matches!(found.origin, Origin::Opened(_)) || found.freed_at != 0 {
            return Some(Err(INVALID_VALUE));
        }
        if table.stays_open(address) {
            return Some(Ok(()));
        }
        found
    };
    // Without the lock, since the GPU's work may depend on another thread's calls.
    let waited = match found.origin {
        Origin::InSlab => driver::wait_for(found.context, slabs::UNIT),
        // The driver does not wait for these either.
        Origin::FromPool => Ok(()),
        _ => driver::wait_for(found.context, GRANULE),
    };
    Some(waited.and_then(|()| {
        let mut table = TABLE.lock();
        if table.stays_open(address) {
            return Ok(());
        }
        let allocation = table.allocations.take(|allocation| allocation.name == found.name).ok_or(INVALID_VALUE)?;
        table.dismantle(allocation)
    }))
}
