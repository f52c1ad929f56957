//! The buffer that we lend the driver in place of its own, from `mmap` to `munmap`.

use core::cell::UnsafeCell;
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use core::time::Duration;

use super::backing::{BLOCK, Backing, NoRoom};
use super::{channel, guard, pool, transfer};
use crate::channel::Word;
use crate::control::{Fallback, Placement};
use crate::sys::{self, ENOMEM, Errno, Mapping, PAGE};

/// The lent range. The length is 0 when there is none, which is all that most calls look at.
static START: AtomicUsize = AtomicUsize::new(0);
static LEN: AtomicUsize = AtomicUsize::new(0);
static OWNER: AtomicU64 = AtomicU64::new(0);
/// The threads inside `with_backing`.
static USERS: AtomicUsize = AtomicUsize::new(0);
/// Set while a thread zeroes the kept buffer.
static CLEARING: AtomicBool = AtomicBool::new(false);

/// The lent or kept memory. Changed only by the driver's calls, while `LEN` is 0 and no user is left.
struct Current(UnsafeCell<Option<Backing>>);
// SAFETY: see above; users only get shared references, and `Backing` changes through atomics.
unsafe impl Sync for Current {}
static CURRENT: Current = Current(UnsafeCell::new(None));

#[inline]
pub fn is_lent() -> bool {
    LEN.load(Relaxed) != 0
}

pub fn overlaps(address: usize, len: usize) -> bool {
    let (lent, start) = (LEN.load(SeqCst), START.load(SeqCst));
    lent != 0 && address < start + lent && start < address.saturating_add(len)
}

pub fn is_on_host() -> bool {
    with_backing(|backing| backing.host.is_some()) == Some(true)
}

/// A forked child has a copy of these statics, but not the memory that they describe.
pub fn is_ours() -> bool {
    OWNER.load(SeqCst) == sys::pid()
}

pub fn with_backing<T>(work: impl FnOnce(&Backing) -> T) -> Option<T> {
    USERS.fetch_add(1, SeqCst);
    // SAFETY: `withdraw` clears `LEN` and then waits for the users before it changes anything.
    let result = if LEN.load(SeqCst) == 0 { None } else { unsafe { &*CURRENT.0.get() }.as_ref().map(work) };
    USERS.fetch_sub(1, SeqCst);
    result
}

fn withdraw() -> Option<Backing> {
    LEN.store(0, SeqCst);
    while USERS.load(SeqCst) > 0 || CLEARING.load(SeqCst) {
        sys::sleep(Duration::from_micros(50));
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

/// What a forked child has inherited of its parent's buffer.
fn inherited() -> Option<Backing> {
    USERS.store(0, SeqCst);
    CLEARING.store(false, SeqCst);
    pool::reset();
    withdraw()
}

/// A child that kept the host's file open or mapped would tie its snapshots to that file.
pub extern "C" fn forget_after_fork() {
    if !is_lent() {
        return;
    }
    if let Some(Backing { memory, host, .. }) = inherited() {
        // The mappings are kept from children, but for the instant in which the guard moves.
        if !guard::is_raised() {
            memory.leak();
        }
        core::mem::forget(host.map(|host| host.control));
    }
    guard::stand_down();
}

/// Answers the driver's `mmap`, at `at` if it insists. None leaves it to the ordinary one.
pub fn provide(at: Option<usize>, len: usize) -> Option<Result<usize, Errno>> {
    if !is_ours() {
        core::mem::forget(inherited());
        OWNER.store(sys::pid(), SeqCst);
    }
    if is_lent() {
        channel(Word::Fallback).store(Fallback::NotRecognised as u64, SeqCst);
        return None;
    }
    let began = sys::nanoseconds();
    channel(Word::BufferBytes).store(len as u64, SeqCst);
    let place = match at {
        Some(address) => Mapping { address, len: len.next_multiple_of(PAGE) },
        None => Mapping::reserve(len, BLOCK).ok()?,
    };
    let backing = match Backing::obtain(place, withdraw()) {
        Ok(backing) => backing,
        Err((place, refusal)) => {
            if at.is_some() {
                place.leak();
            }
            let NoRoom = refusal?;
            channel(Word::Placement).store(Placement::Refused as u64, SeqCst);
            return Some(Err(ENOMEM));
        }
    };
    let (range, on_host) = (backing.range(), backing.host.is_some());
    channel(Word::Placement).store(if on_host { Placement::Host } else { Placement::Process } as u64, SeqCst);
    // SAFETY: just withdrawn.
    unsafe { deposit(backing) };
    transfer::begin();
    channel(Word::BufferStart).store(range.start as u64, SeqCst);
    START.store(range.start, SeqCst);
    LEN.store(range.len(), SeqCst);
    if on_host {
        guard::stand_by();
    }
    pool::grow();
    channel(Word::AllocateNanoseconds).store(sys::nanoseconds().saturating_sub(began), SeqCst);
    Some(Ok(range.start))
}

/// Answers a `munmap` that reaches the buffer. Returns the part that has been dealt with.
pub fn take_back(unmapped: Range<usize>) -> Option<Range<usize>> {
    let lent = START.load(SeqCst)..START.load(SeqCst) + LEN.load(SeqCst);
    if !is_ours() || lent.start < unmapped.start || unmapped.end < lent.end {
        give_up();
        return None;
    }
    let backing = withdraw()?;
    guard::stand_down();
    if backing.host.is_some() {
        // At once: its file may be removed as soon as the driver has returned.
        backing.return_to_host();
    } else if channel(Word::Keep).load(SeqCst) != 0 {
        // SAFETY: just withdrawn.
        unsafe { deposit(backing) };
        CLEARING.store(true, SeqCst);
        if !pool::spawn(clear_kept, 0) {
            clear_kept(0);
        }
    } else {
        backing.drop_in_background();
    }
    Some(lent)
}

extern "C" fn clear_kept(_: usize) -> usize {
    // SAFETY: `withdraw` waits for `CLEARING` before it changes anything.
    unsafe { &*CURRENT.0.get() }.iter().for_each(Backing::clear);
    CLEARING.store(false, SeqCst);
    0
}

/// The driver is changing the buffer's mapping, or a part of it: from now on it is the driver's
/// alone. The host's file stays held until the drop-in sees that nothing maps it.
pub fn give_up() {
    if !is_ours() {
        return;
    }
    with_backing(|backing| guard::await_loaded(backing, backing.range().end));
    if let Some(backing) = withdraw() {
        backing.memory.leak();
    }
    guard::stand_down();
}
