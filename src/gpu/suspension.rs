//! What the host keeps for a sandbox whose GPU is suspended: a record in its bundle, and copies of its GPU state.
//!
//! A copy is a snapshot with only the GPU's streams. They are numbered, and each has the one before for its parent.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use runsc_hooks::control::{FileName, Header, Slot};
use serde::{Deserialize, Serialize};

use super::control::Control;
use super::exchange::Exchange;
use super::{Buffers, stream_name};
use crate::host::own_headroom;
use crate::store::{MANIFEST_FILE, Snapshot};
use crate::sys::MIB;
use crate::sys::files::write_json;
use crate::sys::paths::absolute_text_path;

const RECORD: &str = "suspension.json";
/// A tmpfs, or a link to a directory on storage.
const COPIES: &str = "gpu-copies";
/// Exists until a sandbox that was saved while suspended has got its GPU, after its restore.
const RESUME_DUE: &str = "resume-due";
const MOST_SPARE_MEMORY: u64 = 4096 * MIB as u64;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// Until the copy is whole, a keeper has the pieces.
    Suspending,
    Suspended,
    /// The driver may have been called.
    Resuming,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub container: String,
    /// runsc's `--root`.
    pub root: PathBuf,
    pub sandbox_pid: i32,
    pub sandbox_start: Option<u64>,
    pub stage: Stage,
    pub since: String,
    pub copy: PathBuf,
    pub is_in_memory: bool,
    /// Whether the copy stays after a resume.
    pub keeps_copy: bool,
    /// What the sandbox had on its GPUs.
    pub gpu_bytes: u64,
    pub copy_bytes: u64,
}

pub struct Suspension {
    bundle: PathBuf,
}

impl Suspension {
    pub fn in_bundle(bundle: &Path) -> Self {
        Self { bundle: bundle.into() }
    }

