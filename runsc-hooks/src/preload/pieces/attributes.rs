//! What the driver would say about an allocation, had it made that itself.

use super::driver;
use super::table::{Allocation, Origin};

const CONTEXT: u32 = 1;
pub const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const IS_RDMA_CAPABLE: u32 = 15;
const POOL: u32 = 17;
const MAPPING_SIZE: u32 = 18;
const MAPPING_START: u32 = 19;
const MEMORY_BLOCK_ID: u32 = 20;

/// Replaces the driver's answer, which it has just stored, where that would give the pieces away.
///
/// # Safety
/// `answer` must have room for that attribute.
pub unsafe fn correct(allocation: &Allocation, attribute: u32, answer: usize) {
    let is_from_pool = allocation.origin == Origin::FromPool;
    let word = match attribute {
        CONTEXT => allocation.context,
        MEMORY_BLOCK_ID if allocation.origin == Origin::InSlab => return,
        BUFFER_ID | MEMORY_BLOCK_ID => allocation.name,
        RANGE_START => allocation.address,
        RANGE_SIZE => allocation.len,
        MAPPING_START => allocation.span.address,
        MAPPING_SIZE => allocation.span.len,
        POOL if is_from_pool => driver::default_pool(allocation.device).unwrap_or(0),
        // SAFETY: the caller's promise.
        IS_RDMA_CAPABLE if is_from_pool => return unsafe { *(answer as *mut u8) = 0 },
        // Their sizes are not documented. The driver has cleared all but the lowest bit.
        SYNC_MEMOPS | IS_LEGACY_IPC_CAPABLE | ALLOWED_HANDLE_TYPES => {
            let is_set = (attribute == IS_LEGACY_IPC_CAPABLE && !is_from_pool)
                || (attribute == SYNC_MEMOPS && allocation.syncs_copies);
            // SAFETY: the caller's promise.
            return unsafe { *(answer as *mut u8) = is_set.into() };
        }
        _ => return,
    };
    // SAFETY: the caller's promise; these attributes are words.
    unsafe { (answer as *mut usize).write_unaligned(word) };
}
