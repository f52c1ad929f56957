//! Making other commands wait while a checkpoint has the container paused, since runsc would refuse them.
//!
//! The gate is two byte locks on runsc's lock file for the container. They end with their
//! process, and do not meet runsc's own `flock`.

use std::fs::File;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use super::recovery::RESUME_TIMEOUT;
use crate::context::Context;
use crate::context::watchdog::Wait;
use crate::runsc::Runsc;
use crate::runsc::record::Record;
use crate::sys::locks;

/// Held while the container is paused by us.
pub const STATUS: Range<u64> = 0..1;
/// Held while a save hook runs, which a pause would freeze until its timeout.
pub const HOOK: Range<u64> = 1..2;
pub const BOTH: Range<u64> = 0..2;
const POLL: Duration = Duration::from_millis(2);

/// Without the file, everybody passes.
pub struct Gate(Option<File>);

impl Gate {
    pub fn of(runsc: &Runsc, id: &str) -> Self {
        Self(
            Record::find(runsc, id)
                .and_then(|record| File::options().read(true).write(true).open(record.lock_path()).ok()),
        )
    }

    /// Waits for the commands that are passing. `check` ends the wait with its error.
    pub async fn close(&self, context: &Context, part: &Range<u64>, check: impl Fn() -> Result<()>) -> Result<()> {
        let _wait = Wait::for_command(context, "another command on this container", Duration::ZERO);
        while let Some(file) = &self.0
            && !locks::try_lock(file, part).context("cannot lock runsc's file for the container")?
        {
            check()?;
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    pub fn open(&self) {
        self.0.iter().for_each(|file| locks::unlock(file, &BOTH));
    }

    /// Waits until it is open, and keeps it so. Says whether it had to wait.
    pub fn pass(&self, part: &Range<u64>) -> bool {
        let (began, mut has_waited) = (Instant::now(), false);
        // Only a checkpoint that has been stopped holds it for longer, and then runsc is left to refuse.
        while self.0.as_ref().is_some_and(|file| matches!(locks::try_share(file, part), Ok(false)))
            && began.elapsed() < RESUME_TIMEOUT
        {
            std::thread::sleep(POLL);
            has_waited = true;
        }
        has_waited
    }

    /// Keeps it open for as long as the program runs that this process is about to become.
    pub fn hold_through_exec(&self) {
        let _ = self.0.as_ref().map(|file| fcntl(file, FcntlArg::F_SETFD(FdFlag::empty())));
    }
}
