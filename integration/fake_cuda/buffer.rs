//! The buffer of a checkpoint: as drivers 580 to 595 use it, and as a later one might.

use std::ffi::c_void;
use std::hint::black_box;

use nix::libc::{self, MAP_ANONYMOUS, MAP_FIXED, MAP_POPULATE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

const PAGE: usize = 4096;
const STAGING: usize = 2 << 20;
/// Keeps the pieces off the buffer's page boundaries.
const HEADER: usize = 64;
/// The real buffer's length is not a round number either.
const TRAILER: usize = 68_688;
const READ_WRITE: i32 = PROT_READ | PROT_WRITE;
const PRIVATE: i32 = MAP_PRIVATE | MAP_ANONYMOUS;

/// `FAKE_CUDA_HABIT`. No real driver is known to have one.
fn has_habit(name: &str) -> bool {
    std::env::var("FAKE_CUDA_HABIT").is_ok_and(|habit| habit == name)
}

pub struct Buffer {
    start: usize,
    memory_len: usize,
    /// What `munmap` is given.
    mapping: (usize, usize),
}

/// # Safety
/// With `MAP_FIXED`, the range must be the caller's.
unsafe fn map(at: usize, len: usize, access: i32, flags: i32) -> Option<usize> {
    // SAFETY: the caller's promise.
    let address = unsafe { libc::mmap(at as *mut c_void, len, access, flags, -1, 0) };
    (address != libc::MAP_FAILED).then_some(address as usize)
}

/// Ascending pieces, but for two near the end that change places.
fn pieces(len: usize) -> Vec<(usize, usize)> {
    let mut pieces: Vec<_> = (0..len).step_by(STAGING).map(|start| (start, STAGING.min(len - start))).collect();
    let count = pieces.len();
    pieces.swap(count - 2, count - 3);
    pieces
}

/// # Safety
/// Both ranges must be valid.
unsafe fn copy(target: usize, source: usize, len: usize) {
    // The library does not stand in front of `memmove`.
    let function = if has_habit("no-memcpy") { libc::memmove } else { libc::memcpy };
    // SAFETY: the caller's promise.
    unsafe { black_box(function)(target as *mut c_void, source as *const c_void, len) };
}

impl Buffer {
    pub fn map(memory_len: usize) -> Option<Self> {
        let spare = if has_habit("trims") { 4 * STAGING } else { 0 };
        let len = HEADER + memory_len + TRAILER + spare;
        let filled = if has_habit("unpopulated") { PRIVATE } else { PRIVATE | MAP_POPULATE };
        // SAFETY: the fixed mappings and `mprotect` lie in ranges that have just been reserved.
        let (start, mapping) = unsafe {
            if has_habit("mprotect") {
                let start = map(0, len, PROT_NONE, PRIVATE)?;
                libc::mprotect(start as *mut c_void, len, READ_WRITE);
                (start, (start, len))
            } else if crate::major_version() >= 595 {
                let reserved = map(0, len + 2 * PAGE, PROT_NONE, PRIVATE)?;
                let start = map(reserved + PAGE, len, READ_WRITE, filled | MAP_FIXED);
                if start.is_none() {
                    libc::munmap(reserved as *mut c_void, len + 2 * PAGE);
                }
                (start?, (reserved, len + 2 * PAGE))
            } else {
                map(0, len, READ_WRITE, filled).map(|start| (start, (start, len)))?
            }
        };
        Some(Self { start, memory_len, mapping })
    }

    /// Where a word is stored without `memcpy`: among the zeros of the second quarter, and at the very end.
    fn marks(&self) -> [usize; 2] {
        [self.memory_len * 3 / 8, self.memory_len + TRAILER - 8].map(|offset| self.start + HEADER + offset)
    }

    pub fn fill(&mut self, memory: &[u8]) {
        // SAFETY: every address lies in the buffer, and every piece in the memory too.
        unsafe {
            if has_habit("poisons") {
                libc::memset(self.start as *mut c_void, 0xa5, HEADER + memory.len());
            }
            for (at, len) in pieces(memory.len()) {
                if !has_habit("skips-zeros") || memory[at..at + len].iter().any(|byte| *byte != 0) {
                    copy(self.start + HEADER + at, memory.as_ptr() as usize + at, len);
                }
            }
            if has_habit("direct") {
                self.marks().into_iter().for_each(|mark| (mark as *mut u64).write_volatile(0x5eed));
            }
            if has_habit("trims") {
                let end = (self.start + HEADER + memory.len() + TRAILER).next_multiple_of(PAGE);
                libc::munmap(end as *mut c_void, self.mapping.0 + self.mapping.1 - end);
                self.mapping.1 = end - self.mapping.0;
            }
        }
    }

    /// None if the buffer is not as it was left.
    pub fn drain(self) -> Option<Vec<u8>> {
        // SAFETY: as in `fill`, and the mapping is ours.
        unsafe {
            // The end first, on a thread of its own, while a restore is least likely to have loaded it.
            let (marks, is_direct) = (self.marks(), has_habit("direct"));
            let read_end = move || (marks[1] as *const u64).read_volatile() == 0x5eed;
            (!is_direct || std::thread::spawn(read_end).join().unwrap()).then_some(())?;
            let mut memory = vec![0xee; self.memory_len];
            for (at, len) in pieces(memory.len()) {
                copy(memory.as_mut_ptr() as usize + at, self.start + HEADER + at, len);
            }
            if is_direct {
                let word = &mut memory[marks[0] - self.start - HEADER..][..8];
                (word == 0x5eed_u64.to_ne_bytes()).then(|| word.fill(0))?;
            }
            (libc::munmap(self.mapping.0 as *mut c_void, self.mapping.1) == 0).then_some(memory)
        }
    }
}
