//! Who else is checkpointing or restoring on this host, with no daemon to ask.
//!
//! Each process locks one byte of a shared file, its lease, in the range of its role. The kernel frees it
//! when the process ends, and nobody ever waits for a lock. The file starts with the time at which
//! any restore last made progress, and then has a record for each reservation.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::context::Context;
use crate::sys::locks;

/// Shared with the processes of earlier releases, so it keeps this name.
const FILE_NAME: &str = "seats";
const LEASES_PER_ROLE: u64 = 4096;
const RECOUNT_INTERVAL: Duration = Duration::from_millis(20);
/// A restore that has made no progress for this long waits for something else than the disk or the cores.
const STANDSTILL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Role {
    Checkpoint,
    /// A restore's gofer.
    Restore,
    /// Its command, which is there from before the sandbox boots.
    Start,
    Reservation,
}

impl Role {
    pub(super) fn leases(self) -> Range<u64> {
        self as u64 * LEASES_PER_ROLE..(self as u64 + 1) * LEASES_PER_ROLE
    }
}

/// The default is a process that takes itself to be alone.
#[derive(Default)]
pub struct Lease {
    pub(super) file: Option<File>,
    /// Its byte.
    pub(super) number: u64,
    last_count: Mutex<Option<(Instant, [usize; 3])>>,
    last_progress: Mutex<Option<Instant>>,
}

impl Lease {
    pub fn take(context: &Context, role: Role) -> Self {
        context.settings().state_directory().map(|directory| Self::take_in(&directory, role)).unwrap_or_default()
    }

    pub(super) fn take_in(directory: &Path, role: Role) -> Self {
        let file = crate::sys::files::open_state_file(directory, FILE_NAME).ok();
        let number = file.as_ref().and_then(|file| {
            let mut tries =
                role.leases().map_while(|lease| Some((lease, locks::try_lock(file, &(lease..lease + 1)).ok()?)));
            tries.find_map(|(lease, is_ours)| is_ours.then_some(lease))
        });
        let lease = number.map_or_else(Self::default, |number| Self { file, number, ..Self::default() });
        if matches!(role, Role::Restore | Role::Start) {
            lease.note_progress();
        }
        lease
    }

    /// For a restore.
    pub fn note_progress(&self) {
        let (Some(file), mut last) = (&self.file, self.last_progress.lock()) else { return };
        if last.is_none_or(|time| time.elapsed() >= RECOUNT_INTERVAL) {
            *last = Some(Instant::now());
            let _ = file.write_all_at(&milliseconds().to_ne_bytes(), 0);
        }
    }

    pub fn sees_active_restore(&self) -> bool {
        let mut time = [0; 8];
        self.others(Role::Restore) + self.others(Role::Start) > 0
            && self.file.as_ref().is_some_and(|file| file.read_exact_at(&mut time, 0).is_ok())
            && milliseconds().abs_diff(u64::from_ne_bytes(time)) < STANDSTILL.as_millis() as u64
    }

    pub fn others(&self, role: Role) -> usize {
        let (Some(file), mut last) = (&self.file, self.last_count.lock()) else { return 0 };
        let fresh = last.filter(|(time, _)| time.elapsed() < RECOUNT_INTERVAL);
        let recount = || {
            (
                Instant::now(),
                [Role::Checkpoint, Role::Restore, Role::Start].map(|role| held_by_others(file, role).len()),
            )
        };
        last.insert(fresh.unwrap_or_else(recount)).1[role as usize]
    }
}

fn milliseconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

pub(super) fn held_by_others(file: &File, role: Role) -> Vec<u64> {
    let (mut unsearched, mut held) = (vec![role.leases()], Vec::new());
    while let Some(leases) = unsearched.pop() {
        if let Some(taken) = locks::other_holder(file, &leases).filter(|taken| leases.contains(taken)) {
            unsearched.extend([leases.start..taken, taken + 1..leases.end]);
            held.push(taken);
        }
    }
    held
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leases_are_counted_by_role_and_freed() {
        let directory = tempfile::tempdir().unwrap();
        let take = |role| Lease::take_in(directory.path(), role);
        let mut leases: Vec<_> = [Role::Checkpoint, Role::Restore, Role::Checkpoint, Role::Checkpoint].map(take).into();
        let counts = |lease: &Lease| [lease.others(Role::Checkpoint), lease.others(Role::Restore)];
        assert_eq!([counts(&leases[0]), counts(&leases[1])], [[2, 1], [3, 0]]);
        leases.drain(1..3);
        std::thread::sleep(2 * RECOUNT_INTERVAL);
        assert_eq!(counts(&leases[0]), [1, 0]);
        assert_eq!(counts(&Lease::take_in("/proc/nowhere".as_ref(), Role::Restore)), [0, 0]);
    }
}
