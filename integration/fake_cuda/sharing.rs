//! The calls that share GPU memory, and managed memory. They only hand out names.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

static IMPORTS: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static MANAGED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
pub const ALLOCATION: usize = 1 << 21;

/// A real driver checkpoints such a process, and cannot restore it.
pub fn has_imports() -> bool {
    !IMPORTS.lock().unwrap().is_empty()
}

pub fn has_managed_memory() -> bool {
    !MANAGED.lock().unwrap().is_empty()
}

pub extern "C" fn make(name: &mut u64) -> c_int {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 40);
    *name = NEXT.fetch_add(ALLOCATION as u64, SeqCst);
    0
}

pub extern "C" fn import(name: &mut u64) -> c_int {
    make(name);
    IMPORTS.lock().unwrap().push(*name);
    0
}

pub extern "C" fn make_managed(name: &mut u64) -> c_int {
    make(name);
    MANAGED.lock().unwrap().push(*name);
    0
}

pub fn map(address: u64, handle: u64) -> c_int {
    let mut imports = IMPORTS.lock().unwrap();
    if imports.contains(&handle) {
        imports.push(address);
    }
    0
}

pub extern "C" fn free(name: u64) -> c_int {
    for list in [&IMPORTS, &MANAGED] {
        list.lock().unwrap().retain(|other| *other != name);
    }
    0
}

pub extern "C" fn reset() -> c_int {
    MANAGED.lock().unwrap().clear();
    0
}
