//! Finding an exported piece among the descriptors of a sandbox's sentry.
//!
//! The sandbox's word is not taken for which one it is. Pieces are exported one at a time, and the piece is the
//! only descriptor that is new and that the driver imports.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;

use crate::sys::cuda::{Driver, Handle};
use crate::sys::process::ExitWatch;

/// In our bundle, out of the sandbox's reach.
const PID_FILE: &str = "sentry";
const FREE_IN_A_ROW: usize = 32;

/// At a restore, only the gofer knows the sentry in time.
pub fn note_sentry(bundle: &Path, pid: i32) -> std::io::Result<()> {
    std::fs::write(bundle.join(PID_FILE), format!("{pid}\n"))
}

pub type Exported = (OwnedFd, Handle);

pub struct Sentry {
    pid: i32,
    watch: ExitWatch,
    known: HashSet<RawFd>,
}

impl Sentry {
    pub fn new(pid: i32) -> Result<Self> {
        Ok(Self { pid, watch: ExitWatch::new(pid).context("the sandbox has ended")?, known: HashSet::new() })
    }

    /// None until the gofer has noted it.
    pub fn noted_pid(bundle: &Path) -> Option<i32> {
        std::fs::read_to_string(bundle.join(PID_FILE)).ok()?.strip_suffix('\n')?.parse().ok()
    }

    pub fn has_ended(&self) -> bool {
        self.watch.exits_within(Duration::ZERO)
    }

    fn descriptors(&self) -> Result<impl Iterator<Item = RawFd> + use<>> {
        let entries =
            std::fs::read_dir(format!("/proc/{}/fd", self.pid)).context("cannot list the sandbox's descriptors")?;
        Ok(entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
    }

    pub fn note_descriptors(&mut self) -> Result<()> {
        self.known = self.descriptors()?.collect();
        Ok(())
    }

    /// None unless there is exactly one.
    pub fn new_piece(&self, driver: Driver) -> Result<Option<Exported>> {
        // Listing a thousand descriptors takes longer than all else for a piece, and the kernel gives out the lowest.
        let mut found = self.pieces_among(0.., FREE_IN_A_ROW, driver)?;
        if found.is_empty() {
            found = self.pieces_among(self.descriptors()?, usize::MAX, driver)?;
        }
        Ok(found.pop().filter(|_| found.is_empty()))
    }

    /// It stops after `most_free` new numbers in a row that are not in use.
    fn pieces_among(
        &self,
        numbers: impl Iterator<Item = RawFd>,
        most_free: usize,
        driver: Driver,
    ) -> Result<Vec<Exported>> {
        let (mut found, mut free) = (Vec::new(), 0);
        for number in numbers.filter(|number| !self.known.contains(number)) {
            match self.watch.copy_descriptor(number) {
                Err(Errno::EBADF) if free == most_free => break,
                Err(Errno::EBADF) => free += 1,
                copy => {
                    let copy =
                        copy.context("cannot take a descriptor from the sandbox, which needs the right to trace it")?;
                    found.extend(driver.import(copy.as_fd()).map(|handle| (copy, handle)));
                    free = 0;
                }
            }
        }
        Ok(found)
    }
}
