//! Where chunks end. A page's content decides, so that moved memory is cut the same way again.

use crate::sys::PAGE;

const MIN_PAGES: usize = 16;
pub const MAX_PAGES: usize = 256;
pub const MAX_CHUNK: usize = MAX_PAGES * PAGE;
/// One page in this many may end a chunk, which makes the average 256 KiB.
const ODDS: u64 = 48;

/// A cheap digest of a page. It is zero for a page of zeros and for no other.
pub fn fingerprint(page: &[u8]) -> u64 {
    let sum = page.as_chunks().0.iter().fold(0u64, |sum, word| sum.wrapping_add(u64::from_le_bytes(*word)));
    if sum == 0 && page.iter().fold(0, |bits, byte| bits | byte) == 0 {
        return 0;
    }
    let mixed = (sum ^ sum >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) | 1
}

/// Whether the page with this fingerprint ends a chunk that has `pages` pages with it.
pub fn ends_chunk(fingerprint: u64, pages: usize) -> bool {
    pages >= MAX_PAGES || (pages >= MIN_PAGES && (fingerprint >> 32).is_multiple_of(ODDS))
}
