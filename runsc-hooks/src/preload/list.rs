//! A list in static memory, since the library has no allocator. Pages that are never used cost nothing.

use core::mem::MaybeUninit;
use core::ops::{Deref, DerefMut};

pub struct List<T, const CAPACITY: usize> {
    items: [MaybeUninit<T>; CAPACITY],
    len: usize,
}

impl<T: Copy, const CAPACITY: usize> List<T, CAPACITY> {
    pub const fn new() -> Self {
        Self { items: [MaybeUninit::uninit(); CAPACITY], len: 0 }
    }

    pub fn room(&self) -> usize {
        CAPACITY - self.len
    }

    /// Drops the item if there is no room.
    pub fn push(&mut self, item: T) {
        if let Some(free) = self.items.get_mut(self.len) {
            free.write(item);
            self.len += 1;
        }
    }

    /// Removes the last item that matches. The list's last takes its place.
    pub fn take(&mut self, matches: impl FnMut(&T) -> bool) -> Option<T> {
        let at = self.iter().rposition(matches)?;
        let item = self[at];
        self.len -= 1;
        self.items[at] = self.items[self.len];
        Some(item)
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }
}

impl<T, const CAPACITY: usize> Deref for List<T, CAPACITY> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items are set.
        unsafe { self.items[..self.len].assume_init_ref() }
    }
}

impl<T, const CAPACITY: usize> DerefMut for List<T, CAPACITY> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` items are set.
        unsafe { self.items[..self.len].assume_init_mut() }
    }
}
