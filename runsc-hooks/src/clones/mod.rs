//! The library that every container gets, so that its clones do not share their random numbers. The GPU's preload
//! library contains it. docs/internals/dependencies.md has the design.
//!
//! It has to load in any image, so it needs nothing but a few of libc's oldest functions.

pub mod children;
mod node;
pub mod objects;
pub mod openssl;
#[cfg(any(program = "preload", program = "clones"))]
mod symbols;

use core::ffi::c_int;

use crate::sys::Errno;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
}

/// Runs as a constructor.
pub extern "C" fn start() {
    children::start();
    openssl::start();
    node::start();
}

/// What a function of libc's returns after that failure.
pub fn fail(errno: Errno) -> usize {
    // SAFETY: libc returns this thread's own `errno`.
    unsafe { *__errno_location() = errno };
    usize::MAX
}
