//! The list of what this process has of GPU memory that a checkpoint may be unable to bring back.
//! The drop-in reads only the counts, in the channel.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use super::channel_from;
use super::list::List;
use super::lock::Lock;
use crate::channel::{Special, Word};

/// What does not fit stays counted for good.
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

static LIST: Lock<List<Entry, CAPACITY>> = Lock::new(List::new());
static SERIAL: AtomicU64 = AtomicU64::new(0);

pub fn count(kind: Special) -> &'static AtomicU64 {
    &channel_from(Word::FirstSpecial)[kind as usize]
}

/// The kind of the first entry whose name matches.
pub fn find(matches: impl Fn(Name) -> bool) -> Option<Special> {
    LIST.lock().iter().find(|entry| matches(entry.name)).map(|entry| entry.kind)
}

/// Notes what `call` makes, if it gives a name. It is counted beforehand, so that a checkpoint
/// which locks the process just as the call returns still sees it.
pub fn add(kind: Special, call: impl FnOnce() -> Option<Name>) {
    count(kind).fetch_add(1, SeqCst);
    let Some(name) = call() else {
        count(kind).fetch_sub(1, SeqCst);
        return;
    };
    LIST.lock().push(Entry { kind, name, serial: SERIAL.fetch_add(1, SeqCst) });
}

/// Forgets at most `limit` entries whose names match, if `call` succeeds. Those that are made
/// meanwhile stay: another thread may already have been given the same name again.
pub fn remove(limit: usize, matches: impl Fn(Name) -> bool, call: impl FnOnce() -> bool) {
    let first_new = SERIAL.load(SeqCst);
    if call() {
        let mut list = LIST.lock();
        for entry in
            core::iter::from_fn(|| list.take(|entry| entry.serial < first_new && matches(entry.name))).take(limit)
        {
            count(entry.kind).fetch_sub(1, SeqCst);
        }
    }
}
