//! `cuMemAlloc` and `cuMemFree`, on pieces in one reserved range.

use super::driver::{self, INVALID_VALUE, OUT_OF_MEMORY, Properties, READ_WRITE, Result};
use super::table::{Allocation, Mapping, TABLE, Table};
use crate::hand_over::GRANULE;

/// A hand-back needs room for a few pieces twice, and each piece costs a millisecond or two.
pub const PIECE: usize = 256 << 20;

impl Allocation {
    pub fn reserved_len(&self) -> usize {
        self.len.next_multiple_of(GRANULE)
    }

    /// The address and the length of each piece.
    pub fn parts(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (address, len) = (self.address, self.reserved_len());
        (0..len).step_by(PIECE).map(move |offset| (address + offset, PIECE.min(len - offset)))
    }
}

impl Table {
    /// The driver copies between its own allocations on any two GPUs, and between pieces only where both
    /// GPUs have access. So each GPU gets that from its first allocation on.
    pub fn note_current_device(&mut self) -> Result<u32> {
        let device = driver::device()?;
        if self.devices_in_use & 1 << device == 0 {
            self.devices_in_use |= 1 << device;
            for number in 0..self.allocations.len() {
                let _ = self.grant(self.allocations[number], device);
            }
        }
        Ok(device)
    }

    fn grant(&mut self, allocation: Allocation, device: u32) -> Result {
        let (address, len) = (allocation.address, allocation.reserved_len());
        driver::set_access(address, len, device, READ_WRITE)
            .map(|()| self.note_access(address, len, device, READ_WRITE))
    }

    /// In the current context. `make` gives the driver's handle of a piece of some length.
    pub fn allocate(
        &mut self,
        len: usize,
        mut make: impl FnMut(usize, Properties) -> Result<usize>,
    ) -> Result<Allocation> {
        let (device, context) = (self.note_current_device()?, driver::context()?);
        let room = self.pieces.room().min(self.mappings.room());
        (len.div_ceil(PIECE) <= room && self.allocations.room() > 0).then_some(()).ok_or(OUT_OF_MEMORY)?;
        let (address, properties) = (driver::reserve(len.next_multiple_of(GRANULE))?, Properties::plain(device));
        let allocation = Allocation { name: self.new_name(), address, len, context, device, ..Allocation::default() };
        let mapped = allocation.parts().try_for_each(|(address, len)| {
            let handle = make(len, properties)?;
            driver::map(address, len, handle).inspect_err(|_| _ = driver::release(handle))?;
            let piece = self.add_piece(handle, len, properties);
            self.mappings.push(Mapping { address, piece, access: 0 });
            self.release_name(piece)
        });
        let in_use = self.devices_in_use;
        let mut users = (0..u32::BITS).filter(|device| in_use & 1 << device != 0);
        let granted = mapped.and_then(|()| users.try_for_each(|device| self.grant(allocation, device)));
        granted.inspect_err(|_| _ = self.dismantle(allocation))?;
        self.allocations.push(allocation);
        Ok(allocation)
    }

    fn dismantle(&mut self, allocation: Allocation) -> Result {
        for (address, len) in allocation.parts() {
            if self.mappings.iter().any(|mapping| mapping.address == address) {
                driver::unmap(address, len)?;
                self.forget_mappings(address, len);
            }
        }
        driver::free_addresses(allocation.address, allocation.reserved_len())
    }

    /// Allocations end with their context. Pieces by themselves would outlive it.
    pub fn free_all_in(&mut self, context: usize) {
        while let Some(allocation) = self.allocations.take(|allocation| allocation.context == context) {
            let _ = self.dismantle(allocation);
        }
    }
}

/// None if the address is not ours. `is_close` says that the call is `cuIpcCloseMemHandle`.
pub fn free(address: usize, is_close: bool) -> Option<Result> {
    let found = {
        let mut table = TABLE.lock();
        let allocation = table.allocation_at(address)?;
        if allocation.address != address || is_close != (allocation.opens > 0) {
            return Some(Err(INVALID_VALUE));
        }
        if allocation.opens > 1 {
            allocation.opens -= 1;
            return Some(Ok(()));
        }
        *allocation
    };
    // Without the lock, since the GPU's work may depend on another thread's calls.
    Some(driver::wait_for(found.context).and_then(|()| {
        let mut table = TABLE.lock();
        if let Some(opened_again) = table.allocation_at(address).filter(|allocation| allocation.opens > 1) {
            opened_again.opens -= 1;
            return Ok(());
        }
        let allocation = table.allocations.take(|allocation| allocation.name == found.name).ok_or(INVALID_VALUE)?;
        table.dismantle(allocation)
    }))
}
