//! A mutex that needs nothing of libc.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use crate::sys::{self, number};

const FREE: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;
const PRIVATE_WAIT: usize = 128;
const PRIVATE_WAKE: usize = 129;

pub struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through the one `Held`.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Held<'a, T>(&'a Lock<T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { state: AtomicU32::new(FREE), value: UnsafeCell::new(value) }
    }

    fn futex(&self, operation: usize, value: u32) {
        // SAFETY: the kernel reads at most the word.
        let _ = unsafe { sys::call(number::FUTEX, [self.state.as_ptr() as usize, operation, value as usize, 0]) };
    }

    pub fn lock(&self) -> Held<'_, T> {
        if self.state.compare_exchange(FREE, HELD, SeqCst, SeqCst).is_err() {
            while self.state.swap(AWAITED, SeqCst) != FREE {
                self.futex(PRIVATE_WAIT, AWAITED);
            }
        }
        Held(self)
    }

    /// # Safety
    /// The thread that may hold it must be gone, as in a forked child.
    pub unsafe fn take_over(&self) -> Held<'_, T> {
        self.state.store(HELD, SeqCst);
        Held(self)
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: we hold the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: we hold the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        if self.0.state.swap(FREE, SeqCst) == AWAITED {
            self.0.futex(PRIVATE_WAKE, 1);
        }
    }
}
