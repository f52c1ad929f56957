//! Contexts, plain allocations, copies, and the one kernel that runsnap has. All work is done when its call returns.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use crate::{fault, gate, memory, sharing};

const INVALID_VALUE: c_int = 1;
const INVALID_CONTEXT: c_int = 201;
const READ: u32 = 1;
const READ_WRITE: u32 = 3;
const BLOCK: usize = 512 << 10;

thread_local! {
    /// A context is its device's number plus one.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

fn current_device() -> Option<u32> {
    (CURRENT.get() as u32).checked_sub(1)
}

pub extern "C" fn succeed() -> c_int {
    0
}

pub extern "C" fn pass_the_lock() -> c_int {
    gate::pass(|| 0)
}

/// With the fault `synchronize`, it is slow, and fails if the driver is locked meanwhile, as in libcuda 595.
pub extern "C" fn synchronize() -> c_int {
    let Some(code) = fault("synchronize") else { return pass_the_lock() };
    let closings = gate::closings();
    std::thread::sleep(std::time::Duration::from_millis(50));
    gate::pass(|| if gate::closings() == closings { 0 } else { code })
}

/// runsnap's first copies are those of its kernel's test.
fn fault_after_first(call: &str, calls: &AtomicI32) -> Option<c_int> {
    fault(call).filter(|_| calls.fetch_add(1, SeqCst) > 0)
}

pub extern "C" fn give_one(answer: &mut c_int) -> c_int {
    *answer = 1;
    0
}

pub extern "C" fn can_access_peer(answer: &mut c_int) -> c_int {
    *answer = fault("peer").is_none().into();
    0
}

pub extern "C" fn primary_state(_device: c_int, _flags: usize, is_active: &mut c_int) -> c_int {
    give_one(is_active)
}

pub extern "C" fn primary_context(context: &mut usize, device: c_int) -> c_int {
    *context = device as usize + 1;
    0
}

pub extern "C" fn create_context(context: &mut usize, _flags: u32, device: c_int) -> c_int {
    fault("context").unwrap_or_else(|| primary_context(context, device) + set_context(*context))
}

pub extern "C" fn set_context(context: usize) -> c_int {
    CURRENT.set(context);
    0
}

pub extern "C" fn get_context(context: &mut usize) -> c_int {
    *context = CURRENT.get();
    0
}

pub extern "C" fn get_device(device: &mut u32) -> c_int {
    current_device().map(|current| *device = current).map_or(INVALID_CONTEXT, |()| 0)
}

/// `FAKE_CUDA_FREE` is in MiB.
pub extern "C" fn measure(free: &mut usize, total: &mut usize) -> c_int {
    *total = 8 << 30;
    *free = std::env::var("FAKE_CUDA_FREE").map_or(*total, |mib| mib.parse::<usize>().unwrap() << 20);
    0
}

pub extern "C" fn allocate(address: &mut usize, len: usize) -> c_int {
    let (Some(device), mut handle) = (current_device(), 0) else {
        let mut name = 0;
        return (sharing::make(&mut name), *address = name as usize).0;
    };
    match memory::create(&mut handle, len, Some(&memory::plain(device))) {
        0 => memory::reserve(address, len) + memory::map(*address, len, 0, handle) + memory::release(handle),
        code => return code,
    };
    (0..3).map(|device| memory::set_access(*address, len, &[1, device, READ_WRITE])).sum()
}

/// The first version, which nothing here calls.
pub extern "C" fn allocate_in_32_bits() -> c_int {
    INVALID_CONTEXT
}

pub extern "C" fn free(address: usize) -> c_int {
    match gate::pass(|| memory::state().range_at(address)) {
        Some((start, len)) if start == address => memory::unmap(address, len) + memory::free_addresses(address, len),
        Some(_) => INVALID_VALUE,
        None => sharing::free(address as u64),
    }
}

pub extern "C" fn range_of(base: &mut usize, len: Option<&mut usize>, address: usize) -> c_int {
    let found = gate::pass(|| memory::state().range_at(address));
    let (start, mapped) = found.unwrap_or((address / sharing::ALLOCATION * sharing::ALLOCATION, 0));
    *base = start;
    len.into_iter().for_each(|len| *len = mapped);
    0
}

/// Each range is one of the GPU's, with the access that the work needs.
fn on_gpu(ranges: &[(usize, usize, u32)], work: impl FnOnce()) -> c_int {
    let Some(device) = current_device() else { return INVALID_CONTEXT };
    // A real driver, too, looks an address up before it waits for its lock.
    let is_allowed = ranges.iter().all(|&(address, len, access)| memory::state().allows(address, len, device, access));
    is_allowed.then(|| gate::pass(work)).map_or(INVALID_VALUE, |()| 0)
}

fn copy(target: usize, source: usize, len: usize) {
    // SAFETY: the ranges have been checked, or are the caller's.
    unsafe { std::ptr::copy(source as *const u8, target as *mut u8, len) }
}

pub extern "C" fn copy_to_gpu(target: usize, source: usize, len: usize) -> c_int {
    static CALLS: AtomicI32 = AtomicI32::new(0);
    let lost = usize::from(fault_after_first("lose-a-byte", &CALLS).is_some());
    on_gpu(&[(target, len, READ_WRITE)], || copy(target, source, len - lost))
}

pub extern "C" fn copy_from_gpu(target: usize, source: usize, len: usize) -> c_int {
    static CALLS: AtomicI32 = AtomicI32::new(0);
    fault_after_first("read", &CALLS).unwrap_or_else(|| on_gpu(&[(source, len, READ)], || copy(target, source, len)))
}

pub extern "C" fn copy_on_gpu(target: usize, source: usize, len: usize) -> c_int {
    fault("copy")
        .unwrap_or_else(|| on_gpu(&[(target, len, READ_WRITE), (source, len, READ)], || copy(target, source, len)))
}

pub extern "C" fn fill(address: usize, byte: u8, len: usize) -> c_int {
    // SAFETY: the range has been checked.
    on_gpu(&[(address, len, READ_WRITE)], || unsafe { std::ptr::write_bytes(address as *mut u8, byte, len) })
}

pub extern "C" fn give_name(name: &mut u64) -> c_int {
    sharing::make(name)
}

/// Whatever kernel is meant, it hashes blocks. The fault `hash` says after how many launches it goes wrong.
pub extern "C" fn launch(
    _: usize,
    blocks: u32,
    _: u32,
    _: u32,
    _: u32,
    _: u32,
    _: u32,
    _: u32,
    _: usize,
    arguments: &[&usize; 2],
) -> c_int {
    let (blocks, [input, output]) = (blocks as usize, arguments.map(|address| *address));
    static CALLS: AtomicI32 = AtomicI32::new(0);
    let skipped = usize::from(fault("hash").is_some_and(|sound| CALLS.fetch_add(1, SeqCst) >= sound));
    on_gpu(&[(input, blocks * BLOCK, READ), (output, blocks * 32, READ_WRITE)], || {
        for block in 0..blocks {
            // SAFETY: the range has been checked.
            let bytes = unsafe { std::slice::from_raw_parts((input + block * BLOCK) as *const u8, BLOCK) };
            let hash = blake3::hash(&bytes[skipped..]);
            copy(output + 32 * block, hash.as_bytes().as_ptr() as usize, 32);
        }
    })
}
