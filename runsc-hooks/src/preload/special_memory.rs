//! The list of what this process has of GPU memory that a checkpoint may be unable to bring back.
//! The drop-in reads only the counts, in the channel.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use core::time::Duration;

use super::channel_from;
use crate::channel::{Special, Word};
use crate::sys;

/// What does not fit stays counted for good. Pages that are never used cost nothing.
const CAPACITY: usize = 1 << 16;

/// How the driver's calls name it.
#[derive(Clone, Copy, PartialEq)]
pub enum Name {
    /// It ends with its context too.
    Pointer {
        address: usize,
        context: usize,
        device: usize,
    },
    Handle(usize),
    /// A mapping keeps the memory of a released handle.
    Mapping(usize),
    Pool(usize),
}

#[derive(Clone, Copy)]
struct Entry {
    kind: Special,
    name: Name,
    serial: u64,
}

struct List(UnsafeCell<[MaybeUninit<Entry>; CAPACITY]>);
// SAFETY: it is reached only through `locked`.
unsafe impl Sync for List {}
static LIST: List = List(UnsafeCell::new([MaybeUninit::uninit(); CAPACITY]));
static LEN: AtomicUsize = AtomicUsize::new(0);
static LOCK: AtomicBool = AtomicBool::new(false);
static SERIAL: AtomicU64 = AtomicU64::new(0);

fn locked<T>(work: impl FnOnce(&mut [MaybeUninit<Entry>; CAPACITY]) -> T) -> T {
    while LOCK.swap(true, SeqCst) {
        sys::sleep(Duration::from_micros(20));
    }
    // SAFETY: we hold the lock.
    let result = work(unsafe { &mut *LIST.0.get() });
    LOCK.store(false, SeqCst);
    result
}

fn count(kind: Special) -> &'static AtomicU64 {
    &channel_from(Word::FirstSpecial)[kind as usize]
}

/// The kind of the first entry whose name matches.
pub fn find(matches: impl Fn(Name) -> bool) -> Option<Special> {
    if LEN.load(SeqCst) == 0 {
        return None;
    }
    locked(|list| {
        // SAFETY: the first `LEN` entries are set.
        let mut entries = list[..LEN.load(SeqCst)].iter().map(|entry| unsafe { entry.assume_init() });
        entries.find(|entry| matches(entry.name)).map(|entry| entry.kind)
    })
}

/// Notes what `call` makes, if it gives a name. It is counted beforehand, so that a checkpoint
/// which locks the process just as the call returns still sees it.
pub fn add(kind: Special, call: impl FnOnce() -> Option<Name>) {
    count(kind).fetch_add(1, SeqCst);
    let Some(name) = call() else {
        count(kind).fetch_sub(1, SeqCst);
        return;
    };
    locked(|list| {
        if let Some(free) = list.get_mut(LEN.load(SeqCst)) {
            free.write(Entry { kind, name, serial: SERIAL.fetch_add(1, SeqCst) });
            LEN.fetch_add(1, SeqCst);
        }
    });
}

/// Forgets at most `limit` entries whose names match, if `call` succeeds. Those that are made
/// meanwhile stay: another thread may already have been given the same name again.
pub fn remove(limit: usize, matches: impl Fn(Name) -> bool, call: impl FnOnce() -> bool) {
    let first_new = SERIAL.load(SeqCst);
    if !call() || LEN.load(SeqCst) == 0 {
        return;
    }
    locked(|list| {
        let mut removed = 0;
        for at in (0..LEN.load(SeqCst)).rev() {
            // SAFETY: the first `LEN` entries are set, and removing one moves only later ones.
            let entry = unsafe { list[at].assume_init() };
            if removed < limit && entry.serial < first_new && matches(entry.name) {
                list[at] = list[LEN.fetch_sub(1, SeqCst) - 1];
                count(entry.kind).fetch_sub(1, SeqCst);
                removed += 1;
            }
        }
    });
}
