//! Page-aligned buffers from a fixed budget.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{Advice, MmapMut};
use parking_lot::{Condvar, Mutex};

/// Lends out at most `count` buffers. Waiting for one is what slows producers to the disk's pace.
#[derive(Clone)]
pub struct Pool(Arc<Shelf>);

struct Shelf {
    /// A stack: the warmest buffer goes out first, and a small job never touches the rest.
    free: Mutex<Vec<MmapMut>>,
    returned: Condvar,
}

impl Pool {
    pub fn new(count: usize, size: usize) -> io::Result<Self> {
        let allocate = |_| {
            let memory = MmapMut::map_anon(size)?;
            // Huge pages make pinning for O_DIRECT cheap; small ones work too.
            let _ = memory.advise(Advice::HugePage);
            Ok(memory)
        };
        let free = Mutex::new((0..count).map(allocate).collect::<io::Result<_>>()?);
        Ok(Self(Arc::new(Shelf { free, returned: Condvar::new() })))
    }

    pub fn take(&self) -> Buffer {
        let mut free = self.0.free.lock();
        self.0.returned.wait_while(&mut free, |free| free.is_empty());
        Buffer { memory: free.pop(), shelf: self.0.clone() }
    }
}

/// Goes back to its pool when dropped. Its address does not change when it is moved.
pub struct Buffer {
    memory: Option<MmapMut>,
    shelf: Arc<Shelf>,
}

impl Buffer {
    /// Swaps in new memory and never frees the old, which the kernel may still be using.
    pub(super) fn leak_memory(&mut self) {
        let replacement = MmapMut::map_anon(self.len()).ok();
        std::mem::forget(std::mem::replace(&mut self.memory, replacement));
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.memory.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.memory.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.shelf.free.lock().extend(self.memory.take());
        self.shelf.returned.notify_one();
    }
}
