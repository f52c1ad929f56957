//! Files for the engine: O_DIRECT where the file system takes it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};

use super::history::{Event, note};
use crate::context::Context;
use crate::context::watchdog::Wait;
use crate::sys::MIB;
use crate::sys::files::{is_on_tmpfs, is_served};

pub struct DiskFile {
    pub file: Arc<File>,
    pub path: PathBuf,
    pub context: Context,
    /// Counts the files that its engine has adopted.
    pub(super) number: usize,
    /// Shared by an engine's files, and cleared at the first refusal.
    direct: Arc<AtomicBool>,
}

impl DiskFile {
    pub(super) fn new(
        context: &Context,
        file: Arc<File>,
        path: PathBuf,
        number: usize,
        direct: Arc<AtomicBool>,
    ) -> Self {
        if direct.load(Relaxed) && fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_err() {
            direct.store(false, Relaxed);
        }
        Self { file, path, context: context.clone(), number, direct }
    }

    /// A small file, written whole through the page cache and not yet synced.
    pub fn with_contents(context: &Context, file: File, path: PathBuf, bytes: &[u8]) -> io::Result<Self> {
        let _wait = Wait::for_sync(context, &path, bytes.len() as u64);
        file.write_all_at(bytes, 0)?;
        note(&path, || Event::Written { position: 0, bytes: bytes.into() });
        Ok(Self::new(context, file.into(), path, 0, Arc::default()))
    }

    /// Its contents and its length. A failure is final: the kernel reports a lost write only once.
    pub fn sync(&self) -> io::Result<()> {
        let len = self.watched(|| self.file.metadata())?.len();
        let _wait = Wait::for_sync(&self.context, &self.path, len);
        let _span = self.context.timeline_span("sync", "sync");
        note(&self.path, || Event::SyncBegan);
        self.file.sync_data()?;
        if is_served(&self.file) {
            // Some upload only when a descriptor is closed, and report a failure only there.
            nix::unistd::close(self.file.try_clone()?)?;
        }
        note(&self.path, || Event::SyncEnded);
        Ok(())
    }

    fn watched<T>(&self, call: impl FnOnce() -> T) -> T {
        let _wait = Wait::for_storage(&self.context, &self.path);
        call()
    }

    fn reshape(&self, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.watched(change)?;
        note(&self.path, || Event::Reshaped(std::fs::read(&self.path).unwrap_or_default()));
        Ok(())
    }

    /// Switches to the page cache, and says whether a transfer that failed with `error` should
    /// be tried again. Some file systems accept O_DIRECT and then refuse the transfer.
    pub(super) fn retry_buffered(&self, error: &io::Error) -> bool {
        error.raw_os_error() == Some(Errno::EINVAL as i32) && self.go_buffered().is_ok()
    }

    /// Gives up O_DIRECT for good.
    pub fn go_buffered(&self) -> io::Result<()> {
        self.direct.store(false, Relaxed);
        self.use_page_cache()
    }

    fn use_page_cache(&self) -> io::Result<()> {
        Ok(fcntl(&self.file, FcntlArg::F_SETFL(OFlag::empty())).map(drop)?)
    }

    /// Sets the size ahead of the writes: ext4 runs direct writes that extend a file one by one.
    pub fn grow(&self, len: u64) -> io::Result<()> {
        // On tmpfs, allocating would clear every page that the writes then overwrite. Where
        // allocating fails for lack of space, the writes themselves may still fit.
        self.reshape(|| {
            let allocate = || fallocate(&self.file, FallocateFlags::empty(), 0, len as i64).is_ok();
            if !is_on_tmpfs(&self.file) && allocate() { Ok(()) } else { self.file.set_len(len) }
        })
    }

    /// Shrinks the file to the given ascending, page-aligned ranges, joined end to end.
    pub fn keep_only(&self, kept: &[Range<u64>]) -> io::Result<()> {
        self.reshape(|| self.cut_out_gaps(kept))
    }

    fn cut_out_gaps(&self, kept: &[Range<u64>]) -> io::Result<()> {
        let Some(last) = kept.last() else { return self.file.set_len(0) };
        self.file.set_len(last.end)?;
        let mut kept = kept.to_vec();
        // From the end, so that the earlier offsets stay true. ext4 and XFS only edit extents.
        while let Some(tail) = kept.pop() {
            self.context.note_progress();
            let gap_start = kept.last().map_or(0, |before| before.end);
            let gap = tail.start - gap_start;
            let collapse = FallocateFlags::FALLOC_FL_COLLAPSE_RANGE;
            match if gap == 0 { Ok(()) } else { fallocate(&self.file, collapse, gap_start as i64, gap as i64) } {
                Ok(()) => match kept.last_mut() {
                    Some(before) => before.end += tail.end - tail.start,
                    None => break,
                },
                Err(Errno::EOPNOTSUPP | Errno::EINVAL | Errno::ENOSYS) => {
                    kept.push(tail);
                    return self.slide_down(&kept);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn slide_down(&self, kept: &[Range<u64>]) -> io::Result<()> {
        self.use_page_cache()?;
        let mut block = vec![0; MIB];
        let mut end = 0;
        for range in kept {
            for from in range.clone().step_by(MIB) {
                let block = &mut block[..MIB.min((range.end - from) as usize)];
                if from != end {
                    self.file.read_exact_at(block, from)?;
                    self.file.write_all_at(block, end)?;
                }
                end += block.len() as u64;
                self.context.note_progress();
            }
        }
        self.file.set_len(end)
    }
}
