//! The preload library. Besides what `clones` does, it stands in front of some of libc's and libcuda's functions, and passes
//! on every call but those that concern the driver's checkpoint buffer, or large allocations on a GPU.

mod backing;
mod buffer;
pub mod cuda;
pub mod gate;
mod guard;
mod list;
pub mod loader;
mod lock;
pub mod mappings;
mod pieces;
mod pool;
mod special_memory;
mod streaming;
#[cfg(program = "preload")]
mod symbols;
mod transfer;

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use crate::channel::{self, Phase, Word};

unsafe extern "C" {
    fn memmove(target: *mut u8, source: *const u8, len: usize) -> *mut u8;
}

static CHANNEL: [AtomicU64; channel::WORDS] = {
    let mut words = [const { AtomicU64::new(0) }; channel::WORDS];
    words[Word::Magic as usize] = AtomicU64::new(channel::MAGIC);
    words
};

/// The words of the channel from `first` on.
fn channel_from(first: Word) -> &'static [AtomicU64] {
    // Another process writes here, which the optimizer must not rule out.
    &core::hint::black_box(&CHANNEL)[first as usize..]
}

fn channel(word: Word) -> &'static AtomicU64 {
    &channel_from(word)[0]
}

fn in_phase(phase: Phase) -> bool {
    channel(Word::Phase).load(SeqCst) == phase as u64
}

/// Runs as a constructor.
pub extern "C" fn start() {
    mappings::find_next_definitions();
    gate::find_next_definitions();
    loader::call_in_forked_children(buffer::forget_after_fork);
    loader::call_in_forked_children(gate::forget_after_fork);
    loader::call_in_forked_children(pieces::forget_after_fork);
}

/// # Safety
/// As for C's `memcpy`.
#[inline]
pub unsafe fn copy(target: *mut u8, source: *const u8, len: usize) -> *mut u8 {
    // SAFETY: the caller vouches for both ranges. libc's `memmove` is its `memcpy` by another name.
    unsafe { if buffer::is_lent() { copy_while_lent(target, source, len) } else { memmove(target, source, len) } }
}

#[cold]
#[inline(never)]
unsafe fn copy_while_lent(target: *mut u8, source: *const u8, len: usize) -> *mut u8 {
    let ours = buffer::overlaps(target as usize, len) || buffer::overlaps(source as usize, len);
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        if !(ours && transfer::copy(target as usize, source as usize, len)) {
            memmove(target, source, len);
        }
    }
    target
}
