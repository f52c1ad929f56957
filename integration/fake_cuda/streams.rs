//! Streams, events and pools. All work is done when its call returns, so no event is ever pending.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::{gate, work};

const NOT_SUPPORTED: c_int = 801;

pub extern "C" fn context_of(_stream: usize, context: &mut usize) -> c_int {
    work::get_context(context)
}

pub extern "C" fn is_capturing(_stream: usize, status: &mut u32) -> c_int {
    *status = 0;
    0
}

pub extern "C" fn pool_of(pool: &mut usize, device: c_int) -> c_int {
    *pool = 100 + device as usize;
    0
}

/// The fake's own pools count nothing.
pub extern "C" fn pool_attribute(_pool: usize, _attribute: u32, value: &mut u64) -> c_int {
    *value = 0;
    0
}

pub extern "C" fn address_of_host_memory(on_gpu: &mut usize, address: usize) -> c_int {
    *on_gpu = address;
    0
}

pub extern "C" fn write_value(_stream: usize, word: &AtomicU32, value: u32) -> c_int {
    gate::pass(|| word.store(value, SeqCst));
    0
}

pub extern "C" fn unsupported() -> c_int {
    NOT_SUPPORTED
}
