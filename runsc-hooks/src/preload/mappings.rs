//! `mmap` and its relatives: recognising the driver's buffer, and following what becomes of it.
//!
//! The buffer is whatever large, private, writable and anonymous memory the driver's thread asks
//! for during a checkpoint. It may lie anywhere, or in a range that the driver has just reserved.

use core::ffi::c_int;
use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use super::backing::BLOCK;
use super::{buffer, channel, in_phase};
use crate::channel::{Phase, Word};
use crate::clones::fail;
use crate::clones::objects::Next;
use crate::sys::{self, ENOMEM, Errno, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_POPULATE, MAP_PRIVATE};
use crate::sys::{Mapping, PAGE, PROT_READ_WRITE, number};

/// More than a thread's stack. The smallest CUDA context needs many times this.
const SMALLEST_BUFFER: usize = 12 << 20;

static MMAP: Next = Next::new(c"mmap");
static MUNMAP: Next = Next::new(c"munmap");
static MPROTECT: Next = Next::new(c"mprotect");
static MREMAP: Next = Next::new(c"mremap");

/// The last range that the driver's thread has reserved. A fixed mapping anywhere else could be
/// one of the application's, such as pinned memory that the driver replaces.
static RESERVED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

pub fn find_next_definitions() {
    for next in [&MMAP, &MUNMAP, &MPROTECT, &MREMAP] {
        next.find();
    }
}

/// # Safety
/// `next` must be libc's wrapper of that system call, and the arguments valid for it.
unsafe fn pass_on(next: &Next, number: usize, [a, b, c, d, e, f]: [usize; 6]) -> usize {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;
    // SAFETY: the caller's promise; spare argument registers are ignored.
    unsafe {
        match next.known() {
            0 => sys::call(number, [a, b, c, d, e, f]).unwrap_or_else(fail),
            next => transmute::<usize, Function>(next)(a, b, c, d, e, f),
        }
    }
}

fn is_checkpointing_thread() -> bool {
    in_phase(Phase::Checkpoint)
        && channel(Word::Pid).load(SeqCst) == sys::pid()
        && channel(Word::Thread).load(SeqCst) == sys::thread_id()
}

/// Answers a large anonymous `mmap` on the driver's thread. None leaves it to the ordinary one.
fn answer(at: usize, len: usize, access: usize, flags: usize, caller: usize) -> Option<Result<usize, Errno>> {
    let is_fixed = flags & MAP_FIXED != 0;
    if access == 0 && at == 0 && !is_fixed {
        // Aligned, so that the buffer lies alike against huge pages in every cycle.
        let start = Mapping::reserve(len, BLOCK).ok()?.leak();
        RESERVED[0].store(start, SeqCst);
        RESERVED[1].store(start + len, SeqCst);
        return Some(Ok(start));
    }
    let is_reserved =
        at.is_multiple_of(PAGE) && RESERVED[0].load(SeqCst) <= at && at.checked_add(len)? <= RESERVED[1].load(SeqCst);
    // An allocator can map memory on this thread too, but never asks to have it filled at once.
    let driver = channel(Word::DriverStart).load(SeqCst)..channel(Word::DriverEnd).load(SeqCst);
    let is_drivers = flags & MAP_POPULATE != 0 || driver.contains(&(caller as u64));
    if access != PROT_READ_WRITE || !is_drivers || (is_fixed && !is_reserved) {
        return None;
    }
    RESERVED[1].store(0, SeqCst);
    buffer::provide(is_fixed.then_some(at), len)
}

/// # Safety
/// As for C's `mmap`. `caller` is the address that it returns to.
pub unsafe extern "C" fn map(
    at: usize,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
    caller: usize,
) -> usize {
    let (access, flags) = (access as usize, flags as usize);
    if flags & MAP_FIXED != 0 && buffer::overlaps(at, len) {
        buffer::give_up();
    }
    if len >= SMALLEST_BUFFER
        && flags & !(MAP_FIXED | MAP_NORESERVE | MAP_POPULATE) == MAP_PRIVATE | MAP_ANONYMOUS
        && is_checkpointing_thread()
        && let Some(outcome) = answer(at, len, access, flags, caller)
    {
        return outcome.unwrap_or_else(fail);
    }
    // SAFETY: the call is passed on unchanged.
    unsafe { pass_on(&MMAP, number::MMAP, [at, len, access, flags, file as usize, offset]) }
}

/// # Safety
/// As for C's `munmap`.
pub unsafe fn unmap(address: usize, len: usize) -> c_int {
    if (address..address.saturating_add(len)).contains(&RESERVED[0].load(SeqCst)) {
        RESERVED[1].store(0, SeqCst);
    }
    if buffer::overlaps(address, len)
        && let Some(end) = address.checked_add(len).and_then(|end| end.checked_next_multiple_of(PAGE))
        && let Some(taken) = buffer::take_back(address..end)
    {
        // The driver's guard pages go with the same call.
        drop(Mapping { address, len: taken.start - address });
        drop(Mapping { address: taken.end, len: end - taken.end });
        return 0;
    }
    // SAFETY: the call is passed on unchanged.
    unsafe { pass_on(&MUNMAP, number::MUNMAP, [address, len, 0, 0, 0, 0]) as c_int }
}

/// # Safety
/// As for C's `mprotect`.
pub unsafe fn protect(address: usize, len: usize, access: c_int) -> c_int {
    if buffer::overlaps(address, len) {
        buffer::give_up();
    }
    // SAFETY: the call is passed on unchanged.
    unsafe { pass_on(&MPROTECT, number::MPROTECT, [address, len, access as usize, 0, 0, 0]) as c_int }
}

/// # Safety
/// As for C's `mremap`.
pub unsafe fn remap(address: usize, len: usize, new_len: usize, flags: c_int, target: usize) -> usize {
    if buffer::overlaps(address, len) {
        // The host's file would not grow with it.
        if new_len > len && buffer::is_on_host() {
            return fail(ENOMEM);
        }
        buffer::give_up();
    }
    // SAFETY: the call is passed on unchanged.
    unsafe { pass_on(&MREMAP, number::MREMAP, [address, len, new_len, flags as usize, target, 0]) }
}
