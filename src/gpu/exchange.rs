//! The directory that one sandbox shares with us: a private tmpfs with huge pages.
//!
//! The sandbox can create, link and truncate files there, so no link is followed, and what we
//! must be able to trust is kept beside the mount.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use runsc_hooks::control::{self, FileName, Header, TOKEN_FILE};

use super::MAX_BUFFER;
use super::control::Control;
use super::suspension::Suspension;
use crate::runsc::Status;
use crate::sys::files::{data_ranges, is_mount_point, used_bytes};
use crate::sys::ranges;
use crate::sys::shared_memory::SharedMemory;
use crate::sys::threads::try_each_in_parallel;
use crate::sys::{HUGE_PAGE, MIB, cores};

/// Room for the control and token files, which may take a huge page each.
const SPARE_BYTES: u64 = 8 * MIB as u64;
const FLAGS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV).union(MsFlags::MS_NOEXEC);

pub struct Exchange {
    pub path: PathBuf,
    /// Our own copy of the token, out of the sandbox's reach.
    token_path: PathBuf,
    suspension: Suspension,
}

impl Exchange {
    pub fn in_bundle(bundle: &Path) -> Self {
        Self {
            path: bundle.join("exchange"),
            token_path: bundle.join("token"),
            suspension: Suspension::in_bundle(bundle),
        }
    }

    pub fn mount(&self, numa_node: Option<u32>) -> nix::Result<()> {
        let plain = format!("mode=711,nr_inodes=4096,size={SPARE_BYTES}");
        let placed = numa_node.map(|node| format!("{plain},huge=always,mpol=prefer:{node}"));
        // A kernel without NUMA or without huge pages refuses those options.
        let mut choices = placed.into_iter().chain([format!("{plain},huge=always"), plain]);
        let mounted = choices
            .find(|options| mount(Some("runsnap"), &self.path, Some("tmpfs"), FLAGS, Some(options.as_str())).is_ok());
        mounted.map(drop).ok_or(nix::Error::last())
    }

    pub fn unmount(&self) {
        let _ = umount2(&self.path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
    }

    pub fn is_mounted(&self) -> bool {
        is_mount_point(&self.path)
    }

    pub fn used_bytes(&self) -> io::Result<u64> {
        used_bytes(&self.path)
    }

    /// Lets the mount hold that many more bytes, and no more: a full tmpfs is a SIGBUS.
    pub(super) fn make_room(&self, bytes: u64) -> Result<()> {
        let used = self.used_bytes()?;
        let size = format!("size={}", bytes.saturating_add(used + SPARE_BYTES));
        let none = None::<&str>;
        mount(none, &self.path, none, FLAGS | MsFlags::MS_REMOUNT, Some(size.as_str()))
            .context("cannot resize the GPU buffer's tmpfs")
    }

    pub(super) fn token(&self) -> Option<u64> {
        u64::from_str_radix(&fs::read_to_string(&self.token_path).ok()?, 16).ok()
    }

    fn create_named(&self, name: &str, mode: u32) -> io::Result<File> {
        let path = self.path.join(name);
        let file = OpenOptions::new().read(true).write(true).create_new(true).mode(mode).open(path)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        Ok(file)
    }

    /// The application may run as any user; the token in the name is what keeps others out.
    pub(super) fn create(&self, name: FileName, len: u64) -> io::Result<File> {
        let file = self.create_named(&name.to_string(), 0o666)?;
        file.set_len(len)?;
        Ok(file)
    }

    pub(super) fn open(&self, name: FileName) -> Result<File> {
        let path = self.path.join(name.to_string());
        let file = OpenOptions::new().read(true).write(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path);
        let file = file.context("the sandbox has removed or replaced a file of its GPU state")?;
        ensure!(file.metadata()?.is_file(), "the sandbox has replaced a file of its GPU state");
        Ok(file)
    }

    /// The control file of the last checkpoint or restore, if it is still there.
    pub(super) fn control(&self) -> Option<(u64, Control)> {
        let token = self.token()?;
        Some((token, Control(self.open(FileName { token, slot: None }).ok()?)))
    }

    /// Starts a checkpoint or a restore with a fresh control file.
    pub(super) fn begin(&self, token: u64) -> Result<Control> {
        let hex = format!("{token:016x}");
        fs::write(&self.token_path, &hex)?;
        let control = Control(self.create(FileName { token, slot: None }, control::BYTES as u64)?);
        control.set(Header::Version.word(), control::VERSION)?;
        self.create_named(TOKEN_FILE, 0o600)?.write_all(hex.as_bytes())?;
        Ok(control)
    }

    /// Whether the GPU state of an earlier checkpoint or restore has yet to go back to the GPU.
    pub fn is_in_use(&self, paused: bool) -> bool {
        self.suspension.record().is_some() || self.control().is_some_and(|(_, control)| control.is_in_use(paused))
    }

    pub fn has_pieces_away(&self) -> bool {
        self.control().is_some_and(|(_, control)| control.processes_away() > 0)
    }

    /// Or pieces.
    pub fn holds_buffers(&self) -> bool {
        self.is_in_use(false)
    }

    /// Gives the memory back. `keep_buffers` leaves those that the next cycle can use again.
    pub(super) fn empty(&self, keep_buffers: bool) -> Result<()> {
        let kept = self.token().filter(|_| keep_buffers).into_iter();
        let kept: Vec<String> = kept
            .flat_map(|token| {
                (0..control::MAX_PROCESSES).map(move |slot| FileName { token, slot: Some(slot) }.to_string())
            })
            .collect();
        if let Some((token, _)) = self.control().filter(|_| keep_buffers) {
            // Its control file says that a cycle has used them since they were last cleared.
            let buffers = (0..control::MAX_PROCESSES).flat_map(|slot| self.open(FileName { token, slot: Some(slot) }));
            { buffers }.try_for_each(|buffer| fill_with_zeros(&buffer))?;
        }
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?;
            } else if !kept.contains(&name) {
                // The sentry may keep an unlinked file open, and so its pages.
                let file = OpenOptions::new().write(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(entry.path());
                let _ = file.and_then(|file| file.set_len(0));
                fs::remove_file(entry.path())?;
            }
        }
        self.make_room(0)
    }

    /// Empties the directory as the last checkpoint asked, unless a container in that state needs it.
    pub fn tidy(&self, status: Status) -> Result<()> {
        let ended = status == Status::Stopped;
        if ended {
            self.suspension.remove();
        }
        if !self.is_mounted() || (!ended && self.is_in_use(status == Status::Paused)) {
            return Ok(());
        }
        let words = self.control().and_then(|(_, control)| control.read().ok());
        self.empty(!ended && words.is_none_or(|words| words[Header::Keep.word()] != 0))
    }
}

/// Keeps the pages. The driver may count on the zeros of a new mapping.
fn fill_with_zeros(file: &File) -> Result<()> {
    let (zeros, ranges) = (File::open("/dev/zero")?, data_ranges(file)?);
    let blocks: Vec<_> = ranges.iter().flat_map(|range| ranges::split(range, HUGE_PAGE as u64)).collect();
    let Some(end) = blocks.last().map(|block| block.end.min(MAX_BUFFER)) else { return Ok(()) };
    // Through a mapping, since writes to one file take turns.
    let memory = SharedMemory::map(file, end as usize)?;
    try_each_in_parallel(blocks.iter(), cores(), |block| {
        Ok(memory.read_from(&zeros, block.start.min(end) as usize..block.end.min(end) as usize)?)
    })
}
