//! Fast, verified snapshots of gVisor sandboxes, GPU state included.
//!
//! This is the library under the `runsnap` command, for a node agent or a shim to embed. Its calls block, and any
//! number of them can run at once on different threads. It installs no signal handler and never exits the process.
//! It tells what it does through [`tracing`], under the target `runsnap`.
//!
//! ```no_run
//! use runsnap::{CheckpointOptions, Context, RestoreOptions, Settings, Snapshot};
//!
//! let settings = Settings::load("/usr/local/bin/runsnap")?.with_runsc_flags(["--root=/run/sandboxes"]);
//! let context = Context::new(settings);
//!
//! let mut options = CheckpointOptions::new("server", "/snapshots/monday");
//! options.leave_running = true;
//! let report = runsnap::checkpoint(&context, options)?;
//! println!("paused for {:.2} s", report.pause_seconds);
//!
//! assert!(Snapshot::open(&context, "/snapshots/monday")?.verify()?.damage.is_empty());
//! runsnap::restore(&context, RestoreOptions::new("clone", "/snapshots/monday", "/srv/bundle"))?;
//! # Ok::<(), runsnap::Error>(())
//! ```
//!
//! Another thread can watch or cancel a call through a clone of its [`Context`]. docs/library.md says what else
//! an embedding program needs to know, and docs/architecture.md maps the code.

#![warn(missing_docs)]

mod api;
mod cli;
mod context;
mod disk;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod gofer;
mod gpu;
mod host;
mod log;
mod operation;
mod remote;
mod runsc;
mod store;
mod sys;

pub use api::checkpoint::{CheckpointOptions, GpuBuffer, checkpoint};
pub use api::fork::{ForkCopy, ForkOptions, fork};
pub use api::housekeeping::{prune, snapshots};
pub use api::restore::{RestoreOptions, restore};
pub use api::rollback::{RollbackOptions, rollback};
pub use api::snapshot::{Inspection, Snapshot, Verification, pull};
#[doc(hidden)]
pub use cli::main;
pub use context::Context;
pub use context::meter::Progress;
pub use context::settings::Settings;
pub use error::{Damage, Error, ErrorKind, Fallback};
pub use operation::checkpoint::CheckpointReport;
pub use operation::fork::ForkReport;
pub use operation::listing::{ListedSnapshot, Listing};
pub use operation::prune::{PruneOptions, PruneReport};
pub use operation::restore::RestoreReport;
pub use operation::rollback::RollbackReport;
pub use remote::TransferReport;
pub use runsc::Status;
pub use store::{Compression, Sizes};
