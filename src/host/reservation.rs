//! Memory that has been promised and is not in use yet, so that two operations are not promised the same.
//!
//! Each reservation is a locked file in the state directory. One whose process has ended counts
//! for nothing, and its file serves the next.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::memory::{Limit, limits_of};
use crate::context::Context;

const TURN_POLL: Duration = Duration::from_millis(1);
/// Then we go on without our turn: the sandbox waits only two seconds for an answer.
const TURN_POLLS: usize = 1000;

pub struct Reservation {
    /// The bytes, and then the names of the limits that they count against. None if it cannot be made.
    entry: Option<(PathBuf, File)>,
    pid: i32,
    bytes: u64,
}

impl Reservation {
    /// An empty one, under the limits of that process.
    pub fn new(context: &Context, pid: i32) -> Self {
        let entry = context.settings().state_directory().ok().and_then(|state| claim(&state, &limits_of(pid)).ok());
        Self { entry, pid, bytes: 0 }
    }

    /// To be called as the memory comes into use.
    pub fn set(&mut self, bytes: u64) {
        if let Some((_, file)) = self.entry.as_ref().filter(|_| bytes != self.bytes) {
            let _ = file.write_all_at(&bytes.to_ne_bytes(), 0);
        }
        self.bytes = bytes;
    }

    /// Adds to it, if that fits beside all reservations. What cannot be found out is no reason to refuse.
    pub fn try_add(&mut self, bytes: u64) -> bool {
        let pid = self.pid;
        self.try_add_under(bytes, || limits_of(pid))
    }

    fn try_add_under(&mut self, bytes: u64, limits: impl FnOnce() -> Vec<Limit>) -> bool {
        let _turn = self.entry.as_ref().and_then(|(path, _)| take_turn(path.parent()?));
        // First, so that memory which comes into use meanwhile counts twice rather than not at all.
        let others = self.entry.as_ref().map(|(path, _)| others_beside(path)).unwrap_or_default();
        let wanted = self.bytes.saturating_add(bytes);
        let fits = limits().iter().all(|limit| {
            let theirs = others.iter().filter(|(_, names)| names.contains(&limit.name)).map(|(bytes, _)| *bytes);
            theirs.fold(wanted, u64::saturating_add) <= limit.headroom
        });
        if fits {
            self.set(wanted);
        }
        fits
    }
}

fn claim(state: &Path, limits: &[Limit]) -> io::Result<(PathBuf, File)> {
    let directory = state.join("reservations");
    DirBuilder::new().recursive(true).mode(0o711).create(&directory)?;
    let names: Vec<_> = limits.iter().map(|limit| &limit.name).collect();
    let contents = [vec![0; 8], serde_json::to_vec(&names)?].concat();
    for number in 0.. {
        let path = directory.join(format!("{number}"));
        let mut options = File::options();
        let file = std::os::unix::fs::OpenOptionsExt::mode(options.write(true).create(true), 0o600).open(&path)?;
        if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            file.set_len(0).and_then(|()| file.write_all_at(&contents, 0))?;
            return Ok((path, file));
        }
    }
    unreachable!("there are fewer processes than numbers")
}

fn take_turn(directory: &Path) -> Option<File> {
    let directory = File::open(directory).ok()?;
    let is_ours = |_| directory.try_lock().inspect_err(|_| std::thread::sleep(TURN_POLL)).is_ok();
    (0..TURN_POLLS).any(is_ours).then_some(directory)
}

fn others_beside(own: &Path) -> Vec<(u64, Vec<String>)> {
    let read = |path: PathBuf| {
        matches!(File::open(&path).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock)).then_some(())?;
        let contents = fs::read(path).ok()?;
        let (bytes, names) = contents.split_first_chunk()?;
        Some((u64::from_ne_bytes(*bytes), serde_json::from_slice(names).ok()?))
    };
    let paths = fs::read_dir(own.with_file_name("")).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path != own).filter_map(read).collect()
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
        let open = |cgroup| Reservation { entry: claim(state.path(), &limits(cgroup)).ok(), pid: 0, bytes: 0 };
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
