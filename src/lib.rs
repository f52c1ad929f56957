//! runsnap: fast, verified snapshots of gVisor sandboxes. docs/architecture.md maps the code.
//!
//! This is a library only so that the fuzz targets can link it. The interface is the command.

mod alarm;
mod checkpoint;
mod cli;
mod convert;
mod disk;
mod doctor;
mod error;
mod facts;
mod fallback;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod gofer;
mod gpu;
mod host;
mod location;
mod meter;
mod ranges;
mod remote;
mod restore;
mod runsc;
mod settings;
mod store;
mod sys;
#[cfg(test)]
mod testing;
mod watchdog;
mod workers;

#[doc(hidden)]
pub use cli::main;
