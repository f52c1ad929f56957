//! Workers that share each of the driver's copies, and fault pages in between.
//!
//! A copy takes tens of microseconds, less than waking a thread, so workers spin. The caller
//! works too and waits only for slices already taken: with no worker at all it still finishes.

use core::ffi::c_int;
use core::hint::spin_loop;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicUsize};
use core::time::Duration;

use super::transfer::{self, Transfer};
use super::{buffer, channel, channel_from, in_phase};
use crate::channel::{CPU_WORDS, Phase, Word};
use crate::sys::{self, number};

/// About a millisecond.
const SPINS_BEFORE_SLEEP: u32 = 20_000;
const NAP: Duration = Duration::from_micros(500);
const NAPS_BEFORE_EXIT: u32 = 400;

type ThreadMain = extern "C" fn(usize) -> usize;

unsafe extern "C" {
    #[cfg_attr(program = "preload", link_name = "pthread_create@GLIBC_2.2.5")]
    fn pthread_create(thread: *mut usize, attributes: usize, main: ThreadMain, argument: usize) -> c_int;
    #[cfg_attr(program = "preload", link_name = "pthread_detach@GLIBC_2.2.5")]
    fn pthread_detach(thread: usize) -> c_int;
}

/// On a cache line of its own, since many cores spin on it.
#[repr(align(128))]
struct Counter(AtomicUsize);

static UNCLAIMED: Counter = Counter(AtomicUsize::new(0));
static UNFINISHED: Counter = Counter(AtomicUsize::new(0));
/// The address of the caller's `Transfer`, valid while slices are unfinished.
static CURRENT: AtomicUsize = AtomicUsize::new(0);
static IN_USE: AtomicBool = AtomicBool::new(false);
static WORKERS: AtomicUsize = AtomicUsize::new(0);

/// After a fork, which copies the counters but not the threads.
pub fn reset() {
    [&UNCLAIMED.0, &UNFINISHED.0, &WORKERS].into_iter().for_each(|counter| counter.store(0, SeqCst));
    IN_USE.store(false, SeqCst);
}

/// Starts a detached thread that takes none of the application's signals.
pub fn spawn(main: ThreadMain, argument: usize) -> bool {
    const SET_MASK: usize = 2;
    // libc keeps signals 32 to 34 for itself, and `setuid` waits for every thread to take one.
    let (all, mut before, mut thread) = (!(0b111u64 << 31), 0u64, 0);
    // SAFETY: the masks and the thread's handle are valid for the calls that use them.
    unsafe {
        let _ = sys::call(number::SIGPROCMASK, [SET_MASK, &raw const all as usize, &raw mut before as usize, 8]);
        let started = pthread_create(&mut thread, 0, main, argument) == 0;
        let _ = sys::call(number::SIGPROCMASK, [SET_MASK, &raw const before as usize, 0, 8]);
        started && pthread_detach(thread) == 0
    }
}

/// Adds a worker if one is missing. Each adds the next, which keeps that off the driver's thread.
pub fn grow() {
    let wanted = if in_phase(Phase::Idle) { 0 } else { channel(Word::Workers).load(SeqCst) as usize };
    if let Ok(number) = WORKERS.fetch_update(SeqCst, SeqCst, |count| (count < wanted).then_some(count + 1))
        && !spawn(work, number)
    {
        WORKERS.fetch_sub(1, SeqCst);
        channel(Word::Workers).store(0, SeqCst);
    }
}

/// # Safety
/// The transfer's ranges must be valid until this returns.
pub unsafe fn run(transfer: &Transfer) {
    if transfer.slices() < 2 || IN_USE.swap(true, SeqCst) {
        // SAFETY: the caller's promise.
        return (0..transfer.slices()).for_each(|slice| unsafe { transfer.copy_slice(slice) });
    }
    CURRENT.store(core::ptr::from_ref(transfer) as usize, SeqCst);
    UNFINISHED.0.store(transfer.slices(), SeqCst);
    UNCLAIMED.0.store(transfer.slices(), SeqCst);
    grow();
    while copy_one_slice() {}
    let mut spins = 0;
    while UNFINISHED.0.load(SeqCst) > 0 {
        // A worker that has lost its core needs this one more than we do.
        spins += 1;
        if spins < SPINS_BEFORE_SLEEP { spin_loop() } else { sys::sleep(Duration::from_micros(50)) }
    }
    IN_USE.store(false, SeqCst);
}

fn copy_one_slice() -> bool {
    let Ok(left) = UNCLAIMED.0.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) else { return false };
    // SAFETY: `run` keeps the transfer and its ranges alive until this slice is finished.
    unsafe {
        let transfer = &*(CURRENT.load(SeqCst) as *const Transfer);
        transfer.copy_slice(transfer.slices() - left);
    }
    UNFINISHED.0.fetch_sub(1, SeqCst);
    true
}

extern "C" fn work(number: usize) -> usize {
    grow();
    let cpus = channel_from(Word::FirstCpus);
    if cpus.iter().any(|word| word.load(SeqCst) != 0) {
        // SAFETY: the kernel reads the mask, which has that many words.
        let _ = unsafe { sys::call(number::SCHED_SETAFFINITY, [0, 8 * CPU_WORDS, cpus.as_ptr() as usize]) };
    }
    // A fault takes as long as ten copies, so a third of the workers stay free for those.
    let faults = number % 3 != 2;
    let mut idle = 0;
    while idle < SPINS_BEFORE_SLEEP + NAPS_BEFORE_EXIT && buffer::is_lent() {
        if copy_one_slice() || (faults && transfer::fault_ahead()) {
            idle = 0;
        } else if idle < SPINS_BEFORE_SLEEP {
            idle += 1;
            spin_loop();
        } else if in_phase(Phase::Idle) {
            break;
        } else {
            idle += 1;
            sys::sleep(NAP);
        }
    }
    WORKERS.fetch_sub(1, SeqCst);
    0
}
