//! What runs inside the sandbox. docs/internals/gpu.md explains how the parts work together.
//!
//! Cargo builds this as an ordinary library, for the host's use of `control` and for the tests.
//! runsnap's `build.rs` builds it again for each `program`: `tool`, `preload` and `clones`.
//! Those run in other people's images, so they use no `std` and next to nothing of libc.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(program = "tool", no_main)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("runsnap supports Linux on x86-64 only");

#[cfg(not(any(program = "preload", program = "clones")))]
extern crate alloc;

#[cfg(any(program = "preload", program = "clones"))]
#[macro_use]
mod export_macros;

pub mod channel;
#[cfg(not(program = "tool"))]
#[allow(unsafe_code)]
pub mod clones;
pub mod control;
#[cfg(any(program = "tool", program = "preload", program = "clones"))]
#[allow(unsafe_code)]
pub mod exports;
pub mod hand_over;
#[cfg(not(any(program = "tool", program = "clones")))]
#[allow(unsafe_code)]
pub mod preload;
#[allow(unsafe_code)]
pub mod socket;
#[allow(unsafe_code)]
pub mod sys;
#[cfg(not(any(program = "preload", program = "clones")))]
pub mod tool;
