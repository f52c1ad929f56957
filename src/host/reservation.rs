//! Memory that has been promised and is not in use yet, so that two operations are not promised the same.
//!
//! A reservation is a lease with a record in the file of leases, so it ends with its process.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::leases::{Lease, Role, held_by_others};
use super::memory::{Limit, limits_of};
use crate::context::Context;
use crate::sys::locks;

const TURN_POLL: Duration = Duration::from_millis(1);
/// Then we go on without our turn: the sandbox waits only two seconds for an answer.
const TURN_POLLS: usize = 1000;

/// The bytes, and then a hash of the name of each limit that they count against.
type Record = [[u8; 8]; 32];

pub struct Reservation {
    lease: Lease,
    pid: i32,
    bytes: u64,
}

fn key(limit: &Limit) -> [u8; 8] {
    blake3::hash(limit.name.as_bytes()).as_bytes().as_chunks().0[0]
}

fn offset_of(lease: u64) -> u64 {
    (1 + lease - Role::Reservation.leases().start) * size_of::<Record>() as u64
}

impl Reservation {
    /// An empty one, under the limits of that process.
    pub fn new(context: &Context, pid: i32) -> Self {
        Self::under(Lease::take(context, Role::Reservation), pid, &limits_of(pid))
    }

    fn under(lease: Lease, pid: i32, limits: &[Limit]) -> Self {
        let mut record = Record::default();
        // From the end, which has the host and the outermost cgroups.
        record[1..].iter_mut().zip(limits.iter().rev()).for_each(|(field, limit)| *field = key(limit));
        let reservation = Self { lease, pid, bytes: 0 };
        reservation.write(record.as_flattened());
        reservation
    }

    fn write(&self, start_of_record: &[u8]) {
        let _ = self.lease.file.as_ref().map(|file| file.write_all_at(start_of_record, offset_of(self.lease.number)));
    }

    /// To be called as the memory comes into use.
    pub fn set(&mut self, bytes: u64) {
        if std::mem::replace(&mut self.bytes, bytes) != bytes {
            self.write(&bytes.to_ne_bytes());
        }
    }

    /// Adds to it, if that fits beside all reservations. What cannot be found out is no reason to refuse.
    pub fn try_add(&mut self, bytes: u64) -> bool {
        let pid = self.pid;
        self.try_add_under(bytes, || limits_of(pid))
    }

    fn try_add_under(&mut self, bytes: u64, limits: impl FnOnce() -> Vec<Limit>) -> bool {
        let turn = u64::from(u32::MAX)..u64::from(u32::MAX) + 1;
        for _ in (0..TURN_POLLS).take_while(|_| {
            self.lease.file.as_ref().is_some_and(|file| matches!(locks::try_lock(file, &turn), Ok(false)))
        }) {
            std::thread::sleep(TURN_POLL);
        }
        // First, so that memory which comes into use meanwhile counts twice rather than not at all.
        let (others, wanted) = (self.others(), self.bytes.saturating_add(bytes));
        let fits = limits().iter().all(|limit| {
            let theirs = others.iter().filter(|record| record[1..].contains(&key(limit)));
            theirs.map(|record| u64::from_ne_bytes(record[0])).fold(wanted, u64::saturating_add) <= limit.headroom
        });
        if fits {
            self.set(wanted);
        }
        self.lease.file.iter().for_each(|file| locks::unlock(file, &turn));
        fits
    }

    fn others(&self) -> Vec<Record> {
        let Some(file) = &self.lease.file else { return Vec::new() };
        let read = |lease| {
            let mut record = Record::default();
            file.read_exact_at(record.as_flattened_mut(), offset_of(lease)).ok().map(|()| record)
        };
        held_by_others(file, Role::Reservation).into_iter().filter_map(read).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_counts_against_the_limits_that_it_shares_until_it_is_used_or_ends() {
        let state = tempfile::tempdir().unwrap();
        let limits = |cgroup: &str| {
            [("host", 100), (cgroup, 70)].map(|(name, headroom)| Limit { name: name.into(), headroom }).to_vec()
        };
        let open = |cgroup| Reservation::under(Lease::take_in(state.path(), Role::Reservation), 0, &limits(cgroup));
        let (mut first, mut neighbour, mut stranger) = (open("a"), open("a"), open("b"));
        assert!(first.try_add_under(60, || limits("a")) && !first.try_add_under(11, || limits("a")));
        assert!(!neighbour.try_add_under(11, || limits("a")));
        assert!(!stranger.try_add_under(41, || limits("b")) && stranger.try_add_under(40, || limits("b")));
        first.set(30);
        assert!(!neighbour.try_add_under(31, || limits("a")) && neighbour.try_add_under(30, || limits("a")));
        drop((first, stranger));
        // A child that another test has just forked may still share the locks.
        assert!((0..1000).any(|_| {
            std::thread::sleep(TURN_POLL);
            neighbour.try_add_under(40, || limits("a"))
        }));
    }
}
