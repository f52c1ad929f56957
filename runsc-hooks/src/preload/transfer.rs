//! The driver's copies into the buffer and out of it, and the page faults that run ahead of them.
//!
//! Zeros are not stored in a block that is still untouched, nor read from one. That would be wrong
//! if the driver had stored something there by itself, and looking takes the very memory that we
//! mean to save. So before skipping we look at a sample, and stop at the first surprise. And such
//! blocks are taken for zeros at the restore only if the drop-in has found that they have no pages.

use core::slice::from_raw_parts;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use super::backing::{BLOCK, Backing, FAULTED, UNTOUCHED, WRITTEN};
use super::streaming::{self, Width};
use super::{buffer, channel, guard, in_phase, pool};
use crate::channel::{Phase, Word};
use crate::control::{Fallback, Slot};
use crate::sys;

/// A worker's share of a copy. It divides a block.
const SLICE: usize = 128 << 10;
/// The sample: the first slices of zeros, and then one block in so many.
const FIRST_SAMPLES: usize = 4 * BLOCK / SLICE;
const SAMPLE_INTERVAL: usize = 128;
/// How many blocks are faulted ahead of the driver; also the most that a run of zeros can waste.
const LOOKAHEAD: usize = 32;

/// Blocks before this one may be faulted ahead, from `NEXT_FAULT` on.
static FAULT_LIMIT: AtomicUsize = AtomicUsize::new(0);
static NEXT_FAULT: AtomicUsize = AtomicUsize::new(0);
static RESTORING: AtomicBool = AtomicBool::new(false);
static SAMPLED: AtomicUsize = AtomicUsize::new(0);
static SKIPS_ZEROS: AtomicBool = AtomicBool::new(true);

/// For each new buffer.
pub fn begin() {
    SAMPLED.store(0, SeqCst);
    SKIPS_ZEROS.store(true, SeqCst);
    RESTORING.store(false, SeqCst);
    NEXT_FAULT.store(0, SeqCst);
    FAULT_LIMIT.store(LOOKAHEAD, SeqCst);
}

pub struct Transfer<'a> {
    backing: &'a Backing,
    filling: bool,
    /// The end that is in the buffer, and the other.
    inside: usize,
    outside: usize,
    len: usize,
    skipped: AtomicUsize,
}

impl Transfer<'_> {
    pub fn slices(&self) -> usize {
        (self.inside + self.len).div_ceil(SLICE) - self.inside / SLICE
    }

    /// # Safety
    /// The range outside the buffer must be valid.
    pub unsafe fn copy_slice(&self, slice: usize) {
        let aligned = (self.inside / SLICE + slice) * SLICE;
        let part = aligned.max(self.inside)..(aligned + SLICE).min(self.inside + self.len);
        let (inside, outside, len) = (part.start, self.outside + (part.start - self.inside), part.len());
        let block = self.backing.offset_of(inside) / BLOCK;
        // SAFETY: the slice lies in the buffer, and in the caller's range.
        unsafe {
            if !self.filling && is_known_zero(self.backing, block) {
                core::ptr::write_bytes(outside as *mut u8, 0, len);
            } else if !self.filling {
                streaming::copy(Width::widest(), outside, inside, len);
            } else if self.can_skip(block, inside, from_raw_parts(outside as *const u8, len)) {
                self.skipped.fetch_add(len, Relaxed);
            } else {
                self.backing.claim(block, WRITTEN);
                streaming::copy(Width::widest(), inside, outside, len);
            }
        }
    }

    /// Whether `source` is zeros, and so is its place in the buffer.
    ///
    /// # Safety
    /// That place must lie in that block.
    unsafe fn can_skip(&self, block: usize, place: usize, source: &[u8]) -> bool {
        if self.backing.noted(block) == WRITTEN || !SKIPS_ZEROS.load(Relaxed) || !streaming::is_zero(source) {
            return false;
        }
        // A small copy is the driver's bookkeeping, which is the likeliest to replace something.
        let is_sample =
            self.len < SLICE || block.is_multiple_of(SAMPLE_INTERVAL) || SAMPLED.load(Relaxed) < FIRST_SAMPLES;
        if self.backing.noted(block) == UNTOUCHED && !is_sample {
            return true;
        }
        self.backing.claim(block, FAULTED);
        SAMPLED.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise, and the driver is copying there, so nobody else writes to it.
        let is_zero = streaming::is_zero(unsafe { from_raw_parts(place as *const u8, source.len()) });
        if !is_zero {
            SKIPS_ZEROS.store(false, Relaxed);
            channel(Word::Fallback).store(Fallback::NoZeroSkipping as u64, Relaxed);
        }
        is_zero
    }
}

fn is_known_zero(backing: &Backing, block: usize) -> bool {
    backing.noted(block) == UNTOUCHED && channel(Word::UntouchedIsZero).load(Relaxed) != 0
}

/// Performs a `memcpy` that reaches the buffer. False leaves it to the ordinary one.
///
/// # Safety
/// As for `memcpy`.
pub unsafe fn copy(target: usize, source: usize, len: usize) -> bool {
    let perform = |backing: &Backing| {
        let (range, filling) = (backing.range(), buffer::overlaps(target, len));
        let (inside, outside) = if filling { (target, source) } else { (source, target) };
        if inside < range.start || inside + len > range.end || buffer::overlaps(outside, len) {
            guard::await_loaded(backing, range.end);
            return false;
        }
        guard::await_loaded(backing, inside + len);
        let transfer = Transfer { backing, filling, inside, outside, len, skipped: AtomicUsize::new(0) };
        let began = sys::nanoseconds();
        // SAFETY: the caller vouches for the ranges, and waits here.
        unsafe { pool::run(&transfer) };
        let (skipped, end) = (transfer.skipped.into_inner(), backing.offset_of(inside + len));
        channel(Word::CopyNanoseconds).fetch_add(sys::nanoseconds().saturating_sub(began), Relaxed);
        channel(Word::ZeroBytes).fetch_add(skipped as u64, Relaxed);
        channel(Word::Progress).fetch_add(1, Relaxed);
        if skipped < len {
            look_ahead_from(end.div_ceil(BLOCK), filling);
        }
        if filling {
            channel(Word::CopiedBytes).fetch_add(len as u64, Relaxed);
            if let Some(host) = &backing.host {
                host.control.word(Slot::Filled.word(host.slot)).fetch_max(end as u64, SeqCst);
            }
        }
        true
    };
    buffer::is_ours() && buffer::with_backing(perform) == Some(true)
}

fn look_ahead_from(block: usize, filling: bool) {
    if !filling && in_phase(Phase::Restore) && !RESTORING.swap(true, SeqCst) {
        NEXT_FAULT.store(block, SeqCst);
    }
    NEXT_FAULT.fetch_max(block, SeqCst);
    FAULT_LIMIT.store(block + LOOKAHEAD, SeqCst);
}

/// Faults in one block that the driver will reach soon. False if there is none.
pub fn fault_ahead() -> bool {
    let claim = |next: usize| (next < FAULT_LIMIT.load(SeqCst)).then_some(next + 1);
    let Ok(block) = NEXT_FAULT.fetch_update(SeqCst, SeqCst, claim) else { return false };
    buffer::with_backing(|backing| {
        if block >= backing.blocks() || backing.block(block).end > guard::loaded_until(backing) {
            return;
        }
        if !RESTORING.load(SeqCst) {
            backing.claim(block, FAULTED);
        } else if !is_known_zero(backing, block) {
            backing.touch(block, false);
        }
    });
    true
}
