//! What a checkpoint has yet to undo, kept where the next runsnap finds it if this one dies.
//!
//! A journal is a locked directory under runsc's root, named for the sandbox's process. It also
//! holds the checkpoint's scratch files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::context::watchdog::Wait;
use crate::remote::Token;
use crate::runsc::call::CallLock;
use crate::runsc::record::Record;
use crate::runsc::{Runsc, State, Status};
use crate::sys::locks;
use crate::sys::paths::absolute_text_path;
use crate::sys::process::start_time;

/// One byte for the pending undo, which is changed in place so that a full disk cannot prevent it,
/// and then an `Entry`.
const RECORD: &str = "record";
const CALLS: &str = "calls";
/// The pid of the process that last took the lock.
const HOLDER: &str = "holder";
/// A child that a killed holder was just starting has its locks, until that child's program begins.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);
/// Its time is that of runsc's record after our pause, or 0 before. A later change is somebody else's.
const PAUSED: &str = "paused";
/// Exists while the sandbox's network may have to be let through again.
const DISCONNECTED: &str = "disconnected";
/// Exists while a rollback may have the container's record in here.
pub const ROLLBACK: &str = "rollback";
/// Until we have seen `runsc pause` end, any change is taken for its work.
const PAUSE_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum PendingUndo {
    Nothing = b'-',
    /// The container is paused, or about to be.
    Resume = b'r',
    /// The save hook has been started, so a resume is due even without a pause: it runs the other half.
    HookResume = b'h',
    /// `runsc resume` has been started. A second one after a failure would crash the sandbox.
    Resuming = b'w',
    /// The sandbox has a hook that fails, and that could not be replaced.
    BrokenHook = b'b',
}

/// All that a journal says is left to undo.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pending {
    pub undo: PendingUndo,
    /// Whether the sandbox may be dropping its packets.
    pub reconnect: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub container: String,
    sandbox_start: Option<u64>,
    pub snapshot: PathBuf,
    /// If that is a URL.
    pub token: Option<Token>,
    /// What its hook and its CUDA phase may take. The key is the one that earlier releases read and write.
    #[serde(rename = "patience")]
    pub timeout: Duration,
}

pub struct Journal {
    pub path: PathBuf,
    pub call_lock: Arc<CallLock>,
    pub sandbox: i32,
    lock: File,
    /// Whether it has come from `take_over`, and so is left for the next runsnap to remove the data.
    is_successor: bool,
    /// Whether it has an earlier holder's entry, whose data has yet to be removed.
    has_inherited: AtomicBool,
}

fn all_journals(runsc: &Runsc) -> PathBuf {
    runsc.root().join("runsnap")
}

fn read_entry(journal: &Path) -> Option<Entry> {
    serde_json::from_slice(fs::read(journal.join(RECORD)).ok()?.get(1..)?).ok()
}

fn holder_has_died(journal: &Path) -> bool {
    let holder = fs::read_to_string(journal.join(HOLDER)).ok().and_then(|pid| pid.parse().ok());
    holder.is_some_and(|pid| start_time(pid).is_none())
}

impl Journal {
    pub fn lock(runsc: &Runsc, state: &State) -> Result<Self> {
        let path = all_journals(runsc).join(state.pid.to_string());
        let journal = Self::try_lock(&path, state.pid)
            .with_context(|| format!("cannot use {}; make room there", path.display()))?;
        let under_way = format!("a checkpoint, suspend or resume of {:?} is under way; wait for it to end", state.id);
        journal.ok_or_else(|| crate::error::ErrorKind::Busy.error(under_way))
    }

    /// Whether any checkpoint under this root is under way or unfinished.
    pub fn any_exists(runsc: &Runsc) -> bool {
        fs::read_dir(all_journals(runsc)).is_ok_and(|mut journals| journals.next().is_some())
    }

    /// That of this container's last checkpoint, if it has died.
    pub fn left_behind(runsc: &Runsc, id: &str) -> Option<Self> {
        let sandbox = Self::any_exists(runsc).then(|| Record::find(runsc, id)?.read()?.sandbox)??.pid;
        let path = Some(all_journals(runsc).join(sandbox.to_string())).filter(|path| path.join(RECORD).exists())?;
        Self::try_lock(&path, sandbox).ok()?
    }

    /// Whether a rollback has that container out of runsc's sight.
    pub fn has_set_aside(runsc: &Runsc, id: &str) -> bool {
        let mut all = fs::read_dir(all_journals(runsc)).into_iter().flatten().flatten().map(|entry| entry.path());
        all.any(|path| path.join(ROLLBACK).exists() && read_entry(&path).is_some_and(|entry| entry.container == id))
    }

    /// Those that no container's record leads to: its sandbox has ended, or a rollback has died.
    pub fn orphans(runsc: &Runsc) -> impl Iterator<Item = Self> {
        fs::read_dir(all_journals(runsc)).into_iter().flatten().flatten().filter_map(|entry| {
            let sandbox = entry.file_name().to_str()?.parse().ok()?;
            let is_orphan = start_time(sandbox).is_none() || entry.path().join(ROLLBACK).exists();
            is_orphan.then(|| Self::try_lock(&entry.path(), sandbox).ok())??
        })
    }