    /// None while the sandbox has its GPU.
    pub fn record(&self) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.bundle.join(RECORD)).ok()?).ok()
    }

    pub fn set_record(&self, record: &Record) -> Result<()> {
        write_json(&self.bundle, RECORD, record)
    }

    pub fn is_resume_due(&self) -> bool {
        self.bundle.join(RESUME_DUE).exists()
    }

    pub fn set_resume_due(&self, is_due: bool) -> io::Result<()> {
        match (is_due, self.is_resume_due()) {
            (true, false) => fs::write(self.bundle.join(RESUME_DUE), ""),
            (false, true) => fs::remove_file(self.bundle.join(RESUME_DUE)),
            _ => Ok(()),
        }
    }

    /// For a sandbox that has its GPU. Returns the place for the next copy, and the last one if that is beside it.
    pub fn prepare_copy(&self, storage: Option<&Path>) -> Result<(PathBuf, Option<PathBuf>)> {
        let name = format!("runsnap-gpu-{}", self.bundle.file_name().unwrap_or_default().display());
        let (link, wanted) = (self.bundle.join(COPIES), storage.map(|path| absolute_text_path(&path.join(name))));
        let wanted = wanted.transpose()?;
        if link.read_link().ok() != wanted {
            self.remove_copies();
        }
        match &wanted {
            None => mount_memory(&link).context("cannot mount a tmpfs for the GPU's state; run as root")?,
            Some(directory) => {
                // The link first, so that the directory is never without one.
                let linked = if link.is_symlink() { Ok(()) } else { std::os::unix::fs::symlink(directory, &link) };
                let made = linked.and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(directory));
                made.with_context(|| format!("cannot make {}; choose another directory", directory.display()))?
            }
        }
        let directory = wanted.unwrap_or(link);
        let whole = self.copies().filter(|copy| copy.join(MANIFEST_FILE).exists());
        let last = whole.filter_map(|copy| copy.file_name()?.to_str()?.parse::<u64>().ok()).max();
        let [next, last] = [Some(last.unwrap_or(0) + 1), last].map(|number| Some(directory.join(number?.to_string())));
        self.remove_copies_but(last.as_deref());
        Ok((next.unwrap_or_default(), last))
    }

    fn copies(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.bundle.join(COPIES)).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    pub fn remove_copies_but(&self, kept: Option<&Path>) {
        let others = self.copies().filter(|copy| copy.file_name() != kept.and_then(Path::file_name));
        others.for_each(|copy| drop(fs::remove_dir_all(copy)));
    }

    fn remove_copies(&self) {
        let link = self.bundle.join(COPIES);
        let _ = match link.read_link() {
            Ok(directory) => (fs::remove_dir_all(directory), fs::remove_file(link)).1,
            Err(_) => (umount2(&link, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW), fs::remove_dir_all(link)).1,
        };
    }

    /// For a sandbox that has its GPU again.
    pub fn end(&self, record: &Record) {
        let _ = fs::remove_file(self.bundle.join(RECORD));
        if !record.keeps_copy {
            self.remove_copies();
        }
    }

    /// For a sandbox that has ended.
    pub fn remove(&self) {
        let _ = fs::remove_file(self.bundle.join(RECORD));
        self.remove_copies();
    }

    fn control(&self) -> Result<(Exchange, u64, Control)> {
        let exchange = Exchange::in_bundle(&self.bundle);
        let (token, control) =
            exchange.control().context("the sandbox has removed the control file of its GPU state")?;
        Ok((exchange, token, control))
    }

    pub fn set_words(&self, words: &[(Header, u64)]) -> Result<()> {
        let (_, _, control) = self.control()?;
        Ok(words.iter().try_for_each(|(word, value)| control.set(word.word(), *value))?)
    }

    /// Makes the control file ready for a new keeper, which must not answer what was asked of the last.
    pub fn expect_keeper(&self) -> Result<()> {
        let asked = self.control()?.2.get(Header::Asked.word())?;
        self.set_words(&[(Header::Dismissed, 0), (Header::Finished, 0), (Header::Replied, asked), (Header::Keeper, 1)])
    }

    /// Gives back the memory of buffers that the copy has.
    pub fn empty_buffers(&self, buffers: &Buffers) -> Result<()> {
        let (exchange, token, control) = self.control()?;
        for &slot in &buffers.slots {
            control.set(Slot::Ready.word(slot), 0)?;
            crate::sys::files::punch_all(&exchange.open(FileName { token, slot: Some(slot) })?)?;
        }
        exchange.make_room(0)
    }

    /// Those that a process still waits for, and that have to be loaded from the copy. Room is made for them.
    pub fn prepare_buffers(&self, copy: &Snapshot) -> Result<Buffers> {
        let (exchange, token, control) = self.control()?;
        let len_of = |slot| Some((slot, copy.streams().get(&stream_name(slot))?.len()));
        let (slots, lens): (Vec<_>, Vec<_>) = control.held_slots()?.into_iter().filter_map(len_of).unzip();
        control.set(Header::Failed.word(), 0)?;
        exchange.make_room(lens.into_iter().fold(0, u64::saturating_add))?;
        Ok(Buffers { token: format!("{token:016x}"), slots })
    }
}

/// It may grow by most of the free memory. So a state that is too large fails a write, and wakes no OOM killer.
fn mount_memory(point: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(point)?;
    let is_mounted = crate::sys::files::is_mount_point(point);
    let used = if is_mounted { crate::sys::files::used_bytes(point)? } else { 0 };
    let free = own_headroom().unwrap_or(u64::MAX / 2);
    let size = format!("size={}", (used + free - MOST_SPARE_MEMORY.min(free / 4)).max(1));
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    let flags = if is_mounted { flags | MsFlags::MS_REMOUNT } else { flags };
    let attempt = |options: String| mount(Some("runsnap"), point, Some("tmpfs"), flags, Some(options.as_str()));
    // A kernel without huge pages refuses that option.
    Ok(attempt(format!("{size},mode=700,huge=always")).or_else(|_| attempt(format!("{size},mode=700")))?)
}
