//! The driver's lock: calls that reach the GPU wait while a process is not running, and locking waits for them.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

static IS_CLOSED: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

pub fn set_closed(is_closed: bool) {
    IS_CLOSED.store(is_closed, SeqCst);
    while is_closed && INSIDE.load(SeqCst) > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn pass<T>(call: impl FnOnce() -> T) -> T {
    loop {
        if !IS_CLOSED.load(SeqCst) {
            INSIDE.fetch_add(1, SeqCst);
            if !IS_CLOSED.load(SeqCst) {
                return (call(), INSIDE.fetch_sub(1, SeqCst)).0;
            }
            INSIDE.fetch_sub(1, SeqCst);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
