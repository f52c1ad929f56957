//! runsnap: fast, verified snapshots of gVisor sandboxes. docs/architecture.md maps the code.
//!
//! This is a library only so that the fuzz targets can link it. The interface is the command.

mod cli;
mod context;
mod disk;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod gofer;
mod gpu;
mod host;
mod operation;
mod remote;
mod runsc;
mod store;
mod sys;

#[doc(hidden)]
pub use cli::main;
