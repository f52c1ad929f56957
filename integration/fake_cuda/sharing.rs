//! The calls that share GPU memory, and managed memory. They only hand out names.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

static IMPORTS: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static MANAGED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
const ALLOCATION: u64 = 1 << 21;

/// A real driver checkpoints such a process, and cannot restore it.
pub fn has_imports() -> bool {
    !IMPORTS.lock().unwrap().is_empty()
}

pub fn has_managed_memory() -> bool {
    !MANAGED.lock().unwrap().is_empty()
}

extern "C" fn make(name: &mut u64) -> c_int {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 40);
    *name = NEXT.fetch_add(ALLOCATION, SeqCst);
    0
}

extern "C" fn import(name: &mut u64) -> c_int {
    make(name);
    IMPORTS.lock().unwrap().push(*name);
    0
}

extern "C" fn make_managed(name: &mut u64) -> c_int {
    make(name);
    MANAGED.lock().unwrap().push(*name);
    0
}

extern "C" fn map(address: u64, _len: u64, _offset: u64, handle: u64) -> c_int {
    let mut imports = IMPORTS.lock().unwrap();
    if imports.contains(&handle) {
        imports.push(address);
    }
    0
}

extern "C" fn free(name: u64) -> c_int {
    for list in [&IMPORTS, &MANAGED] {
        list.lock().unwrap().retain(|other| *other != name);
    }
    0
}

extern "C" fn reset() -> c_int {
    MANAGED.lock().unwrap().clear();
    0
}

extern "C" fn base_of(base: &mut u64, _len: u64, address: u64) -> c_int {
    *base = address / ALLOCATION * ALLOCATION;
    0
}

/// Each function under its symbol, and for `cuGetProcAddress` under its name without the version.
macro_rules! export {
    ($($symbol:literal = $function:ident),* $(,)?) => {
        $(const _: () = {
            #[unsafe(export_name = $symbol)]
            #[unsafe(naked)]
            extern "C" fn symbol() {
                std::arch::naked_asm!("jmp {}", sym $function)
            }
        };)*

        fn find(name: &str) -> Option<usize> {
            let all = [$(($symbol, $function as *const () as usize)),*];
            all.into_iter().find(|(symbol, _)| symbol.trim_end_matches("_v2") == name).map(|(_, address)| address)
        }
    };
}

export! {
    "cuGetProcAddress_v2" = look_up,
    "cuMemAlloc_v2" = make,
    "cuMemCreate" = make,
    "cuMulticastCreate" = make,
    "cuIpcGetMemHandle" = make,
    "cuMemExportToShareableHandle" = make,
    "cuMemAllocManaged" = make_managed,
    "cuIpcOpenMemHandle_v2" = import,
    "cuMemImportFromShareableHandle" = import,
    "cuMemPoolImportFromShareableHandle" = import,
    "cuMemMap" = map,
    "cuMemFree_v2" = free,
    "cuIpcCloseMemHandle" = free,
    "cuMemRelease" = free,
    "cuMemUnmap" = free,
    "cuMemPoolDestroy" = free,
    "cuDevicePrimaryCtxReset_v2" = reset,
    "cuMemGetAddressRange_v2" = base_of,
}

unsafe extern "C" fn look_up(name: *const c_char, address: &mut usize) -> c_int {
    // SAFETY: the API promises a string.
    find(unsafe { CStr::from_ptr(name) }.to_str().unwrap()).map(|found| *address = found).map_or(500, |()| 0)
}