    pub(super) fn try_lock(path: &Path, sandbox: i32) -> io::Result<Option<Self>> {
        let began = Instant::now();
        loop {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                lock => lock?,
            };
            if !locks::try_lock_whole(&lock)? {
                if !holder_has_died(path) || began.elapsed() > RELEASE_TIMEOUT {
                    return Ok(None);
                }
                std::thread::sleep(POLL);
                continue;
            }
            // Its last holder removes it before letting go.
            if lock.metadata()?.nlink() > 0 {
                File::options().append(true).create(true).open(path.join(CALLS))?;
                // A full disk must not prevent a recovery.
                let _ = fs::write(path.join(HOLDER), std::process::id().to_string());
                let call_lock = Arc::new(CallLock::new(path.join(CALLS)));
                let has_inherited = path.join(RECORD).exists().into();
                return Ok(Some(Self {
                    path: path.into(),
                    call_lock,
                    sandbox,
                    lock,
                    is_successor: false,
                    has_inherited,
                }));
            }
        }
    }

    pub fn begin(&self, container: &str, (snapshot, token): (&Path, Option<Token>), timeout: Duration) -> Result<()> {
        let snapshot = if token.is_some() { snapshot.into() } else { absolute_text_path(snapshot)? };
        let entry =
            Entry { container: container.into(), sandbox_start: start_time(self.sandbox), snapshot, token, timeout };
        let bytes = [vec![self.pending_undo() as u8], serde_json::to_vec(&entry)?].concat();
        let write = || {
            File::create(self.path.join(PAUSED))?.set_modified(SystemTime::UNIX_EPOCH)?;
            fs::write(self.path.join(RECORD), bytes)
        };
        self.has_inherited.store(false, SeqCst);
        write().with_context(|| format!("cannot write to {}; make room there", self.path.display()))
    }

    /// Runs `runsc pause`, and notes that the pause is ours.
    pub async fn pause(&self, runsc: &Runsc, id: &str) -> Result<()> {
        self.check_not_taken_over()?;
        let note = |time| File::open(self.path.join(PAUSED)).and_then(|file| file.set_modified(time));
        let _ = note(SystemTime::now() + PAUSE_TIME);
        runsc.call("pause", id).await?;
        let _ = Record::exact(runsc, id).and_then(|record| record.changed_at()).map(note);
        Ok(())
    }

    /// Whether somebody else has paused or resumed the container since, which leaves it to them.
    pub fn is_superseded(&self, runsc: &Runsc, id: &str, status: Status) -> bool {
        match self.path.join(PAUSED).metadata().and_then(|metadata| metadata.modified()) {
            Ok(SystemTime::UNIX_EPOCH) => status == Status::Paused,
            Ok(ours) => Record::exact(runsc, id).and_then(|record| record.changed_at()) > Some(ours),
            Err(_) => false,
        }
    }

    pub fn set_reconnect_pending(&self, is_pending: bool) -> io::Result<()> {
        self.check_not_taken_over()?;
        let marker = self.path.join(DISCONNECTED);
        if is_pending { fs::write(marker, "") } else { fs::remove_file(marker) }
    }

    fn is_reconnect_pending(&self) -> bool {
        self.path.join(DISCONNECTED).exists() && self.sandbox_lives()
    }

    pub fn pending(&self) -> Pending {
        Pending { undo: self.pending_undo(), reconnect: self.is_reconnect_pending() }
    }

    /// For the watchdog. From now on this handle notes nothing and starts no command, and the new one has the lock.
    pub fn take_over(&self) -> io::Result<Self> {
        self.call_lock.close();
        let (path, call_lock) = (self.path.clone(), Arc::new(CallLock::new(self.path.join(CALLS))));
        Ok(Self {
            path,
            call_lock,
            sandbox: self.sandbox,
            lock: self.lock.try_clone()?,
            is_successor: true,
            has_inherited: false.into(),
        })
    }

    pub fn is_taken_over(&self) -> bool {
        self.call_lock.is_closed()
    }

    fn check_not_taken_over(&self) -> io::Result<()> {
        if self.is_taken_over() { Err(io::Error::other("the watchdog has taken this checkpoint over")) } else { Ok(()) }
    }

    pub fn entry(&self) -> Option<Entry> {
        read_entry(&self.path)
    }

    pub fn set_pending_undo(&self, pending_undo: PendingUndo) -> io::Result<()> {
        self.check_not_taken_over()?;
        File::options().write(true).open(self.path.join(RECORD))?.write_all_at(&[pending_undo as u8], 0)
    }

    /// Nothing is pending for a sandbox that has ended.
    pub fn pending_undo(&self) -> PendingUndo {
        let first = fs::read(self.path.join(RECORD)).ok().and_then(|bytes| bytes.first().copied());
        let pending_undo =
            [PendingUndo::Resume, PendingUndo::HookResume, PendingUndo::Resuming, PendingUndo::BrokenHook]
                .into_iter()
                .find(|pending_undo| first == Some(*pending_undo as u8));
        pending_undo.filter(|_| self.sandbox_lives()).unwrap_or(PendingUndo::Nothing)
    }

    pub fn sandbox_lives(&self) -> bool {
        self.entry()
            .is_some_and(|entry| entry.sandbox_start.is_some() && entry.sandbox_start == start_time(self.sandbox))
    }

    /// Waits for the runsc commands that an earlier holder has left going.
    pub async fn await_calls(&self, runsc: &Runsc, timeout: Duration) {
        let _wait = Wait::for_command(&runsc.context, "a runsc command of the last checkpoint", timeout);
        while !self.call_lock.is_idle() {
            tokio::time::sleep(POLL).await;
        }
    }

    pub fn forget(&self) {
        let _ = fs::remove_file(self.path.join(RECORD));
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.is_taken_over() {
            return;
        }
        let is_needed = self.is_successor
            || self.path.join(ROLLBACK).exists()
            || (*self.has_inherited.get_mut() && self.entry().is_some());
        if !is_needed && self.pending() == (Pending { undo: PendingUndo::Nothing, reconnect: false }) {
            let _ = fs::remove_dir_all(&self.path);
        }
        // A stalled checkpoint has a copy of the descriptor, as has a child that another thread is starting.
        let _ = self.lock.unlock();
    }
}
