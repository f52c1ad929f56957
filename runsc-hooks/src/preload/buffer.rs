//! The buffer that we lend the driver in place of its own, from `mmap` to `munmap`.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::backing::{BLOCK, Backing};
use super::streaming::{self, Width};
use super::{channel, in_phase, pool};
use crate::channel::{Phase, Word};
use crate::control::{Placement, Slot};
use crate::sys::{self, ENOMEM, Errno};

const PAGE: usize = 4096;
/// A worker's share of a copy. It divides a block.
const SLICE: usize = 128 << 10;
/// How many blocks are faulted ahead of the driver; also the most that a run of zeros can waste.
const LOOKAHEAD: usize = 32;

/// The lent range. The length is 0 when there is none, which is all that most calls look at.
static START: AtomicUsize = AtomicUsize::new(0);
static LEN: AtomicUsize = AtomicUsize::new(0);
static OWNER: AtomicU64 = AtomicU64::new(0);
/// The threads inside `with_backing`.
static USERS: AtomicUsize = AtomicUsize::new(0);
/// Blocks before this one may be faulted ahead, from `NEXT_FAULT` on.
static FAULT_LIMIT: AtomicUsize = AtomicUsize::new(0);
static NEXT_FAULT: AtomicUsize = AtomicUsize::new(0);
static RESTORING: AtomicBool = AtomicBool::new(false);

/// The lent or kept memory. Changed only by the driver's `mmap` and `munmap`, while `LEN` is 0
/// and no user is left.
struct Current(UnsafeCell<Option<Backing>>);
// SAFETY: see above; users only get shared references, and `Backing` changes through atomics.
unsafe impl Sync for Current {}
static CURRENT: Current = Current(UnsafeCell::new(None));

#[inline]
pub fn is_lent() -> bool {
    LEN.load(Relaxed) != 0
}

pub fn contains(address: usize) -> bool {
    let len = LEN.load(SeqCst);
    address.wrapping_sub(START.load(SeqCst)) < len
}

/// A forked child has a copy of these statics, but not the memory that they describe.
fn is_ours() -> bool {
    OWNER.load(SeqCst) == sys::pid()
}

fn with_backing<T>(work: impl FnOnce(&Backing) -> T) -> Option<T> {
    USERS.fetch_add(1, SeqCst);
    // SAFETY: `withdraw` clears `LEN` and then waits for the users before it changes anything.
    let result = if LEN.load(SeqCst) == 0 { None } else { unsafe { &*CURRENT.0.get() }.as_ref().map(work) };
    USERS.fetch_sub(1, SeqCst);
    result
}

fn withdraw() -> Option<Backing> {
    LEN.store(0, SeqCst);
    while USERS.load(SeqCst) > 0 {
        sys::sleep(core::time::Duration::from_micros(50));
    }
    // SAFETY: no user is left, and none can enter while `LEN` is 0.
    unsafe { (*CURRENT.0.get()).take() }
}

/// # Safety
/// Only after `withdraw`, and before `LEN` is set again.
unsafe fn deposit(backing: Backing) {
    // SAFETY: the caller's promise.
    unsafe { *CURRENT.0.get() = Some(backing) };
}

/// Answers the driver's `mmap`. None leaves it to the ordinary one.
pub fn provide(len: usize) -> Option<Result<usize, Errno>> {
    if !is_ours() {
        USERS.store(0, SeqCst);
        core::mem::forget(withdraw());
        pool::reset();
        OWNER.store(sys::pid(), SeqCst);
    }
    if is_lent() {
        return None;
    }
    let began = sys::nanoseconds();
    channel(Word::BufferBytes).store(len as u64, SeqCst);
    let backing = match Backing::obtain(len, withdraw()) {
        Ok(backing) => backing?,
        Err(super::backing::NoRoom) => {
            channel(Word::Placement).store(Placement::Refused as u64, SeqCst);
            return Some(Err(ENOMEM));
        }
    };
    let (start, placement) = (backing.start, if backing.host.is_some() { Placement::Host } else { Placement::Process });
    channel(Word::Placement).store(placement as u64, SeqCst);
    // SAFETY: just withdrawn.
    unsafe { deposit(backing) };
    RESTORING.store(false, SeqCst);
    NEXT_FAULT.store(0, SeqCst);
    FAULT_LIMIT.store(LOOKAHEAD, SeqCst);
    START.store(start, SeqCst);
    LEN.store(len, SeqCst);
    pool::grow();
    channel(Word::AllocateNanoseconds).store(sys::nanoseconds().saturating_sub(began), SeqCst);
    Some(Ok(start))
}

