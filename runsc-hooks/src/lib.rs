//! What runs inside the sandbox. docs/internals/gpu.md explains how the parts work together.
//!
//! Cargo builds this as an ordinary library, for the host's use of `control` and for the tests.
//! runsnap's `build.rs` builds it twice more, with `program="tool"` and `program="preload"`.
//! Those run in other people's images, so they use no `std` and next to nothing of libc.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(program = "tool", no_main)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("runsnap supports Linux on x86-64 only");

#[cfg(not(program = "preload"))]
extern crate alloc;

pub mod channel;
pub mod control;
#[cfg(any(program = "tool", program = "preload"))]
#[allow(unsafe_code)]
pub mod exports;
pub mod hand_over;
#[cfg(not(program = "tool"))]
#[allow(unsafe_code)]
pub mod preload;
#[allow(unsafe_code)]
pub mod socket;
#[allow(unsafe_code)]
pub mod sys;
#[cfg(not(program = "preload"))]
pub mod tool;
