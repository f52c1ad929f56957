//! The driver's lock. As in a real one it is a pthread rwlock, so calls that wait for it own it once it is opened.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use nix::libc::{self, pthread_rwlock_t, timespec};

const TIMEOUT: Duration = Duration::from_secs(20);

struct Lock(UnsafeCell<pthread_rwlock_t>);
// SAFETY: only pthread's functions touch it.
unsafe impl Sync for Lock {}
static LOCK: Lock = Lock(UnsafeCell::new(libc::PTHREAD_RWLOCK_INITIALIZER));
static CLOSINGS: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    fn pthread_rwlock_timedwrlock(lock: *mut pthread_rwlock_t, deadline: &timespec) -> c_int;
}

pub fn closings() -> u32 {
    CLOSINGS.load(SeqCst)
}

/// Whether the calls under way have ended in time.
pub fn close() -> bool {
    CLOSINGS.fetch_add(1, SeqCst);
    let deadline = (SystemTime::UNIX_EPOCH.elapsed().unwrap() + TIMEOUT).as_secs();
    // SAFETY: the lock is static.
    unsafe { pthread_rwlock_timedwrlock(LOCK.0.get(), &timespec { tv_sec: deadline as i64, tv_nsec: 0 }) == 0 }
}

/// On the thread that has closed it.
pub fn open() {
    // SAFETY: the lock is static, and ours.
    unsafe { libc::pthread_rwlock_unlock(LOCK.0.get()) };
}

pub fn pass<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: the lock is static.
    unsafe { libc::pthread_rwlock_rdlock(LOCK.0.get()) };
    let outcome = call();
    open();
    outcome
}
