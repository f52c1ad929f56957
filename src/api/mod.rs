//! The library's public calls. Each turns its options into a request, and runs an operation under its context.
//! What is public here is a promise to every later release.

pub mod checkpoint;
pub mod fork;
pub mod housekeeping;
pub mod restore;
pub mod rollback;
pub mod snapshot;

use std::ffi::OsString;

use anyhow::{Result, ensure};

use crate::context::Context;
use crate::runsc::flags::Flags;
use crate::sys::leftovers::Scratch;

/// Removes what interrupted commands have left on this host.
pub fn sweep(context: &Context) {
    let places = [std::env::temp_dir(), crate::operation::fork::IN_MEMORY.into()];
    places.into_iter().chain(context.settings().state_directory()).for_each(|place| Scratch::sweep(&place));
    crate::gpu::sweep_bundles(context, crate::operation::journal::Journal::has_set_aside);
}

fn parse_flags(words: &[OsString]) -> Result<Flags> {
    let (flags, arguments) = Flags::parse_verb(words, |_| false);
    ensure!(
        arguments.is_empty(),
        "{:?} is in runsc_flags, and is not a flag; write each as --name=value",
        arguments[0]
    );
    Ok(flags)
}
