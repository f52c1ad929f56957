//! Page-aligned buffers from a fixed budget.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{Advice, MmapMut};
use parking_lot::{Condvar, Mutex};

/// Lends out at most `count` buffers. Waiting for one is what slows producers to the disk's pace.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    returned: Condvar,
}

struct State {
    /// A stack: the warmest buffer goes out first, and a small job never touches the rest.
    free: Vec<MmapMut>,
    count: usize,
    /// How many of them are not lent out, as other processes' share.
    withheld: usize,
}

fn allocate(size: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(size)?;
    // Huge pages make pinning for O_DIRECT cheap; small ones work too.
    let _ = memory.advise(Advice::HugePage);
    Ok(memory)
}

/// Swaps in memory that has not been touched, and so is not resident.
fn release(memory: &mut MmapMut) {
    if let Ok(untouched) = allocate(memory.len()) {
        *memory = untouched;
    }
}

impl Pool {
    pub fn new(count: usize, size: usize) -> io::Result<Self> {
        let free = (0..count).map(|_| allocate(size)).collect::<io::Result<_>>()?;
        Ok(Self(Arc::new(Shared { state: Mutex::new(State { free, count, withheld: 0 }), returned: Condvar::new() })))
    }

    /// Lends out only our share, and gives the memory of the rest back. That also shares the cores and
    /// the disk's queue, since all work needs a buffer.
    pub fn share_with(&self, others: usize, at_least: usize) {
        let mut state = self.0.state.lock();
        let withheld = state.count.saturating_sub(at_least.max(state.count / (others + 1)));
        let before = std::mem::replace(&mut state.withheld, withheld);
        for memory in state.free.iter_mut().take(withheld).skip(before) {
            release(memory);
        }
        if withheld < before {
            self.0.returned.notify_all();
        }
    }

    /// Takes the page faults now.
    pub fn populate(&self) {
        self.0.state.lock().free.iter().for_each(|memory| drop(memory.advise(Advice::PopulateWrite)));
    }

    /// The addresses of the buffers that are not lent out. They stay valid unless the pool is shared with others.
    pub fn regions(&self) -> Vec<Range<usize>> {
        let region = |memory: &MmapMut| memory.as_ptr() as usize..memory.as_ptr() as usize + memory.len();
        self.0.state.lock().free.iter().map(region).collect()
    }

    pub fn take(&self) -> Buffer {
        let mut state = self.0.state.lock();
        self.0.returned.wait_while(&mut state, |state| state.free.len() <= state.withheld);
        Buffer { memory: state.free.pop(), pool: self.0.clone() }
    }
}

/// Goes back to its pool when dropped. Its address does not change when it is moved.
pub struct Buffer {
    memory: Option<MmapMut>,
    pool: Arc<Shared>,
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
        let mut state = self.pool.state.lock();
        let Some(mut memory) = self.memory.take() else { return };
        if state.free.len() < state.withheld {
            release(&mut memory);
        }
        state.free.push(memory);
        self.pool.returned.notify_one();
    }
}
