//! The preload library. It stands in front of `mmap`, `munmap` and `memcpy`, and passes on
//! every call but the driver's for its checkpoint buffer.

mod backing;
mod buffer;
mod pool;
mod streaming;

use core::ffi::{c_char, c_int, c_void};
use core::mem::transmute;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::channel::{self, Phase, Word};
use crate::sys::{self, Errno, MAP_ANONYMOUS, MAP_POPULATE, MAP_PRIVATE, PROT_READ_WRITE, number};

const RTLD_NEXT: *mut c_void = usize::MAX as _;
/// The smallest CUDA context needs hundreds of times more.
const SMALLEST_BUFFER: usize = 4 << 20;

unsafe extern "C" {
    #[cfg_attr(program = "preload", link_name = "dlsym@GLIBC_2.2.5")]
    fn dlsym(library: *mut c_void, name: *const c_char) -> usize;
    fn memmove(target: *mut u8, source: *const u8, len: usize) -> *mut u8;
    safe fn __errno_location() -> *mut c_int;
}

static CHANNEL: [AtomicU64; channel::WORDS] = {
    let mut words = [const { AtomicU64::new(0) }; channel::WORDS];
    words[Word::Magic as usize] = AtomicU64::new(channel::MAGIC);
    words
};

fn channel(word: Word) -> &'static AtomicU64 {
    // Another process writes here, which the optimizer must not rule out.
    &core::hint::black_box(&CHANNEL)[word as usize]
}

fn in_phase(phase: Phase) -> bool {
    channel(Word::Phase).load(SeqCst) == phase as u64
}

/// The definitions behind ours, which may be an allocator's or a sanitizer's.
static NEXT_MMAP: AtomicUsize = AtomicUsize::new(0);
static NEXT_MUNMAP: AtomicUsize = AtomicUsize::new(0);

/// Runs as a constructor. Looking them up on first use could recurse through an allocator.
pub extern "C" fn find_next_definitions() {
    for (next, name) in [(&NEXT_MMAP, c"mmap"), (&NEXT_MUNMAP, c"munmap")] {
        // SAFETY: the name is NUL-terminated.
        next.store(unsafe { dlsym(RTLD_NEXT, name.as_ptr()) }, Relaxed);
    }
}

fn fail(errno: Errno) -> usize {
    // SAFETY: libc returns this thread's own `errno`.
    unsafe { *__errno_location() = errno };
    usize::MAX
}

/// # Safety
/// As for C's `mmap`.
pub unsafe fn map(at: usize, len: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> usize {
    let shaped_like_the_buffer = at == 0
        && flags as usize == MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE
        && access as usize == PROT_READ_WRITE
        && len >= SMALLEST_BUFFER;
    if shaped_like_the_buffer
        && in_phase(Phase::Checkpoint)
        && channel(Word::Pid).load(SeqCst) == sys::pid()
        && channel(Word::Thread).load(SeqCst) == sys::thread_id()
        && let Some(outcome) = buffer::provide(len)
    {
        return outcome.unwrap_or_else(fail);
    }
    type Mmap = unsafe extern "C" fn(usize, usize, c_int, c_int, c_int, i64) -> usize;
    // SAFETY: either way the call is passed on unchanged, and the symbol `mmap` has that type.
    unsafe {
        match NEXT_MMAP.load(Relaxed) {
            0 => sys::call(number::MMAP, [at, len, access as usize, flags as usize, file as usize, offset as usize])
                .unwrap_or_else(fail),
            next => transmute::<usize, Mmap>(next)(at, len, access, flags, file, offset),
        }
    }
}

/// # Safety
/// As for C's `munmap`.
pub unsafe fn unmap(address: usize, len: usize) -> c_int {
    if buffer::contains(address) && buffer::take_back(address, len) {
        return 0;
    }
    // SAFETY: either way the call is passed on unchanged, and the symbol `munmap` has that type.
    unsafe {
        match NEXT_MUNMAP.load(Relaxed) {
            0 => sys::call(number::MUNMAP, [address, len]).unwrap_or_else(fail) as c_int,
            next => transmute::<usize, unsafe extern "C" fn(usize, usize) -> c_int>(next)(address, len),
        }
    }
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
    let ours = buffer::contains(target as usize) || buffer::contains(source as usize);
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        if !(ours && buffer::copy(target as usize, source as usize, len)) {
            memmove(target, source, len);
        }
    }
    target
}
