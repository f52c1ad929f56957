//! Keeping the driver off the part of its buffer that the host has yet to load.
//!
//! Our `memcpy` simply waits. For any other access, that part is mapped beyond the end of the
//! file, and the handler of the resulting SIGBUS waits instead. It cannot be `PROT_NONE`: while
//! runsc toggles a process, it stops a thread that would get SIGSEGV until the toggle has ended.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};
use core::time::Duration;

use super::backing::{BLOCK, Backing};
use super::{buffer, channel, pool};
use crate::channel::{Guard, Word};
use crate::sys::{self, number};

const SIGBUS: c_int = 7;
const BEYOND_THE_FILE: usize = 1 << 50;
const POLL: Duration = Duration::from_micros(500);
/// Each mapping holds up the workers' faults, so unless somebody waits, the guard moves this far at once.
const STRIDE: usize = 64 * BLOCK;
const MAX_LATE_FAULTS: usize = 100_000;
const NOTHING_GUARDED: usize = usize::MAX;

/// C's `struct sigaction`.
#[repr(C)]
struct Action {
    handler: usize,
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

const NO_ACTION: Action = Action { handler: 0, mask: [0; 16], flags: 0, restorer: 0 };

/// The start of C's `siginfo_t`.
#[repr(C)]
struct Signal {
    number_and_errno: [c_int; 2],
    /// Positive for a fault.
    code: c_int,
    address: usize,
}

unsafe extern "C" {
    fn sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int;
}

/// The application's action. Written only while ours is not installed.
struct Previous(UnsafeCell<Action>);
// SAFETY: see above, and `INSTALLED` orders the accesses.
unsafe impl Sync for Previous {}
static PREVIOUS: Previous = Previous(UnsafeCell::new(NO_ACTION));
static INSTALLED: AtomicBool = AtomicBool::new(false);

static GUARDED_FROM: AtomicUsize = AtomicUsize::new(NOTHING_GUARDED);
/// The furthest address that a thread has waited for.
static AWAITED: AtomicUsize = AtomicUsize::new(0);
static LATE_FAULTS: AtomicUsize = AtomicUsize::new(0);
/// Counts the buffers, so that the thread of one does not serve the next.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// Starts the thread that raises and moves the guard. It is saved with the sandbox, since after a
/// restore nothing else of ours runs before the driver does. Called on the driver's thread.
pub fn stand_by() {
    const UNBLOCK: usize = 1;
    let signals = 1u64 << (SIGBUS - 1);
    // SAFETY: the kernel reads the mask. A fault with the signal blocked would kill the process.
    let _ = unsafe { sys::call(number::SIGPROCMASK, [UNBLOCK, &raw const signals as usize, 0, 8]) };
    let answer = if pool::spawn(watch, GENERATION.load(SeqCst)) { 0 } else { Guard::Unavailable as u64 };
    channel(Word::Guard).store(answer, SeqCst);
}

/// For when the buffer is ours no more.
pub fn stand_down() {
    GENERATION.fetch_add(1, SeqCst);
    GUARDED_FROM.store(NOTHING_GUARDED, SeqCst);
    AWAITED.store(0, SeqCst);
    LATE_FAULTS.store(0, SeqCst);
    channel(Word::Guard).store(Guard::Unavailable as u64, SeqCst);
    remove_handler();
}

pub fn is_raised() -> bool {
    GUARDED_FROM.load(SeqCst) != NOTHING_GUARDED
}

extern "C" fn watch(generation: usize) -> usize {
    let step = |backing: &Backing| {
        let is_current = GENERATION.load(SeqCst) == generation;
        if is_current && channel(Word::Guard).load(SeqCst) == Guard::Asked as u64 {
            channel(Word::Guard).store(if raise(backing) { Guard::Raised } else { Guard::Unavailable } as u64, SeqCst);
        } else if is_current && is_raised() {
            advance(backing);
        }
        is_current
    };
    while buffer::with_backing(step) == Some(true) {
        sys::sleep(POLL);
    }
    0
}

/// The end of what the host has loaded, in whole blocks.
fn ready_until(backing: &Backing) -> usize {
    let ready = backing.host.as_ref().map_or(usize::MAX, |host| host.ready_bytes() as usize / BLOCK * BLOCK);
    backing.address_of(ready.min(backing.offset_of(backing.range().end))).max(backing.range().start)
}

/// Addresses below this one may be touched without waiting.
pub fn loaded_until(backing: &Backing) -> usize {
    ready_until(backing).min(GUARDED_FROM.load(SeqCst))
}

fn raise(backing: &Backing) -> bool {
    const WITH_INFO_ON_ANY_STACK: c_int = 0x4 | 0x0800_0000;
    let unloaded = loaded_until(backing)..backing.range().end;
    if unloaded.is_empty() {
        return true;
    }
    if !INSTALLED.load(SeqCst) {
        let ours = Action { handler: on_bus_error as *const () as usize, flags: WITH_INFO_ON_ANY_STACK, ..NO_ACTION };
        // SAFETY: both actions are valid, and nothing reads `PREVIOUS` before `INSTALLED` is set.
        INSTALLED.store(unsafe { sigaction(SIGBUS, &ours, PREVIOUS.0.get()) } == 0, SeqCst);
    }
    // Set even if the mapping fails, since that may have removed the old one.
    GUARDED_FROM.store(unloaded.start, SeqCst);
    backing.map_from(unloaded, BEYOND_THE_FILE) && INSTALLED.load(SeqCst)
}

fn advance(backing: &Backing) {
    let (loaded, end) = (GUARDED_FROM.load(SeqCst)..ready_until(backing), backing.range().end);
    if !loaded.is_empty() && (loaded.len() >= STRIDE || loaded.end == end || AWAITED.load(SeqCst) > loaded.start) {
        if !backing.map(loaded.clone()) {
            end_process();
        }
        GUARDED_FROM.store(if loaded.end == end { NOTHING_GUARDED } else { loaded.end }, SeqCst);
    }
}

/// A memory access cannot fail, so where the bytes will never come the process must end.
fn end_process() -> ! {
    sys::write_all(2, b"runsnap: the GPU state could not be loaded from the snapshot; ending the process\n");
    sys::kill(sys::pid());
    sys::exit(1)
}

/// Returns once the buffer may be touched below the address `end`.
pub fn await_loaded(backing: &Backing, end: usize) {
    let Some(host) = backing.host.as_ref().filter(|_| loaded_until(backing) < end) else { return };
    let began = sys::nanoseconds();
    AWAITED.fetch_max(end, SeqCst);
    let on_wait = || {
        channel(Word::Progress).fetch_add(1, Relaxed);
    };
    if !host.control.await_ready(host.slot, backing.offset_of(end).next_multiple_of(BLOCK) as u64, on_wait) {
        end_process();
    }
    // The guard's thread does nothing more once the buffer is being withdrawn.
    while GUARDED_FROM.load(SeqCst) < end && buffer::is_lent() {
        sys::sleep(POLL / 10);
    }
    channel(Word::WaitNanoseconds).fetch_add(sys::nanoseconds().saturating_sub(began), Relaxed);
}

/// Returning makes the access again.
extern "C" fn on_bus_error(_: c_int, signal: &Signal) {
    let is_fault = signal.code > 0;
    // A fault in the loaded part may have been on its way while the guard moved. If such faults go on, the file has shrunk.
    let is_guards =
        || signal.address >= GUARDED_FROM.load(SeqCst) || LATE_FAULTS.fetch_add(1, SeqCst) < MAX_LATE_FAULTS;
    if is_fault && buffer::overlaps(signal.address, 1) && is_guards() {
        buffer::with_backing(|backing| await_loaded(backing, signal.address + 1));
        return;
    }
    // The application's own. It gets it once we need the handler no more.
    buffer::with_backing(|backing| await_loaded(backing, backing.range().end));
    remove_handler();
    if !is_fault {
        // The signal stays blocked until we return.
        sys::signal_thread(sys::pid(), sys::thread_id(), SIGBUS as usize);
    }
}

/// Unless the application has replaced it meanwhile.
fn remove_handler() {
    let mut current = NO_ACTION;
    // SAFETY: the actions are valid, and `PREVIOUS` was written before `INSTALLED` was set.
    unsafe {
        if INSTALLED.swap(false, SeqCst)
            && sigaction(SIGBUS, core::ptr::null(), &mut current) == 0
            && current.handler == on_bus_error as *const () as usize
        {
            sigaction(SIGBUS, PREVIOUS.0.get(), core::ptr::null_mut());
        }
    }
}