/// Answers a `munmap` inside the buffer. False leaves it to the ordinary one.
pub fn take_back(address: usize, len: usize) -> bool {
    if !is_ours() {
        return false;
    }
    let whole = address == START.load(SeqCst) && len.div_ceil(PAGE) == LEN.load(SeqCst).div_ceil(PAGE);
    let Some(backing) = withdraw() else { return false };
    if !whole {
        backing.hand_over();
    } else if backing.host.is_some() {
        // At once: its file may be removed as soon as the driver has returned.
        drop(backing);
    } else if channel(Word::Keep).load(SeqCst) != 0 && backing.notes_are_reliable {
        // SAFETY: just withdrawn.
        unsafe { deposit(backing) };
    } else {
        backing.drop_in_background();
    }
    whole
}

/// One of the driver's copies, into the buffer or out of it.
pub struct Transfer<'a> {
    backing: &'a Backing,
    filling: bool,
    offset: usize,
    /// The end that is not in the buffer.
    outside: usize,
    len: usize,
    skipped: AtomicUsize,
}

impl Transfer<'_> {
    pub fn slices(&self) -> usize {
        (self.offset + self.len).div_ceil(SLICE) - self.offset / SLICE
    }

    /// # Safety
    /// The range outside the buffer must be valid.
    pub unsafe fn copy_slice(&self, slice: usize) {
        let aligned = (self.offset / SLICE + slice) * SLICE;
        let (start, end) = (aligned.max(self.offset), (aligned + SLICE).min(self.offset + self.len));
        let (inside, outside, len) = (self.backing.start + start, self.outside + (start - self.offset), end - start);
        let is_zero = self.backing.is_known_zero(start / BLOCK);
        // SAFETY: the slice lies in the buffer, and in the caller's range.
        unsafe {
            if self.filling && is_zero && streaming::is_zero(core::slice::from_raw_parts(outside as *const u8, len)) {
                self.skipped.fetch_add(len, Relaxed);
            } else if self.filling {
                self.backing.note_written(start / BLOCK);
                streaming::copy(Width::widest(), inside, outside, len);
            } else if is_zero {
                core::ptr::write_bytes(outside as *mut u8, 0, len);
            } else {
                streaming::copy(Width::widest(), outside, inside, len);
            }
        }
    }
}

/// Performs a `memcpy` that has an end in the buffer. False leaves it to the ordinary one.
///
/// # Safety
/// As for `memcpy`.
pub unsafe fn copy(target: usize, source: usize, len: usize) -> bool {
    let perform = |backing: &Backing| {
        let filling = contains(target);
        let (inside, outside) = if filling { (target, source) } else { (source, target) };
        if contains(source) {
            await_loaded(backing, source - backing.start + len);
        }
        let offset = inside - backing.start;
        let transfer = Transfer { backing, filling, offset, outside, len, skipped: AtomicUsize::new(0) };
        let began = sys::nanoseconds();
        // SAFETY: the caller vouches for the ranges, and waits here.
        unsafe { pool::run(&transfer) };
        let skipped = transfer.skipped.into_inner();
        channel(Word::CopyNanoseconds).fetch_add(sys::nanoseconds().saturating_sub(began), Relaxed);
        channel(Word::ZeroBytes).fetch_add(skipped as u64, Relaxed);
        channel(Word::Progress).fetch_add(1, Relaxed);
        if skipped < len {
            look_ahead_from((offset + len).div_ceil(BLOCK), filling);
        }
        if let Some(host) = backing.host.as_ref().filter(|_| filling) {
            host.control.word(Slot::Filled.word(host.slot)).fetch_max((offset + len) as u64, SeqCst);
        }
    };
    is_ours() && with_backing(perform).is_some()
}

/// `memcpy` cannot fail, so where the bytes will never come the process must end.
fn await_loaded(backing: &Backing, end: usize) {
    let Some(host) = &backing.host else { return };
    let mut began = None;
    let on_wait = || {
        began.get_or_insert_with(sys::nanoseconds);
        channel(Word::Progress).fetch_add(1, Relaxed);
    };
    if !host.control.await_ready(host.slot, end as u64, on_wait) {
        sys::write_all(2, b"runsnap: the GPU state could not be loaded from the snapshot; ending the process\n");
        sys::kill(sys::pid());
        sys::exit(1);
    }
    if let Some(began) = began {
        channel(Word::WaitNanoseconds).fetch_add(sys::nanoseconds().saturating_sub(began), Relaxed);
    }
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
    with_backing(|backing| backing.touch(block, !RESTORING.load(SeqCst)));
    true
}
